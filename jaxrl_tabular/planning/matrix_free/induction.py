"""Backward induction, which carries each state's error and scale beside its value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.chains.expectations import (
    Unlisted,
    ahead,
    as_pairs,
    scales_under,
    shifted,
    weighted,
)
from jaxrl_tabular.chains.rows import SLACK
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.planning.goal import LENIENT, Goal
from jaxrl_tabular.planning.matrix_free.infeasible import is_valid, without_choice
from jaxrl_tabular.planning.matrix_free.rounds import Measured, Rule, measured, softmax
from jaxrl_tabular.planning.matrix_free.total_reward import least_scale, local, model_of
from jaxrl_tabular.planning.matrix_free.watching import Watch

_NEGLIGIBLE_LOG = 45  # An action this far behind, in temperatures, has less weight than a rounding.
_FAR_OFF = 16  # In scales


class _Level(Struct):
    """At one step. A state that is `lost` is worth -inf, and holds 0."""

    values: Array  # [S, 2]
    errors: Array
    scales: Array
    lost: Array


class _Try(Struct):
    centres: Array
    last: Measured
    scales: Array
    is_final: Array


@without_debugging()
def induct(mdp: MDP, goal: Goal, horizon: int, rule: Rule, final: Any, watch: Watch | None) -> Any:
    """Whether it converged; and the arrays of `Stages`."""
    model, given = model_of(mdp, watch, rule, final, goal.tolerance), (rule, goal, final)
    given = lax.stop_gradient(given) if checks.is_traced(given) else given
    return local(_inducted(model, mdp.legal, *given, horizon), model)


def _centred(model: Unlisted, rule: Rule, later: _Level) -> _Try:
    """A backup is a change from the state's later value, which keeps digits if that is near.

    Where it proves far off, as after a penalty at the end, the change is taken from 0 instead.
    """

    def attempt(centres: Array, is_second: Any) -> _Try:
        last = measured(model.replace(lost=later.lost), rule, later.values, True, centres)
        scales = jnp.where(last.held > -np.inf, scales_under(model, last.policy, later.scales), 0)
        return _Try(centres=centres, last=last, scales=scales, is_final=is_second)

    def is_far_off(found: _Try) -> Array:
        scales = jnp.maximum(found.scales, jnp.abs(found.centres[:, 0] + found.last.held))
        return jnp.abs(found.centres[:, 0]) > _FAR_OFF * scales

    # Both attempts are turns of one loop, so that only one backup is compiled.
    def turn(last: tuple[_Try, Array]) -> tuple[_Try, Array]:
        found = attempt(last[0].centres, last[1])
        far_off = is_far_off(found) & ~last[1]
        centres = jnp.where(far_off[:, None], 0, found.centres)
        return found.replace(centres=centres, is_final=~far_off.any()), jnp.bool_(True)

    types = jax.eval_shape(attempt, later.values, jnp.bool_(False))
    first = jax.tree.map(jnp.zeros_like, types).replace(centres=later.values)
    return lax.while_loop(lambda last: ~last[0].is_final, turn, (first, jnp.bool_(False)))[0]


def _errors(model: Unlisted, rule: Rule, last: Measured, later: Array) -> Array:
    storage = model.storage
    carried = (model.discount + model.discount_error) * ahead(model, later)
    carried *= 1 + 2 * unit_roundoff(later) * (storage.events + storage.shape[2])
    own = jnp.maximum(last.upper - last.held, last.held - last.lower)
    if rule.policy is not None:
        return own + weighted(action_probabilities(last.policy, storage.actions), carried)
    # An action that is far behind passes on no error.
    floor = (
        last.held if rule.temperature is None else last.held - _NEGLIGIBLE_LOG * rule.temperature
    )
    advantage: Any = last.advantage
    behind = jnp.minimum((advantage - floor[:, None]) + last.noise, 0)
    return own + jnp.where(advantage > -np.inf, carried + behind, 0).max(axis=1)


@functools.partial(cached_jit, static=(5,))
def _inducted(
    model: Unlisted, legal: Array, rule: Rule, goal: Goal, final: Array, horizon: int
) -> Any:
    roundoff, available = unit_roundoff(final), model.storage.available(legal)
    fallback, uniform_logs = without_choice(available)

    def step_back(later: _Level, steps_left: Array) -> Any:
        found = _centred(model, rule, later)
        last, centres = found.last, found.centres
        advantage: Any = last.advantage
        lost = (last.held == -np.inf) | ~available.any(axis=1)
        values = jnp.where(lost[:, None], 0, shifted(centres, last.held))
        size = jnp.abs(values[:, 0])
        errors = jnp.where(lost, 0, _errors(model, rule, last, later.errors))
        now = _Level(
            values=values, errors=errors, scales=jnp.maximum(found.scales, size), lost=lost
        )

        bounds = SLACK * (errors + roundoff * size)
        scales = jnp.maximum(now.scales, least_scale(model, rule, steps_left))
        has_choice = (advantage > -np.inf).any(axis=1)
        if rule.temperature is None:
            relative = advantage - jnp.where(lost, 0, last.held)[:, None]
        else:
            relative = jnp.where(
                lost[:, None], uniform_logs, softmax(advantage, rule.temperature)[1]
            )
        return now, (
            goal.is_met(bounds, scales, LENIENT).all(),
            bounds.max(),
            jnp.where(lost, -np.inf, values[:, 0]),
            centres[:, :1] + (advantage + centres[:, 1:]),
            jnp.where(has_choice, advantage.argmax(axis=1).astype(jnp.int32), fallback),
            relative,
        )

    finite = jnp.where(final == -np.inf, 0, final)
    size = jnp.abs(finite)
    end = _Level(
        values=as_pairs(finite), errors=roundoff * size, scales=size, lost=final == -np.inf
    )
    steps_left = jnp.arange(horizon, 0, -1, dtype=final.dtype)
    met, bounds, values, q, policy, relative = lax.scan(step_back, end, steps_left, reverse=True)[1]
    valid = is_valid(model, available, rule) & (final < np.inf).all()
    bound = jnp.maximum(bounds.max(), end.errors.max())
    values, q, relative = (
        jnp.where(valid, x, np.nan) for x in (jnp.vstack([values, final]), q, relative)
    )
    bound = jnp.where(valid & (bound < np.inf), bound, np.inf)
    chances = None if rule.temperature is None else jnp.exp(relative)
    return valid & met.all(), (values, q, policy, bound, relative, chances)
