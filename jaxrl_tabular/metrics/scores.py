"""The built-in metrics of one run at one log point."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import pairwise_sum
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.greedy_gain import gain_from_start
from jaxrl_tabular.metrics.greedy_value import greedy_choice, greedy_values
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import OptimalPolicy, Target
from jaxrl_tabular.planning.outcomes import Outcomes
from jaxrl_tabular.runs.interaction import RunState


def shown_table(available: Array, learner: Learner, memory: Any) -> tuple[Array, Array]:
    """The learner's table, with illegal actions ruled out; and whether it has diverged."""
    table = rounded_as_written(type(learner).table, learner, memory)(learner, memory)
    if table.ndim == 1:
        return table, ~jnp.isfinite(table).all()
    available = jnp.broadcast_to(available, table.shape)
    ruled_out = 0 if isinstance(learner.target(), OptimalPolicy) else -jnp.inf
    return jnp.where(available, table, ruled_out), (available & ~jnp.isfinite(table)).any()


def table_of(mdp: MDP, learner: Learner, run: RunState) -> tuple[Array, Array]:
    table, diverged = shown_table(mdp.available, learner, run.memory)
    return table, diverged | run.strayed


def totals(run: RunState) -> dict[str, Any]:
    reward, regret = (total and total.total for total in (run.reward, run.regret))
    return {"regret": regret, "reward": reward, "episodes": run.episodes}


def score(
    metrics: tuple[str, ...],
    mdp: MDP,
    reference: Reference | None,
    learner: Learner,
    run: RunState,
    guess: Array,
) -> tuple[dict[str, Any], Array]:
    """The metrics, and the greedy policy's values, which are the next log point's `guess`."""
    scores = totals(run)
    if reference is not None:
        (table, diverged), target = table_of(mdp, learner, run), learner.target()
        if target.has_error:
            scores["value_error"], scores["rms_error"] = table_errors(table, reference, target)
        if "policy_value" in metrics and table.ndim == 1:
            scores["policy_value"] = _start_value(mdp, reference.table)
        elif "policy_value" in metrics:
            value, guess = _greedy_value(mdp, reference, target, table, guess)
            scores["policy_value"] = jnp.where(diverged, jnp.nan, value)
    return {name: scores[name] for name in metrics}, guess


def _greedy_value(
    mdp: MDP, reference: Reference, target: Target, table: Array, guess: Array
) -> tuple[Array, Array]:
    tolerance = reference.tolerance
    if target.criterion.average:
        policy = greedy_choice(Outcomes.of(mdp), table).T
        return gain_from_start(mdp, policy, lax.stop_gradient(tolerance)), guess
    if target.criterion.horizon:
        model = Outcomes.of(mdp)

        def step_back(values: Array, q: Array) -> tuple[Array, None]:
            return pairwise_sum(greedy_choice(model, q) * model.action_values(values)), None

        values = lax.scan(step_back, jnp.zeros_like(guess), table, reverse=True)[0]
    else:
        values = greedy_values(mdp, table, guess, tolerance, discounted=reference.discounted)
    return _start_value(mdp, values), values


def _start_value(mdp: MDP, values: Array) -> Array:
    return (mdp.start * jnp.where((mdp.start == 0) & jnp.isinf(values), 0, values)).sum()


def table_errors(table: Array, reference: Reference, target: Target) -> tuple[Array, Array]:
    counted, count = reference.counted, reference.counted.sum(dtype=table.dtype)
    difference = jnp.where(counted, table, 0) - jnp.where(counted, reference.table, 0)
    if target.criterion.average:
        difference -= counted * (difference.sum() / count)
    error = jnp.abs(difference)
    largest = jnp.where(jnp.isnan(error).any(), jnp.nan, error.max())
    # Scaled, so that the squares neither overflow nor vanish.
    scalable = (largest > 0) & jnp.isfinite(largest)
    scaled = jnp.where(scalable, error, 1) / jnp.where(scalable, largest, 1)
    return largest, largest * jnp.sqrt(jnp.where(counted, scaled**2, 0).sum() / count)
