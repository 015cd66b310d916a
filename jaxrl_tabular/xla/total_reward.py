"""Values with a true bound, from rounds of backups.

If a backup lowers V + e everywhere, and one under the policy raises V - e, then both the optimum
and what the policy earns lie between the two. A backup that fails by at most c is made up for by
adding c / (1 - discount). First e is 0. If that is not good enough, it comes from `bracket`. At
discount 1 nothing can be made up for, and the proof also shows that every cycle loses reward.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import LENIENT, SLACK, STRICT, Goal
from jaxrl_tabular.contract.request import MOST_BACKUPS, Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.xla.backups import backed_up_repeatedly
from jaxrl_tabular.xla.choices import Measured, softmax
from jaxrl_tabular.xla.listed import Listed
from jaxrl_tabular.xla.model import Model, as_pairs, either
from jaxrl_tabular.xla.rounds import (
    MOST_FACTORED,
    Iterate,
    Target,
    bracket,
    first_iterate,
    residuals_at,
    settled,
)
from jaxrl_tabular.xla.watching import Watch

_FIRST_BACKUPS = 48  # They carry news of far rewards more cheaply than small models' rounds do.
_FIRST_ROUNDS, _SWEEPS = 5, 4  # Of modified policy iteration, in a larger model
_MOST_SCALE_SWEEPS = 256


class _Start(Struct):
    stops: Array | None
    lost: Array | None
    valid: Array
    rule: Rule
    target: Target
    first: Iterate
    backups: Array  # How many have made the first values


def total_reward(
    model: Model, rule: Rule, goal: Goal, request: Request, patience: Any, watch: Watch
) -> tuple[Array, Estimate]:
    """`patience` is as in `Target`."""
    start = _started(model, rule, goal, request, patience)
    model, rule = model.replace(stops=start.stops, lost=start.lost, valid=start.valid), start.rule
    found = settled(model, rule, start.target, start.first, watch)
    errors, is_enough = _first_bounds(model, rule, goal, found)

    def tightened() -> Array:
        sides = bracket(model, rule, start.target, found, Watch(watch.progress))
        return _second_bounds(model, found, errors, *sides)

    if checks.is_traced(is_enough):
        errors = lax.cond(is_enough, lambda: errors, tightened)
    elif not is_enough:
        errors = tightened()
    return _reported(model, rule, goal, request, start.target, start.backups, found, errors)


def _with_stops(model: Model, rule: Rule) -> Model:
    """At discount 1, a state that can only idle is as good as a terminal one."""
    model = model.without_infeasible(rule)
    taken = model.available
    if rule.is_given():
        taken = action_probabilities(rule.policy(), model.actions) > 0
    if (idle := model.idle(taken)) is None:
        return model
    if rule.is_soft():  # A choice would pay entropy for ever.
        idle &= taken.sum(axis=1) == 1
    return model.replace(stops=either(model.stops, idle))


@cached_jit
def _started(model: Model, rule: Rule, goal: Goal, request: Request, patience: Any) -> _Start:
    model, rule = model.replace(valid=model.valid & (model.discount <= 1)).checked(rule)
    model, zeros = _with_stops(model, rule), jnp.zeros(model.states, model.discount.dtype)
    # A residual counts once for each step to come. A soft policy needs all the digits there are.
    share = jnp.zeros_like(model.discount) if rule.is_soft() else model.leak()
    relative = jnp.where(goal.tolerance > 0, 0, goal.relative)
    absolute = goal.tolerance / 4 + relative * model.least_scale(rule, 1 / model.leak())
    target = Target(
        bonus=zeros,
        absolute=zeros + share * absolute,
        relative=share * relative,
        limit=jnp.minimum(goal.limit, 2**31 - 2).astype(jnp.int32),
        patience=jnp.int32(patience),
        sweeps=None,
    )

    values, backups = zeros, jnp.int32(0)
    if request.has_values:  # With no reward at all, iteration would never bring it down to 0.
        values = jnp.where(model.least_reward > 0, model.unless_stopped(zeros + request.values), 0)
    if request.method == Method.MODIFIED_POLICY_ITERATION:
        target = target.replace(sweeps=jnp.int32(request.sweeps))
    elif isinstance(model, Listed) and rule.choice == Choice.GREEDY:
        values, backups = _after_backups(model, request, target, values)
    elif request.method == Method.VALUE_ITERATION:
        target = target.replace(sweeps=jnp.int32(0))
    first = first_iterate(model, rule, as_pairs(values))
    if request.has_policy:
        first = _under_policy(model, rule, request.policy, first)
    return _Start(
        stops=model.stops,
        lost=model.lost,
        valid=model.valid,
        rule=rule,
        target=target.replace(limit=target.limit - backups),
        first=first,
        backups=backups,
    )


def _after_backups(
    model: Listed, request: Request, target: Target, values: Array
) -> tuple[Array, Array]:
    """Value iteration is all backups, unless they crawl. The adaptive method begins with a few."""
    if request.method == Method.POLICY_ITERATION:
        return values, jnp.int32(0)
    most, is_large = jnp.minimum(target.limit, MOST_BACKUPS), model.states > MOST_FACTORED
    back_up = functools.partial(
        backed_up_repeatedly, model, values, lambda x: 0.9 * target.allowed(x)
    )
    if request.method == Method.IN_PLACE:
        found = back_up(most, most, order=request.order)
    elif request.method == Method.VALUE_ITERATION:
        found = back_up(most, most)
    elif is_large:
        found = back_up(_FIRST_ROUNDS, most // 2, sweeps=_SWEEPS)
    else:
        found = back_up(_FIRST_BACKUPS, most // 2)
    return found.values, found.count


def _under_policy(model: Model, rule: Rule, actions: Array, first: Iterate) -> Iterate:
    """The first correction then evaluates these actions."""
    given = dataclasses.replace(rule, choice=Choice.ACTIONS, actions=actions)
    found = residuals_at(model, given, first.values, is_average=False)
    residual = jnp.where(jnp.isfinite(found.residual), found.residual, 0)
    last = first.last.replace(residual=residual, lower=residual, policy=actions)
    return first.replace(last=last, rounds=jnp.int32(1))


def _bounds(model: Model, values: Array, gap: Any, above: Measured, below: Measured) -> Array:
    rise = model.unless_stopped(jnp.maximum(above.upper, -below.lower), -np.inf)
    top, leak, size = rise.max(), 1 - model.discount - model.discount_error, abs(values[:, 0])
    common = jnp.where(top < 0, 0, jnp.where(leak > 0, top / leak, np.inf))
    errors = SLACK * (abs(gap) + common + model.roundoff * size) + np.finfo(model.result).tiny
    is_known = (errors < np.inf) & ~jnp.isnan(rise).any() & (size <= np.finfo(model.result).max)
    return model.unless_stopped(jnp.where(is_known, errors, np.inf))


@cached_jit
def _first_bounds(model: Model, rule: Rule, goal: Goal, found: Iterate) -> tuple[Array, Array]:
    """And whether there is no use in trying for better."""
    errors = _bounds(model, found.values, 0, found.last, found.last)
    scales = jnp.maximum(abs(found.values[:, 0]), model.least_scale(rule, 1 / model.leak()))
    return errors, goal.is_met(errors, scales, STRICT).all() | ~found.finished


@cached_jit
def _second_bounds(
    model: Model, found: Iterate, errors: Array, gap: Array, above: Measured, below: Measured
) -> Array:
    return jnp.minimum(errors, _bounds(model, found.values, gap, above, below))


def _is_met(model: Model, rule: Rule, goal: Goal, found: Iterate, errors: Array) -> Array:
    """Where rewards cancel, a state's scale is far above its value. Sweeps show that."""
    least, policy = model.least_scale(rule, 1 / model.leak()), found.last.policy
    leniency = jnp.where(found.finished, LENIENT, STRICT)
    may_help = (goal.tolerance == 0) & (errors < np.inf).all()

    def is_met(scales: Array) -> Array:
        return goal.is_met(errors, jnp.maximum(scales, least), leniency).all()

    def goes_on(last: tuple[Array, Array]) -> Array:
        return may_help & ~is_met(last[0]) & (last[1] < _MOST_SCALE_SWEEPS)

    def swept(last: tuple[Array, Array]) -> tuple[Array, Array]:
        scales = model.unless_stopped(model.paid(policy)) + model.onward(policy)(last[0])
        return jnp.maximum(last[0], scales), last[1] + 1

    return is_met(lax.while_loop(goes_on, swept, (abs(found.values[:, 0]), jnp.int32(0)))[0])


def _method(model: Model, rule: Rule, request: Request, target: Target, found: Iterate) -> Any:
    is_factored = isinstance(model, Listed) and model.states <= MOST_FACTORED
    if rule.is_soft():
        return Method.NEWTON
    if rule.is_given():
        return Method.ELIMINATION if is_factored else Method.ITERATION
    solving = Method.POLICY_ITERATION if is_factored else Method.MODIFIED_POLICY_ITERATION
    if target.sweeps is not None:
        return jnp.where(found.is_plain(target), request.method, solving)
    is_all_backups = is_factored or request.method != Method.ADAPTIVE
    if isinstance(model, Listed) and request.method != Method.POLICY_ITERATION and is_all_backups:
        return jnp.where(found.rounds == 1, Method.VALUE_ITERATION, solving)
    return solving


def status_of(model: Model, is_met: Array, is_exhausted: Any) -> Array:
    failure = jnp.where(is_exhausted, Status.OUT_OF_ITERATIONS, Status.FELL_SHORT)
    status = jnp.where(model.valid, jnp.where(is_met, Status.CONVERGED, failure), Status.INVALID)
    return status.astype(jnp.int32)


def shown(model: Model, numbers: Array, is_lost: Any = False) -> Array:
    return jnp.where(model.valid, jnp.where(is_lost, -np.inf, numbers), np.nan)


@cached_jit
def _reported(
    model: Model,
    rule: Rule,
    goal: Goal,
    request: Request,
    target: Target,
    backups: Array,
    found: Iterate,
    errors: Array,
) -> tuple[Array, Estimate]:
    last, values, nowhere = found.last, found.values, jnp.zeros(model.states, bool)
    stops, lost = (nowhere if x is None else x for x in (model.stops, model.lost))
    advantage: Any = last.advantage
    if advantage is None:
        advantage = model.backed_up(values, values, None, ("advantage",)).advantage
    policy = last.policy if last.policy.ndim == 1 else advantage.argmax(axis=1).astype(jnp.int32)
    first_actions, uniform_logs = model.uniform_policy()
    if rule.is_soft():
        relative = jnp.where(stops[:, None], uniform_logs, softmax(advantage, rule.temperature)[1])
    else:
        relative = advantage - last.residual[:, None]

    iterations = backups + jnp.maximum(found.rounds - 1, 0)
    errors = jnp.where(model.valid, errors, np.inf)
    estimate = Estimate(
        values=shown(model, values[:, 0], lost),
        q=shown(model, values[:, :1] + (advantage + values[:, 1:])),
        policy=jnp.where(stops, first_actions, policy),
        error_bound=errors.max(),
        state_bounds=errors,
        iterations=jnp.int32(0) if rule.is_given() else iterations,
        method=jnp.asarray(_method(model, rule, request, target, found), jnp.int32),
        culprits=jnp.full(2, -1, jnp.int32),
        endless=stops,
        advantage=shown(model, relative) if request.keeps_advantage else None,
    )
    is_met = _is_met(model, rule, goal, found, errors)
    return status_of(model, is_met, iterations >= goal.limit), estimate
