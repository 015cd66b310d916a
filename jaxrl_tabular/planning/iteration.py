"""Bellman backups until the fixed point is known well enough."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.numerics import two_sum, unit_roundoff
from jaxrl_tabular.planning.bellman import Bellman
from jaxrl_tabular.planning.certificate import Residual
from jaxrl_tabular.structs import Struct


class Goal(Struct):
    """Stop at an error of `absolute + relative * max|V|`, or where rounding allows no better."""

    absolute: Array | float
    relative: Array | float
    max_iterations: Array | int

    def error(self, values: Array) -> Array:
        return self.absolute + self.relative * jnp.abs(values).max()


class Estimate(Struct):
    values: Array  # [S]
    error_bound: Array
    iterations: Array


class _Round(Struct):
    estimate: Estimate
    base: Array
    offset: Array
    spread: Array  # Half the width of the bounds, were there no rounding
    finished: Array


def iterate(bellman: Bellman, goal: Goal, roundoff: float) -> Estimate:
    """Value iteration from zero, in rounds that each refine the last one's answer.

    A round iterates on the small difference from that answer, where rounding is small too. Plain
    float32 iteration would stall, or cycle, far from the fixed point.
    """
    # XLA regroups sums of constants, which would undo the compensated arithmetic.
    bellman = lax.optimization_barrier(lax.stop_gradient(bellman))
    zeros = jnp.zeros(bellman.legal.shape[1], bellman.reward.dtype)
    unknown = jnp.array(jnp.inf, zeros.dtype)
    first = _Round(
        estimate=Estimate(values=zeros, error_bound=unknown, iterations=jnp.int32(0)),
        base=zeros,
        offset=zeros,
        spread=unknown,
        finished=~(bellman.discount < 1),
    )
    goal = jax.tree.map(lax.stop_gradient, goal)
    return lax.while_loop(
        lambda last: ~last.finished, lambda last: _refine(bellman, goal, roundoff, last), first
    ).estimate


def _refine(bellman: Bellman, goal: Goal, roundoff: float, last: _Round) -> _Round:
    residual = Residual.around(bellman, last.base, roundoff)
    horizon = 1 / residual.leak.min()
    length = jnp.minimum(4 * horizon, 2.0**30).astype(jnp.int32)
    done_before = last.estimate.iterations
    limit = done_before + jnp.minimum(length, goal.max_iterations - done_before).astype(jnp.int32)

    def backup(carry: Any) -> Any:
        offset, iterations, *_ = carry
        gaps = residual.at(offset)
        low, high = residual.shifts(gaps, gaps)
        spread, values = (high - low) / 2, last.base + offset
        negligible = roundoff * horizon * (jnp.abs(values) / 64 + 2 * jnp.abs(offset)).max()
        settled = ~(
            spread > jnp.maximum(jnp.minimum(goal.error(values), last.spread) / 4, negligible)
        )
        return (
            jnp.where(settled, offset, offset + bellman.best(gaps)),
            iterations + 1,
            spread,
            settled,
        )

    offset, iterations, spread, settled = lax.while_loop(
        lambda carry: ~carry[3] & (carry[1] < limit),
        backup,
        (last.offset, done_before, last.spread, jnp.bool_(False)),
    )

    lower, upper = residual.enclose(offset)
    values = last.base + (lower / 2 + upper / 2)
    rounding = unit_roundoff(values) * (jnp.abs(values) + 2 * (jnp.abs(lower) + jnp.abs(upper)))
    bound = 1.001 * ((upper - lower) / 2 + rounding).max()
    bound = jnp.where(jnp.isnan(bound), jnp.inf, bound)
    at_floor = settled & (bound > 0.98 * last.estimate.error_bound)
    base, offset = two_sum(last.base, jnp.clip(offset, lower, upper))
    return _Round(
        estimate=Estimate(values=values, error_bound=bound, iterations=iterations),
        base=base,
        offset=offset,
        spread=spread,
        finished=(bound <= goal.error(values))
        | at_floor
        | jnp.isinf(bound)
        | (iterations >= goal.max_iterations),
    )
