"""Backups until a discounted fixed point is known well enough."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import midrange, two_sum, unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.planning.batching import any_in_batch
from jaxrl_tabular.planning.bounds.certificate import Residual
from jaxrl_tabular.planning.estimate import Estimate, Goal
from jaxrl_tabular.planning.methods.backups import Method
from jaxrl_tabular.planning.model import Model, chosen


class _Step(Struct):
    offset: Array
    gaps: Array
    spread: Array  # Half the width of the bounds, were there no rounding
    aim: Array
    count: Array


class _Round(Struct):
    values: Array
    policy: Array
    error_bound: Array
    iterations: Array
    base: Array
    offset: Array
    spread: Array
    finished: Array


def iterate(
    model: Model, goal: Goal, method: Method, initial: Array, temperature: Array | None
) -> Estimate:
    """Iterate in rounds that each refine the last one's answer. At discount 1, do nothing.

    A round works on the small difference from that answer, where rounding is small too. Plain
    float32 iteration would stall, or cycle, far from the fixed point.
    """
    unknown = jnp.array(jnp.inf, initial.dtype)
    first = _Round(
        values=initial,
        policy=model.greedy(model.mean_reward),
        error_bound=unknown,
        iterations=jnp.int32(0),
        base=initial,
        offset=jnp.zeros_like(initial),
        spread=unknown,
        finished=~(model.discount < 1),
    )
    last = lax.while_loop(
        lambda last: ~last.finished,
        lambda last: _refine(Residual.around(model, last.base, temperature), goal, method, last),
        first,
    )
    q = Model.action_values(model, last.values)
    return Estimate(
        values=last.values,
        q=q.T,
        policy=last.policy,
        error_bound=last.error_bound,
        converged=goal.accepts(
            last.error_bound, last.values, chosen(model.reward_size, last.policy)
        ),
        iterations=last.iterations,
        endless=jnp.zeros(initial.shape, bool),
        culprit=jnp.int32(-1),
    )


def _refine(residual: Residual, goal: Goal, method: Method, last: _Round) -> _Round:
    model = residual.model
    horizon, never_ends = model.best(1 / model.leak).max(), model.best(model.ending).max() == 0
    length = jnp.minimum(4 * horizon, 2.0**30).astype(jnp.int32)
    left = jnp.minimum(length, goal.max_iterations - last.iterations).astype(jnp.int32)

    def check(offset: Array, count: Array) -> _Step:
        gaps, values = residual.at(offset), last.base + offset
        low, high = residual.shifts(gaps, gaps)
        stall = model.roundoff * horizon * (jnp.abs(values) / 64 + 8 * jnp.abs(offset)).max()
        aim = jnp.maximum(jnp.minimum(goal.aim(values) / 2, last.spread / 4), stall)
        return _Step(offset=offset, gaps=gaps, spread=(high - low) / 2, aim=aim, count=count + 1)

    def step(before: _Step) -> _Step:
        offset = lax.cond(
            any_in_batch(before.count > 0),
            lambda: method.improve(residual, before.offset, before.gaps, before.aim),
            lambda: before.offset,
        )
        # Where nothing ends, a constant changes no bound, and without it there is less to round.
        level = jnp.where(never_ends, midrange(offset), 0)
        return check(offset - level, before.count)

    start = _Step(
        offset=last.offset,
        gaps=residual.at_base,
        spread=jnp.inf + 0 * horizon,
        aim=0 * horizon,
        count=jnp.int32(0),
    )
    end = lax.while_loop(
        lambda now: (now.count == 0) | ((now.spread > now.aim) & (now.count < left)), step, start
    )
    offset, count, spread, settled = end.offset, end.count, end.spread, ~(end.spread > end.aim)

    lower, upper, policy = residual.enclose(offset, end.gaps)
    values = last.base + (lower / 2 + upper / 2)
    rounding = unit_roundoff(values) * (jnp.abs(values) + 2 * (jnp.abs(lower) + jnp.abs(upper)))
    bound = 1.001 * ((upper - lower) / 2 + rounding).max()
    bound = jnp.where(jnp.isnan(bound) | jnp.isnan(values).any(), jnp.inf, bound)
    at_floor = jnp.isinf(bound) | (settled & (bound > 0.98 * last.error_bound))
    base, offset = two_sum(last.base, jnp.clip(offset, lower, upper))
    iterations = last.iterations + count
    return _Round(
        values=values,
        policy=policy,
        error_bound=bound,
        iterations=iterations,
        base=base,
        offset=offset,
        spread=spread,
        finished=(bound <= goal.aim(values)) | at_floor | (iterations >= goal.max_iterations),
    )
