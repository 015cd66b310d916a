"""Metrics that users write."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.interaction import Progress
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.metrics.scores import table_of
from jaxrl_tabular.metrics.selection import OwnMetrics
from jaxrl_tabular.structs import Struct


class Snapshot(Struct):
    """One run at one log point."""

    mdp: MDP
    learner: Learner
    memory: Any
    table: Array  # As in the result
    step: Array  # A float


def own_scores(metrics: OwnMetrics, mdp: MDP, learner: Learner, run: Progress) -> dict[str, Array]:
    """A metric that returns None does not apply."""
    scores, table, step = {}, table_of(mdp, learner, run)[0], run.steps.to_float()
    snapshot = Snapshot(mdp=mdp, learner=learner, memory=run.memory, table=table, step=step)
    for name, function in metrics:
        try:
            if (value := function(snapshot)) is not None:
                scores[name] = jnp.asarray(value)
        except Exception as error:
            error.add_note(f"in the metric {name!r}, a JAX function from a Snapshot to an array")
            raise
    return scores
