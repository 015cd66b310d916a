"""Values with a true bound, from rounds of backups.

If a backup lowers V + e everywhere, and one under the policy raises V - e, then both the optimum
and what the policy earns lie between the two. A backup that fails by at most c is made up for by
adding c / (1 - discount). First e is 0. If that is not good enough, e comes from the model in which
each state is paid its own noise besides, and so follows the states that it can reach.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.chains.expectations import (
    Unlisted,
    as_pairs,
    backed_up,
    scales_under,
    shifted,
    unlisted,
)
from jaxrl_tabular.chains.rows import SLACK
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.numerics import float_type, unit_roundoff
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.estimate import Estimate
from jaxrl_tabular.planning.goal import LEAST_ENTROPY, LENIENT, STRICT, Goal
from jaxrl_tabular.planning.matrix_free.infeasible import is_valid, lost_states, without_choice
from jaxrl_tabular.planning.matrix_free.rounds import (
    PATIENCE_WITH_ONE_POLICY,
    Aim,
    Iterate,
    Rule,
    first_iterate,
    measured,
    next_iterate,
    softmax,
)
from jaxrl_tabular.planning.matrix_free.watching import Watch
from jaxrl_tabular.planning.methods.plan import UNDISCOUNTED_LEAK
from jaxrl_tabular.planning.methods.total_reward import (
    ITERATION,
    MODIFIED,
    NEWTON,
    VALUE_ITERATION,
)

_ROOM, _SCALE_SWEEPS = 1.5, 8


def model_of(mdp: MDP, watch: Watch | None, *others: Any) -> Unlisted:
    """States spread over devices only in a user's plain call."""
    traced = checks.is_transformed(mdp, others)
    model = unlisted(mdp, watch.devices if watch and not traced else ())
    return lax.stop_gradient(model) if traced else model


def converged(model: Unlisted, rule: Rule, aim: Aim, now: Iterate, watch: Watch | None) -> Iterate:
    advance = functools.partial(next_iterate, model, rule, aim)
    if checks.is_transformed(model, rule, aim, now):
        return lax.while_loop(lambda now: now.goes_on, advance, now)
    with (watch or Watch(progress=False)).showing() as hear:
        while now.goes_on:
            machine.require_not_cancelled()
            now = advance(now)
            hear(float(now.misfit))
            if watch and watch.saved:
                watch.saved.write(np.asarray(now.values)[:, 0], if_due=True)
    return now


def local(tree: Any, model: Unlisted) -> Any:
    """Every device has all of each result, so one copy serves."""
    return machine.on_device(jax.tree.map(np.asarray, tree)) if model.devices else tree


@without_debugging()
def estimate(
    mdp: MDP,
    goal: Goal,
    rule: Rule,
    values: Any,
    sweeps: int,
    watch: Watch | None,
    advantage: bool = True,
) -> Estimate:
    """`sweeps` is as in `Aim`."""
    model = model_of(mdp, watch, rule, values, goal.tolerance)
    values = np.zeros(mdp.num_states, float_type()) if values is None else values
    given = rule, goal, values
    rule, goal, values = lax.stop_gradient(given) if checks.is_traced(given) else given
    model = model.replace(lost=lost_states(mdp, rule))
    aim, first = _begun(model, rule, goal, values, np.int32(sweeps))
    found = converged(model, rule, aim, first, watch)
    errors, is_enough = _first_bounds(model, rule, goal, found)

    def tightened() -> Array:
        above = converged(model, rule, *_with_bonus(aim, found), watch and Watch(watch.progress))
        return _second_bounds(model, rule, found, above, errors)

    if checks.is_traced(is_enough):
        errors = lax.cond(is_enough, lambda: errors, tightened)
    elif not is_enough:
        errors = tightened()
    method = NEWTON if rule.temperature is not None else MODIFIED if sweeps else VALUE_ITERATION
    result = _reported(model, mdp.legal, rule, goal, found, errors, advantage)
    return local(result, model).replace(
        method=np.int32(method if rule.policy is None else ITERATION)
    )


def least_scale(model: Unlisted, rule: Rule, steps: Any) -> Array:
    """With so many `steps` to come."""
    assert model.storage.survey
    least = jnp.maximum(model.storage.survey.least_reward, 2.0**40 * np.finfo(float_type()).tiny)
    if rule.temperature is None:
        return least
    return jnp.maximum(least, LEAST_ENTROPY * rule.temperature * steps)


def _leak(model: Unlisted) -> Array:
    return jnp.where(model.discount < 1, 1 - model.discount, UNDISCOUNTED_LEAK)


@cached_jit
def _begun(
    model: Unlisted, rule: Rule, goal: Goal, values: Array, sweeps: Array
) -> tuple[Aim, Iterate]:
    """A residual counts once for each step to come. A soft policy needs all the digits."""
    share = _leak(model) if rule.temperature is None else jnp.zeros((), values.dtype)
    relative = jnp.where(goal.tolerance > 0, 0, goal.relative)
    absolute = goal.tolerance / 4 + relative * least_scale(model, rule, 1 / _leak(model))
    aim = Aim(
        bonus=jnp.zeros_like(values),
        absolute=jnp.full_like(values, share * absolute),
        relative=share * relative,
        sweeps=sweeps,
        limit=jnp.minimum(goal.limit, 2**31 - 2).astype(jnp.int32),
        patience=jnp.int32(PATIENCE_WITH_ONE_POLICY),
    )
    # With no reward at all, iteration would never bring a guess down to 0.
    assert model.storage.survey
    values = jnp.where(model.storage.survey.least_reward > 0, values, 0)
    return aim, first_iterate(model, rule, as_pairs(values))


def _bounds(model: Unlisted, values: Array, candidate: Any, rise: Array) -> Array:
    """Backups miss what `candidate` needs of them by at most `rise`."""
    top, leak = rise.max(), 1 - model.discount - model.discount_error
    common = jnp.where(top < 0, 0, jnp.where(leak > 0, top / leak, np.inf))
    errors = SLACK * (candidate + common + unit_roundoff(values) * jnp.abs(values[:, 0]))
    return jnp.where(jnp.isnan(errors) | jnp.isnan(rise).any(), np.inf, errors)


@cached_jit
def _first_bounds(model: Unlisted, rule: Rule, goal: Goal, found: Iterate) -> tuple[Array, Array]:
    """And whether there is no use in trying for better."""
    errors = _bounds(model, found.values, 0, jnp.maximum(found.last.upper, -found.last.lower))
    scale = jnp.maximum(jnp.abs(found.values[:, 0]), least_scale(model, rule, 1 / _leak(model)))
    return errors, goal.is_met(errors, scale, STRICT).all() | ~found.finished


@cached_jit
def _with_bonus(aim: Aim, found: Iterate) -> tuple[Aim, Iterate]:
    # The values must move away from both sides, so a residual below 0 is made up for first.
    last, zero = found.last, jnp.zeros_like(aim.relative)
    margin = _ROOM * jnp.maximum(last.upper, -last.lower)
    bonus = margin + jnp.maximum(-last.held, 0)
    aim = aim.replace(bonus=bonus, absolute=margin / 4, relative=zero, sweeps=jnp.int32(-1))
    start = {"least_misfit": zero + np.inf, "switched": jnp.bool_(False), "rounds": jnp.int32(1)}
    return aim, found.replace(goes_on=jnp.bool_(True), **start)


@cached_jit
def _second_bounds(
    model: Unlisted, rule: Rule, found: Iterate, above: Iterate, errors: Array
) -> Array:
    gap = (above.values - found.values).sum(axis=1)
    held = rule if rule.temperature is not None else Rule(policy=found.last.policy)
    below = model.stand_in(measured(model, held, shifted(found.values, -gap)))
    rise = jnp.maximum(above.last.upper, -below.lower)
    return jnp.minimum(errors, _bounds(model, found.values, jnp.abs(gap), rise))


def _is_met(model: Unlisted, rule: Rule, goal: Goal, found: Iterate, errors: Array) -> Array:
    """Where rewards cancel, a state's scale is far above its value. A few sweeps show that."""
    least = least_scale(model, rule, 1 / _leak(model))
    leniency = jnp.where(found.finished, LENIENT, STRICT)

    def is_met(scales: Array) -> Array:
        return goal.is_met(errors, jnp.maximum(scales, least), leniency).all()

    def goes_on(last: tuple[Array, int]) -> Array:
        return ~is_met(last[0]) & (last[1] < _SCALE_SWEEPS) & (goal.tolerance == 0)

    def swept(last: tuple[Array, int]) -> tuple[Array, int]:
        return jnp.maximum(last[0], scales_under(model, found.last.policy, last[0])), last[1] + 1

    return is_met(lax.while_loop(goes_on, swept, (jnp.abs(found.values[:, 0]), 0))[0])


@functools.partial(cached_jit, static=(6,))
def _reported(
    model: Unlisted,
    legal: Array,
    rule: Rule,
    goal: Goal,
    found: Iterate,
    errors: Array,
    keeps: bool,
) -> Estimate:
    available, last, centres = model.storage.available(legal), found.last, found.values
    lost = jnp.zeros(len(legal), bool) if model.lost is None else model.lost
    advantage: Any = last.advantage
    if model.lost is not None:  # Such a state has stood in for another, but has a Q of its own.
        advantage, centres = None, jnp.where(lost[:, None], 0, centres)
    if advantage is None:
        advantage = backed_up(model, centres, kept=("advantage",)).advantage
    policy = last.policy if last.policy.ndim == 1 else advantage.argmax(axis=1).astype(jnp.int32)
    fallback, uniform_logs = without_choice(available)
    if rule.temperature is None:
        relative = advantage - last.held[:, None]
    else:
        relative = jnp.where(lost[:, None], uniform_logs, softmax(advantage, rule.temperature)[1])

    valid = is_valid(model, available, rule) & (model.discount <= 1)
    is_met = lost.all() | _is_met(model, rule, goal, found, errors)
    errors = jnp.where(valid, jnp.where(lost, 0, errors), np.inf)
    return Estimate(
        values=jnp.where(valid, jnp.where(lost, -np.inf, centres[:, 0]), np.nan),
        q=jnp.where(valid, centres[:, :1] + (advantage + centres[:, 1:]), np.nan),
        policy=jnp.where(lost, fallback, policy),
        state_bounds=errors,
        error_bound=errors.max(),
        iterations=found.rounds - 1,
        method=jnp.int32(0),
        culprit=jnp.int32(-1),
        endless=lost,
        advantage=jnp.where(valid, relative, np.nan) if keeps else errors[:1],
        converged=valid & is_met,
    )
