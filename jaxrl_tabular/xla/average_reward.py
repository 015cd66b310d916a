"""The best reward per step.

For any bias, the best gain is at most the largest residual, and a policy's is at least its least
(Odoni, 1969).
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import LENIENT, SLACK, STRICT, Goal
from jaxrl_tabular.contract.request import Method, Request
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.xla.distributions import recurrent_state
from jaxrl_tabular.xla.listed import Listed
from jaxrl_tabular.xla.model import Model, as_pairs, either
from jaxrl_tabular.xla.residuals import Measured
from jaxrl_tabular.xla.rounds import (
    Iterate,
    Stopping,
    bracket,
    centre,
    first_iterate,
    first_state,
    settled,
    tightened,
)
from jaxrl_tabular.xla.total_reward import total_reward
from jaxrl_tabular.xla.watching import Watch


class Proved(Struct):
    found: Iterate
    gain: Array
    bound: Array
    scale: Array


def average_reward(
    model: Model, rule: Rule, goal: Goal, patience: Any, watch: Watch
) -> tuple[Array, Estimate]:
    """It falls short if the gain differs among states. `patience` is as in `Stopping`."""
    fields, rule = _feasible(model, rule)
    model = model.replace(**fields)
    proved = proved_gain(model, rule, goal, patience, watch)
    status, estimate = _reported(model, goal, proved)
    if isinstance(model, Listed):
        model = model.replace(valid=status == Status.CONVERGED)
        estimate.bias_error_bound = _bias_bound(
            model, rule, goal, patience, proved, estimate.values
        )
    return status, estimate


def proved_gain(model: Model, rule: Rule, goal: Goal, patience: Any, watch: Watch) -> Proved:
    """The one gain of the states that do not stop."""
    stopping, first = _started(model, rule, goal, patience)
    found = settled(model, rule, stopping, first, watch)
    bound, is_enough = _first_bound(model, rule, goal, found)

    def tighten() -> Array:
        return _second_bound(model, found, bound, *bracket(model, rule, stopping, found, watch)[1:])

    return _with_scale(model, rule, found, tightened(bound, is_enough, tighten))


@cached_jit
def _feasible(model: Model, rule: Rule) -> tuple[dict[str, Any], Rule]:
    """The fields of the model that change, and the checked rule. The discount is 1 already."""
    model, rule = model.checked(rule)
    model = model.without_infeasible(rule)
    return {x: getattr(model, x) for x in ("lost", "stops", "valid")}, rule


@cached_jit
def _started(model: Model, rule: Rule, goal: Goal, patience: Any) -> tuple[Stopping, Iterate]:
    zero, zeros = jnp.zeros_like(model.discount), jnp.zeros(model.states, model.discount.dtype)
    stopping = Stopping(
        bonus=zeros,
        absolute=zeros + goal.tolerance / 4,
        relative=zero,
        limit=jnp.minimum(goal.limit, 2**31 - 2).astype(jnp.int32),
        patience=jnp.int32(patience),
        sweeps=None,
        is_average=True,
    )
    first = first_iterate(model, rule, as_pairs(zeros))
    return stopping, first.replace(goes_on=~_terminates(model))


def _terminates(model: Model) -> Array:
    if model.terminal is None:
        return model.can_terminate
    return model.can_terminate | model.terminal.any()


def _gain(found: Iterate) -> Array:
    return centre(found.last.residual, found.last.residual - found.last.lower)


def _bound(model: Model, gain: Array, above: Measured, below: Measured) -> Array:
    bound = jnp.maximum(above.upper.max() - gain, gain - below.lower.min())
    return jnp.where(bound < np.inf, SLACK * (bound + model.roundoff * abs(gain)), np.inf)


@cached_jit
def _first_bound(model: Model, rule: Rule, goal: Goal, found: Iterate) -> tuple[Array, Array]:
    """Gives the bound, and whether there is no use in trying for a better one."""
    bound = _bound(model, gain := _gain(found), found.last, found.last)
    scale = jnp.maximum(abs(gain), model.least_scale(rule, 1))
    return bound, goal.is_met(bound, scale, STRICT) | ~found.finished


@cached_jit
def _second_bound(
    model: Model, found: Iterate, bound: Array, above: Measured, below: Measured
) -> Array:
    return jnp.minimum(bound, _bound(model, _gain(found), above, below))


@cached_jit
def _with_scale(model: Model, rule: Rule, found: Iterate, bound: Array) -> Proved:
    least_size = model.unless_stopped(model.reward_size(found.last.policy), np.inf).min()
    scale = jnp.maximum(abs(gain := _gain(found)), least_size)
    scale = jnp.maximum(scale, model.least_scale(rule, 1))
    return Proved(found=found, gain=gain, bound=bound, scale=scale)


@cached_jit
def _reported(model: Model, goal: Goal, proved: Proved) -> tuple[Array, Estimate]:
    found, gain, bound, last = proved.found, proved.gain, proved.bound, proved.found.last
    bias = (found.values - found.values[first_state(model)][None]).sum(axis=1)
    lost = jnp.zeros(model.states, bool) if model.lost is None else model.lost
    advantage: Any = last.advantage
    if advantage is None:
        advantage = model.backed_up(found.values, found.values, None, ("advantage",)).advantage
    leniency = jnp.where(found.finished, LENIENT, STRICT)
    is_met = lost.all() | goal.is_met(bound, proved.scale, leniency)
    status = model.status(is_met, found.rounds > goal.limit)
    status = jnp.where(model.valid & _terminates(model), jnp.int32(Status.TERMINATES), status)

    model = model.replace(valid=model.valid & ~_terminates(model))
    return status, Estimate(
        values=model.shown(bias, lost),
        q=model.shown(bias[:, None] + (advantage - gain), lost[:, None]),
        policy=jnp.where(lost, model.uniform_policy()[0], as_actions(last.policy)),
        error_bound=jnp.where(model.valid, jnp.where(lost.all(), 0, bound), np.inf),
        iterations=jnp.maximum(found.rounds - 1, 0),
        culprits=jnp.full(2, -1, jnp.int32),
        advantage=model.shown(advantage - last.residual[:, None], lost[:, None]),
        gains=model.shown(gain, lost),
        bias_error_bound=jnp.full_like(gain, np.inf),
    )


def as_actions(policy: Array) -> Array:
    """For a result. That of a given policy is not read."""
    return policy if policy.ndim == 1 else policy.argmax(axis=1).astype(jnp.int32)


def _bias_bound(
    model: Listed, rule: Rule, goal: Goal, patience: Any, proved: Proved, values: Array
) -> Array:
    """The bias is the best total of r - gain up to a state that the best policy keeps visiting.

    The bound is inf if a loop that avoids that home may be as good.
    """
    acts = model.unless_stopped(jnp.ones(model.states, bool), False)
    policy = proved.found.last.policy
    home = recurrent_state(model.pushing(policy), model.following(policy), acts)[0]
    is_home = jnp.arange(model.states) == home
    homeward = model.replace(
        available=model.available & ~is_home[:, None],
        terminal=either(is_home, model.terminal),
        reward=model.reward - proved.gain,
        size=model.size + abs(proved.gain),
        reward_error=model.reward_error + proved.bound,
        can_terminate=jnp.bool_(True),
        valid=model.valid & acts.any(),
    )
    bias = jnp.where(acts, values - values[home], 0)
    total = total_reward(homeward, rule, goal, iterating_from(bias), patience, Watch())[1]
    errors = abs(total.values - bias) + total.state_bounds + model.roundoff * abs(values)
    bound = 2 * SLACK * jnp.where(acts, errors, 0).max()
    return jnp.where((bound < np.inf) & ~(total.endless & acts & ~is_home).any(), bound, np.inf)


def iterating_from(values: Array) -> Request:
    """Policy iteration."""
    return Request(
        method=Method.POLICY_ITERATION,
        sweeps=0,
        has_values=True,
        values=values,
        has_policy=False,
        policy=None,
        order=None,
        keeps_advantage=False,
    )
