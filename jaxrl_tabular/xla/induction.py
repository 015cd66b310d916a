"""Backward induction, which carries each state's error and scale beside its value."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.goal import LENIENT, SLACK, Goal
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.xla.model import Model, as_pairs, shifted
from jaxrl_tabular.xla.residuals import Measured, measured_in_full, reported_advantage

_FAR_OFF = 16  # In scales


class _Level(Struct):
    """At one step. A state that is `lost` is worth -inf, and holds 0."""

    values: Array  # [S, 2]
    errors: Array
    scales: Array
    lost: Array


class _Centred(Struct):
    centres: Array
    last: Measured
    scales: Array
    count: Array
    goes_on: Array


class _Row(Struct):
    valid: Array
    is_met: Array
    bound: Array
    values: Array
    q: Array
    policy: Array
    advantage: Array


def rule_at_step(rule: Rule, step: Array) -> Rule:
    if not rule.per_step:
        return rule
    name = "actions" if rule.choice == Choice.ACTIONS else "probabilities"
    return dataclasses.replace(rule, per_step=False, **{name: rule.policy()[step]})


def induction(
    model: Model, rule: Rule, goal: Goal, final: Array, horizon: int, keeps_advantage: bool
) -> tuple[Array, Estimate]:
    """The model may be a stack, with one for each step."""

    def step_back(later: _Level, step: Array) -> tuple[_Level, _Row]:
        own = model.at_step(step).replace(least_reward=least_reward, lost=later.lost)
        return _step_back(*own.checked(rule_at_step(rule, step)), goal, later, horizon - step)

    least_reward = jnp.where(model.least_reward > 0, model.least_reward, np.inf).min()
    least_reward = jnp.where(least_reward < np.inf, least_reward, 0)
    final = final.astype(model.discount.dtype)
    lost, finite = final == -np.inf, jnp.where(final == -np.inf, 0, final)
    errors = model.roundoff * abs(finite)
    end = _Level(values=as_pairs(finite), errors=errors, scales=abs(finite), lost=lost)
    rows = lax.scan(step_back, end, jnp.arange(horizon, dtype=jnp.int32), reverse=True)[1]

    model = model.replace(valid=rows.valid.all() & (final < np.inf).all())
    bound, advantage = jnp.maximum(rows.bound.max(), errors.max()), model.shown(rows.advantage)
    return model.status(rows.is_met.all()), Estimate(
        values=model.shown(jnp.vstack([rows.values, final])),
        q=model.shown(rows.q),
        policy=rows.policy,
        error_bound=jnp.where(model.valid & (bound < np.inf), bound, np.inf),
        advantage=advantage if keeps_advantage or rule.is_soft() else None,
        probabilities=jnp.exp(advantage) if rule.is_soft() else None,
    )


def _step_back(
    model: Model, rule: Rule, goal: Goal, later: _Level, steps_left: Array
) -> tuple[_Level, _Row]:
    found = _centred(model, rule, later)
    last, centres = found.last, found.centres
    advantage: Any = last.advantage
    stops = (last.residual == -np.inf) | ~model.available.any(axis=1)
    lost = stops if model.terminal is None else stops & ~model.terminal
    values = jnp.where(stops[:, None], 0, shifted(centres, last.residual))
    size = abs(values[:, 0])
    errors = jnp.where(
        stops, 0, jnp.maximum(last.upper - last.residual, last.residual - last.lower)
    )
    now = _Level(values=values, errors=errors, scales=jnp.maximum(found.scales, size), lost=lost)

    bounds = SLACK * (errors + model.roundoff * size)
    bounds = jnp.where(size <= np.finfo(model.result).max, bounds, np.inf)
    scales = jnp.maximum(now.scales, model.least_scale(rule, steps_left))
    greedy, has_choice = advantage.argmax(axis=1).astype(jnp.int32), advantage.max(axis=1) > -np.inf
    return now, _Row(
        valid=model.valid,
        is_met=goal.is_met(bounds, scales, LENIENT).all(),
        bound=bounds.max(),
        values=jnp.where(lost, -np.inf, values[:, 0]),
        q=centres[:, :1] + (advantage + centres[:, 1:]),
        policy=jnp.where(has_choice, greedy, model.uniform_policy()[0]),
        advantage=reported_advantage(model, rule, advantage, last.residual, stops),
    )


def _centred(model: Model, rule: Rule, later: _Level) -> _Centred:
    """A backup is a change from the state's later value, which keeps digits if that is near.

    Where it proves far off, as after a penalty at the end, the change is taken from 0 instead.
    Both attempts are turns of one loop, so that only one backup is compiled.
    """
    model, carried = model.at(later.values).carrying(later.errors)

    def attempt(centres: Array, count: Array) -> _Centred:
        last = measured_in_full(model, rule, later.values, centres, carried)
        scales = model.reward_size(last.policy) + model.onward(last.policy)(later.scales)
        scales = jnp.where((last.residual > -np.inf) & model.available.any(axis=1), scales, 0)
        near = _FAR_OFF * jnp.maximum(scales, abs(centres[:, 0] + last.residual))
        is_far_off = (abs(centres[:, 0]) > near) & (count == 0)
        centres = jnp.where(is_far_off[:, None], 0, centres)
        return _Centred(
            centres=centres, last=last, scales=scales, count=count + 1, goes_on=is_far_off.any()
        )

    first = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, later.values, jnp.int32(0)))
    first = first.replace(centres=later.values, goes_on=jnp.bool_(True))
    return lax.while_loop(lambda x: x.goes_on, lambda x: attempt(x.centres, x.count), first)
