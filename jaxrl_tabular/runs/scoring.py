"""The metrics of one run at one log point, from its record."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.metrics.scores import shown_table, table_scores
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.runs.interaction import RunState


def own_table(learner: Learner, memory: Any) -> Array:
    return rounded_as_written(type(learner).table, learner, memory)(learner, memory)


def table_of(available: Array, learner: Learner, run: RunState) -> tuple[Array, Array]:
    """As a result shows it, and whether the run has diverged."""
    table, diverged = shown_table(own_table(learner, run.memory), available, learner.target())
    return table, diverged | run.strayed


def totals(run: RunState) -> dict[str, Any]:
    regret = run.regret and jnp.where(run.strayed, jnp.nan, run.regret.total)
    found = {"regret": regret, "reward": run.reward and run.reward.total, "episodes": run.episodes}
    if tally := run.tally:
        latest = {"episode_return": tally.reward.total, "episode_length": tally.length}
        found |= {name: jnp.where(tally.ended > 0, x, jnp.nan) for name, x in latest.items()}
        found["steps"] = run.steps.to_float()
    return found


def unless_capped(run: RunState, scores: Any) -> Any:
    """A run has no score for an episode that it did not reach."""
    if (tally := run.tally) is None:
        return scores
    return jax.tree.map(lambda x: jnp.where(tally.is_capped, float_type().type("nan"), x), scores)


def built_in_scores(
    metrics: tuple[str, ...],
    mdp: MDP,
    available: Array,
    reference: Reference | None,
    learner: Learner,
    run: RunState,
    guess: Array,
) -> tuple[dict[str, Any], Array]:
    """The metrics, and the greedy policy's values, which are the next log point's `guess`."""
    scores = totals(run)
    if reference is not None:
        table, target = own_table(learner, run.memory), learner.target()
        found, guess = table_scores(
            table, run.strayed, mdp, available, reference, target, guess, metrics
        )
        scores |= found
    return {name: scores[name] for name in metrics}, guess
