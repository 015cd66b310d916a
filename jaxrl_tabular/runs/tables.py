"""The table in a run's memory."""

from typing import Any

from jax import Array

from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.scores import shown_table
from jaxrl_tabular.runs.interaction import RunState


def own_table(learner: Learner, memory: Any) -> Array:
    return rounded_as_written(type(learner).table, learner, memory)(learner, memory)


def table_of(available: Array, learner: Learner, run: RunState) -> tuple[Array, Array]:
    """As a result shows it, and whether the run has diverged."""
    table, diverged = shown_table(own_table(learner, run.memory), available, learner.target())
    return table, diverged | run.strayed
