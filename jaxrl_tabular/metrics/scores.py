"""The built-in metrics of one table."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import pairwise_sum
from jaxrl_tabular.metrics.greedy_gain import gain_from_start
from jaxrl_tabular.metrics.greedy_value import greedy_choice, greedy_values
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import OptimalPolicy, Target
from jaxrl_tabular.planning.outcomes import Outcomes


def shown_table(table: Array, available: Array, target: Target) -> tuple[Array, Array]:
    """A learner's table, with illegal actions ruled out; and whether it has diverged."""
    if table.ndim == 1:
        return table, ~jnp.isfinite(table).all()
    available = jnp.broadcast_to(available, table.shape)
    ruled_out = 0 if isinstance(target, OptimalPolicy) else -jnp.inf
    return jnp.where(available, table, ruled_out), (available & ~jnp.isfinite(table)).any()


def table_scores(
    table: Array,
    diverged: Array,
    mdp: MDP,
    reference: Reference,
    target: Target,
    guess: Array,
    with_policy_value: bool,
) -> tuple[dict[str, Array], Array]:
    """The metrics that apply, and the greedy policy's values, which are the next `guess`."""
    scores = {}
    if target.has_error:
        scores["value_error"], scores["rms_error"] = table_errors(table, reference, target)
    if with_policy_value and table.ndim == 1:
        scores["policy_value"] = _start_value(mdp, reference.table)
    elif with_policy_value:
        value, guess = _greedy_value(mdp, reference, target, table, guess)
        scores["policy_value"] = jnp.where(diverged, jnp.nan, value)
    return scores, guess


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
