"""Metrics that users write."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.runs.interaction import RunState
from jaxrl_tabular.runs.selection import OwnMetrics
from jaxrl_tabular.runs.tables import table_of


class Snapshot(Struct):
    """One run at one log point."""

    mdp: MDP
    learner: Learner
    memory: Any
    table: Array  # As in the result
    step: Array  # A float


def traced_metrics(
    metrics: OwnMetrics, mdp: MDP, learner: Learner, memory: Any, table: Any, source: Any
) -> Program:
    """For `own_scores`. A metric that returns None does not apply."""

    def scores(snapshot: Snapshot) -> dict[str, Array]:
        found = {}
        for name, function in metrics:
            try:
                if (value := function(snapshot)) is not None:
                    found[name] = jnp.asarray(value)
            except Exception as error:
                error.add_note(
                    f"in the metric {name!r}, a JAX function from a Snapshot to an array"
                )
                raise
        return found

    step: Any = jax.ShapeDtypeStruct((), float_type())
    example = Snapshot(mdp=mdp, learner=learner, memory=memory, table=table, step=step)
    return Program(scores, example, source=source)


def own_scores(metrics: Program, mdp: MDP, learner: Learner, run: RunState) -> dict[str, Array]:
    table, step = table_of(mdp.available, learner, run)[0], run.steps.to_float()
    return metrics(Snapshot(mdp=mdp, learner=learner, memory=run.memory, table=table, step=step))
