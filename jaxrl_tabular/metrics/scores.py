"""The built-in metrics of one table."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.metrics.greedy_value import greedy_choice, greedy_value, start_value
from jaxrl_tabular.metrics.planned import evaluated
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.metrics.table_errors import table_errors
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import OptimalPolicy, Target
from jaxrl_tabular.planning.asking import goal_of
from jaxrl_tabular.planning.operators import Backup


def shown_table(table: Array, available: Array, target: Target) -> tuple[Array, Array]:
    """A learner's table, with illegal actions ruled out; and whether it has diverged."""
    if table.ndim == 1:
        return table, ~jnp.isfinite(table).all()
    available = jnp.broadcast_to(available, table.shape)
    ruled_out = 0 if isinstance(target, OptimalPolicy) else -jnp.inf
    return jnp.where(available, table, ruled_out), (available & ~jnp.isfinite(table)).any()


def table_scores(
    table: Array,
    strayed: Array,
    mdp: MDP,
    available: Array,
    reference: Reference,
    target: Target,
    guess: Array,
    metrics: tuple[str, ...],
) -> tuple[dict[str, Array], Array]:
    """The metrics that apply, and the greedy policy's values, which are the next `guess`.

    `table` is the learner's own. `strayed` says whether the run has taken an illegal action.
    """
    table, average = table.astype(float_type()), target.criterion.average
    shown, diverged = shown_table(table, available, target)  # The routines need neither.
    diverged |= strayed
    scores, with_policy_value = dict[str, Array](), "policy_value" in metrics
    if reference.projection and {"rmspbe", "rmsve"} & set(metrics):
        scores |= reference.projection.scores(mdp, table, reference.table)
    if target.has_error:
        scores["value_error"], scores["rms_error"] = table_errors(
            average, table, reference.table, reference.counted
        )
    if with_policy_value and reference.policy_value is not None:
        scores["policy_value"] = reference.policy_value
    elif with_policy_value and table.ndim == 1:
        scores["policy_value"] = start_value(mdp, reference.table)
    elif with_policy_value and target.criterion.horizon:
        scores["policy_value"] = jnp.where(diverged, jnp.nan, _value_within_horizon(mdp, shown))
    elif with_policy_value and not (mdp.storage.is_listed or average):
        found = evaluated(mdp, goal_of(), greedy_choice(mdp, table))
        trusted = found.converged & ~diverged
        scores["policy_value"] = jnp.where(trusted, start_value(mdp, found.answer.values), jnp.nan)
    elif with_policy_value:
        tolerance = jnp.where(strayed, jnp.nan, reference.tolerance)
        scores["policy_value"], guess = greedy_value(
            average, mdp, available, reference.shares, table, guess, tolerance
        )
    return scores, guess


def _value_within_horizon(mdp: MDP, table: Array) -> Array:
    backup = Backup.of(mdp)

    def step_back(values: Array, q: Array) -> tuple[Array, None]:
        return (greedy_choice(mdp, q) * backup.q(values)).sum(axis=1), None

    return start_value(mdp, lax.scan(step_back, jnp.zeros_like(mdp.start), table, reverse=True)[0])
