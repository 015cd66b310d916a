"""The average reward and finite horizons."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.chains.expectations import (
    Unlisted,
    ahead,
    as_pairs,
    backed_up,
    shifted,
    weighted,
)
from jaxrl_tabular.chains.rows import SLACK
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.numerics import float_type, unit_roundoff
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.planning.bounds.accuracy import ACCEPTED, Goal
from jaxrl_tabular.planning.matrix_free.rounds import Aim, Iterate, Rule, first_iterate, measured
from jaxrl_tabular.planning.matrix_free.total_reward import converged, local, log_policy, model_of
from jaxrl_tabular.planning.matrix_free.watching import Watch

_SHORT_HORIZON = 1000  # In float32, the roundings of so many steps stay within what is accepted.


@without_debugging()
def best_gain(mdp: MDP, goal: Goal, watch: Watch | None) -> dict[str, Any]:
    """The fields of an `AverageSolution`, and the `advantage`."""
    number, rule = float_type().type, Rule(average=True)
    model = model_of(mdp, watch, goal.tolerance).replace(
        discount=number(1), discount_error=number(0)
    )
    aim = Aim(
        bonus=np.zeros(mdp.num_states, number),  # type: ignore[arg-type]
        absolute=goal.tolerance / 4,
        relative=number(0),
        sweeps=np.int32(-1),  # type: ignore[arg-type]
        limit=np.int32(min(goal.limit, 2**31 - 2)),  # type: ignore[arg-type]
    )
    first = first_iterate(model, rule, np.zeros((mdp.num_states, 2), number))
    return local(_gain(model, converged(model, rule, aim, first, watch), goal.tolerance), model)


@cached_jit
def _gain(model: Unlisted, found: Iterate, tolerance: Array) -> dict[str, Array]:
    """For any bias, the gain is between the least and the largest advantage (Odoni, 1969)."""
    last, survey = found.last, model.storage.survey
    assert survey
    advantage: Any = last.advantage
    if advantage is None:
        advantage = backed_up(model, found.values, kept=("advantage",)).advantage
    gain = last.held.min() / 2 + last.held.max() / 2
    bound = SLACK * jnp.maximum(last.upper.max() - gain, gain - last.lower.min())
    accepted = ACCEPTED * found.finished * jnp.maximum(jnp.abs(gain), survey.least_reward)
    valid, bias = survey.valid & ~survey.can_terminate, found.values[:, 0]
    return {
        "gain": jnp.where(valid, gain, np.nan),
        "bias": bias,
        "q": bias[:, None] + (advantage - gain),
        "policy": last.policy,
        "error_bound": jnp.where(valid, bound, np.inf),
        "bias_error_bound": jnp.full_like(gain, np.inf),
        "converged": valid
        & (
            bound
            <= jnp.where(tolerance > 0, tolerance, accepted + 2**40 * np.finfo(gain.dtype).tiny)
        ),
        "iterations": found.rounds - 1,
        "advantage": advantage - last.held[:, None],
    }


@without_debugging()
def induct(mdp: MDP, goal: Goal, horizon: int, rule: Rule, final: Any, watch: Watch | None) -> Any:
    """Whether it converged; and the arrays of `induction.Stages`."""
    model, given = model_of(mdp, watch, rule, final, goal.tolerance), (rule, final, goal.tolerance)
    given = lax.stop_gradient(given) if checks.is_traced(given) else given
    return local(_inducted(model, *given, horizon), model)


@functools.partial(cached_jit, static=(4,))
def _inducted(model: Unlisted, rule: Rule, final: Array, tolerance: Array, horizon: int) -> Any:
    survey, roundoff = model.storage.survey, unit_roundoff(final)
    assert survey

    def step_back(later: Any, _: None) -> Any:
        values, errors = later
        last = measured(model, rule, values, keeps=True)
        advantage: Any = last.advantage
        carried = (model.discount + model.discount_error) * ahead(model, errors)
        carried *= 1 + 2 * roundoff * (model.storage.events + model.storage.shape[2])
        own = jnp.maximum(last.upper - last.held, last.held - last.lower)
        relative = advantage - last.held[:, None]
        if rule.policy is None:  # An action that is far behind passes on no error.
            carried = jnp.where(advantage > -np.inf, carried, 0)
            gaps = relative if rule.temperature is None else 0
            errors = own + (carried + jnp.minimum(gaps + 2 * own[:, None], 0)).max(axis=1)
        else:
            errors = own + weighted(
                action_probabilities(last.policy, model.storage.actions), carried
            )
        q = values[:, :1] + (advantage + values[:, 1:])
        values = shifted(values, last.held)
        bounds = SLACK * (errors + roundoff * jnp.abs(values[:, 0]))
        scale = jnp.maximum(jnp.abs(values[:, 0]), survey.least_reward)
        accepted = (bounds <= ACCEPTED * scale) | (horizon <= _SHORT_HORIZON) & (bounds < np.inf)
        met = jnp.where(tolerance > 0, bounds <= tolerance, accepted).all()
        choice = advantage.argmax(axis=1).astype(jnp.int32)
        return (values, errors), (met, bounds.max(), values[:, 0], q, choice, relative)

    first = as_pairs(final), roundoff * jnp.abs(final)
    met, bounds, values, q, policy, relative = lax.scan(
        step_back, first, length=horizon, reverse=True
    )[1]
    valid = survey.valid & (model.discount >= 0) & (model.discount <= 1)
    bound = jnp.maximum(bounds.max(), first[1].max())
    if rule.temperature is not None:
        valid &= rule.temperature > 0
        relative = log_policy(relative, rule.temperature)
    chances = None if rule.temperature is None else jnp.exp(relative)
    return valid & met.all(), (jnp.vstack([values, final]), q, policy, bound, relative, chances)
