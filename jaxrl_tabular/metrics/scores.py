"""The metrics of one run at one log point."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.interaction import Progress
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.metrics.greedy_value import greedy_values
from jaxrl_tabular.metrics.references import Reference

FROM_PLANNING = ("policy_value", "value_error", "rms_error", "regret")
METRICS = (*FROM_PLANNING, "reward", "episodes")


def checked_metrics(metrics: Iterable[str] | str | None) -> tuple[str, ...]:
    if metrics is None:
        return METRICS
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    if unknown := [name for name in names if name not in METRICS]:
        raise ValueError(f"there is no metric {unknown[0]!r}; choose from {', '.join(METRICS)}")
    return tuple(name for name in METRICS if name in names)


def table_of(mdp: MDP, learner: Learner, run: Progress) -> tuple[Array, Array]:
    """The learner's Q, with -inf for illegal actions, or its V; and whether it has diverged."""
    table = learner.table(run.memory)
    if table.ndim == 1:
        return table, run.strayed | ~jnp.isfinite(table).all()
    available = mdp.available
    diverged = run.strayed | (available & ~jnp.isfinite(table)).any()
    return jnp.where(available, table, -jnp.inf), diverged


def score(
    metrics: tuple[str, ...],
    mdp: MDP,
    reference: Reference | None,
    learner: Learner,
    run: Progress,
    guess: Array,
) -> tuple[dict[str, Any], Array]:
    """The metrics, and the greedy policy's values, which are the next log point's `guess`."""
    scores: dict[str, Any] = {"episodes": run.episodes}
    scores["reward"] = run.reward and run.reward.total
    scores["regret"] = run.regret and run.regret.total
    if reference is not None:
        table, diverged = table_of(mdp, learner, run)
        scores["value_error"], scores["rms_error"] = _errors(table, reference)
        if "policy_value" in metrics and table.ndim == 1:
            scores["policy_value"] = _start_value(mdp, reference.table)
        elif "policy_value" in metrics:
            guess = greedy_values(
                mdp, table, guess, 1e-4 * reference.largest_value, discounted=reference.discounted
            )
            scores["policy_value"] = jnp.where(diverged, jnp.nan, _start_value(mdp, guess))
    return {name: scores[name] for name in metrics}, guess


def _start_value(mdp: MDP, values: Array) -> Array:
    return (mdp.start * jnp.where((mdp.start == 0) & jnp.isinf(values), 0, values)).sum()


def _errors(table: Array, reference: Reference) -> tuple[Array, Array]:
    counted = reference.counted
    error = jnp.abs(jnp.where(counted, table, 0) - jnp.where(counted, reference.table, 0))
    largest = jnp.where(jnp.isnan(error).any(), jnp.nan, error.max())
    # Scaled, so that the squares neither overflow nor vanish.
    scalable = (largest > 0) & jnp.isfinite(largest)
    scaled = jnp.where(scalable, error, 1) / jnp.where(scalable, largest, 1)
    mean_square = jnp.where(counted, scaled**2, 0).sum() / counted.sum(dtype=error.dtype)
    return largest, largest * jnp.sqrt(mean_square)
