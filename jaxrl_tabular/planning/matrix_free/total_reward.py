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
    shifted,
    under,
    unlisted,
)
from jaxrl_tabular.chains.rows import SLACK
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.numerics import float_type, unit_roundoff
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.bounds.accuracy import ACCEPTED, AIM, Goal
from jaxrl_tabular.planning.estimate import Estimate
from jaxrl_tabular.planning.matrix_free.rounds import (
    Aim,
    Iterate,
    Rule,
    first_iterate,
    measured,
    next_iterate,
)
from jaxrl_tabular.planning.matrix_free.watching import Watch
from jaxrl_tabular.planning.methods.plan import UNDISCOUNTED_LEAK
from jaxrl_tabular.planning.methods.total_reward import (
    ITERATION,
    LOWEST_LOG,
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
    given = (
        rule,
        goal.tolerance,
        np.zeros(mdp.num_states, float_type()) if values is None else values,
    )
    rule, tolerance, values = lax.stop_gradient(given) if checks.is_traced(given) else given
    limits: Any = tolerance, goal.relative, np.int32(sweeps), np.int32(min(goal.limit, 2**31 - 2))
    aim, first = _begun(model, rule, values, *limits)
    found = converged(model, rule, aim, first, watch)
    errors, is_enough = _first_bounds(model, found, tolerance)

    def tightened() -> Array:
        above = converged(model, rule, *_with_bonus(aim, found), watch and Watch(watch.progress))
        return _second_bounds(model, rule, found, above, errors)

    if checks.is_traced(is_enough):
        errors = lax.cond(is_enough, lambda: errors, tightened)
    elif not is_enough:
        errors = tightened()
    method = NEWTON if rule.temperature is not None else MODIFIED if sweeps else VALUE_ITERATION
    result = _reported(model, rule, found, errors, tolerance, advantage)
    return local(result, model).replace(
        method=np.int32(method if rule.policy is None else ITERATION)
    )


def log_policy(advantage: Array, temperature: Array) -> Array:
    return jnp.where(advantage > -np.inf, jnp.maximum(advantage / temperature, LOWEST_LOG), -np.inf)


def _least_scale(model: Unlisted) -> Array:
    assert model.storage.survey
    return jnp.maximum(model.storage.survey.least_reward, 2.0**40 * np.finfo(float_type()).tiny)


@cached_jit
def _begun(
    model: Unlisted,
    rule: Rule,
    values: Array,
    tolerance: Array,
    relative: Array,
    sweeps: Array,
    limit: Array,
) -> tuple[Aim, Iterate]:
    """A residual counts once for each step to come.

    A soft policy needs all the digits there are.
    """
    leak = jnp.where(model.discount < 1, 1 - model.discount, UNDISCOUNTED_LEAK)
    leak, least = leak * (rule.temperature is None), relative * _least_scale(model)
    aim = Aim(
        bonus=jnp.zeros_like(values),
        absolute=jnp.full_like(values, leak * jnp.where(tolerance > 0, tolerance / 4, least)),
        relative=leak * relative * (tolerance == 0),
        sweeps=sweeps,
        limit=limit,
    )
    return aim, first_iterate(model, rule, as_pairs(values))


def _bounds(model: Unlisted, values: Array, candidate: Any, rise: Array) -> Array:
    """Backups miss what `candidate` needs of them by at most `rise`."""
    top, leak = rise.max(), 1 - model.discount - model.discount_error
    common = jnp.where(top < 0, 0, jnp.where(leak > 0, top / leak, np.inf))
    errors = SLACK * (candidate + common + unit_roundoff(values) * jnp.abs(values[:, 0]))
    return jnp.where(jnp.isnan(errors) | jnp.isnan(rise).any(), np.inf, errors)


@cached_jit
def _first_bounds(model: Unlisted, found: Iterate, tolerance: Array) -> tuple[Array, Array]:
    """And whether there is no use in trying for better."""
    errors = _bounds(model, found.values, 0, jnp.maximum(found.last.upper, -found.last.lower))
    scale = jnp.maximum(jnp.abs(found.values[:, 0]), _least_scale(model))
    return errors, (
        errors <= jnp.where(tolerance > 0, tolerance, AIM * scale)
    ).all() | ~found.finished


@cached_jit
def _with_bonus(aim: Aim, found: Iterate) -> tuple[Aim, Iterate]:
    bonus, zero = (
        _ROOM * jnp.maximum(found.last.upper, -found.last.lower),
        jnp.zeros_like(aim.relative),
    )
    aim = aim.replace(bonus=bonus, absolute=bonus / 4, relative=zero, sweeps=jnp.int32(-1))
    start = {"least_misfit": zero + np.inf, "switched": jnp.bool_(False), "rounds": jnp.int32(1)}
    return aim, found.replace(goes_on=jnp.bool_(True), **start)


@cached_jit
def _second_bounds(
    model: Unlisted, rule: Rule, found: Iterate, above: Iterate, errors: Array
) -> Array:
    gap = (above.values - found.values).sum(axis=1)
    held = rule if rule.temperature is not None else Rule(policy=found.last.policy)
    below = measured(model, held, shifted(found.values, -gap))
    rise = jnp.maximum(above.last.upper, -below.lower)
    return jnp.minimum(errors, _bounds(model, found.values, jnp.abs(gap), rise))


@functools.partial(cached_jit, static=(5,))
def _reported(
    model: Unlisted, rule: Rule, found: Iterate, errors: Array, tolerance: Array, keeps: bool
) -> Estimate:
    values, last, survey = found.values[:, 0], found.last, model.storage.survey
    advantage: Any = last.advantage
    if advantage is None:
        advantage = backed_up(model, found.values, kept=("advantage",)).advantage

    # Where rewards cancel, a state's scale is far above its value, but not below what follows it.
    def is_short(scale: Any) -> Array:
        return ~(errors <= jnp.where(tolerance > 0, tolerance, ACCEPTED * scale[0])).all()

    scale = lax.while_loop(
        lambda scale: is_short(scale) & (scale[1] < _SCALE_SWEEPS) & (tolerance == 0),
        lambda scale: (jnp.maximum(scale[0], under(model, last.policy, scale[0])), scale[1] + 1),
        (jnp.maximum(jnp.abs(values), _least_scale(model)), 0),
    )
    valid = survey.valid & (model.discount >= 0) & (model.discount <= 1)  # type: ignore[union-attr]
    if rule.policy is not None and rule.policy.ndim == 2:
        valid &= (rule.policy >= 0).all() & (jnp.abs(rule.policy.sum(axis=1) - 1) < 1e-3).all()
    elif rule.policy is not None:
        valid &= ((rule.policy >= 0) & (rule.policy < model.storage.actions)).all()
    relative = advantage - last.held[:, None]
    if rule.temperature is not None:
        valid &= rule.temperature > 0
        relative = log_policy(relative, rule.temperature)
    errors = jnp.where(valid, errors, np.inf)
    return Estimate(
        values=jnp.where(valid, values, np.nan),
        q=values[:, None] + (advantage + found.values[:, 1:]),
        policy=last.policy if last.policy.ndim == 1 else advantage.argmax(axis=1).astype(jnp.int32),
        state_bounds=errors,
        error_bound=errors.max(),
        iterations=found.rounds - 1,
        method=jnp.int32(0),
        culprit=jnp.int32(-1),
        endless=jnp.zeros(len(values), bool),
        advantage=relative if keeps else values[:1],
        converged=valid & ~is_short(scale) & (found.finished | (tolerance > 0)),
    )
