"""True bounds on a fixed point, from the residual of a guess.

Write the guess as V = base + offset, and let leak(s, a) be the chance that a step is the last to
count: 1 - discount * P(the episode goes on). Adding c to V lowers each residual by c * leak, so

    min_s max_a residual / leak  <=  V* - V  <=  max_s max_a residual / leak.

These are MacQueen's bounds, extended to episodes that end. They stay true in floating point
because each residual is first widened by all that rounding, of the inputs too, can have done to
it. That widening is small: the residual of `base` is computed in extended precision, and plain
arithmetic touches only `offset`.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.numerics import (
    pairwise_depth,
    pairwise_sum,
    split_product,
    two_sum,
    unit_roundoff,
)
from jaxrl_tabular.planning.bellman import Bellman
from jaxrl_tabular.structs import Struct, static


class Residual(Struct):
    """The Bellman residual near `base`. Arrays are [choices, S] unless marked."""

    bellman: Bellman
    at_base: Array
    noise: Array  # How far `at_base` can be from the exact model's
    leak: Array
    drift: Array  # How much `noise` grows for each unit of offset
    roundoff: float = static()  # Of the inputs, which is at least that of the arithmetic

    @classmethod
    def around(cls, bellman: Bellman, base: Array, roundoff: float) -> Self:
        outcomes, actions, _ = bellman.probability.shape
        successors = bellman.successors(base)
        head, rest = split_product(bellman.discount, successors)
        change, lost_in_change = two_sum(head, -base[None, None])
        surprise, lost_in_surprise = two_sum(change, bellman.reward)
        surprise += rest + lost_in_change + lost_in_surprise
        advantage = bellman.expect(surprise)

        # The bound also holds if rows that miss 1 by a rounding are taken at their word.
        excess = _distance_from_one(bellman.probability)
        discount_error = _discount_error(bellman.discount, roundoff)
        size = jnp.abs(base)[None]
        noise = (
            ((3 + pairwise_depth(outcomes)) * roundoff + excess) * bellman.expect(jnp.abs(surprise))
            + roundoff * bellman.expect(jnp.abs(bellman.reward))
            + (discount_error + roundoff / 128) * bellman.expect(jnp.abs(successors))
            + (excess + roundoff / 128) * size
            + 8 * outcomes * jnp.finfo(base.dtype).tiny  # Denormals are flushed to zero.
        )
        if bellman.policy is not None:
            blending = pairwise_depth(actions) + (2 if bellman.share is None else 7)
            noise += blending * roundoff * jnp.abs(advantage)
        at_base = bellman.blend(advantage)
        ending = bellman.expect(bellman.terminated)
        return cls(
            bellman=bellman,
            at_base=at_base,
            # The margins cover the rounding of these very sums, and of those in `enclose`.
            noise=1.01 * bellman.blend(noise) + 6 * roundoff * jnp.abs(at_base),
            leak=bellman.blend(1 - bellman.discount + bellman.discount * ending),
            drift=bellman.blend(excess) + discount_error,
            roundoff=roundoff,
        )

    def at(self, offset: Array) -> Array:
        bellman = self.bellman
        ahead = bellman.discount * bellman.expect(bellman.successors(offset))
        return self.at_base + bellman.blend(ahead - offset[None])

    def shifts(self, lowest: Array, highest: Array) -> tuple[Array, Array]:
        """The range of V* - V, if each residual lies between `lowest` and `highest`."""
        best = self.bellman.best
        return best(lowest / self.leak).min(), best(highest / self.leak).max()

    def enclose(self, offset: Array) -> tuple[Array, Array]:
        """[S] bounds on V* - base, from below and from above."""
        outcomes, actions, _ = self.bellman.probability.shape
        depth = pairwise_depth(outcomes) + pairwise_depth(actions)
        residual = self.at(offset)
        arithmetic = (2 * depth + 24) * unit_roundoff(offset)
        noise = self.noise + (self.drift + 2 * self.roundoff + arithmetic) * jnp.abs(offset).max()

        # The shift is an offset too, which meets the uncertainty of the leak.
        leak_error = 1.01 * self.drift + (depth + 16) * self.roundoff * self.leak
        doubt = (leak_error / self.leak).max()
        low, high = self.shifts(residual - noise, residual + noise)
        largest = jnp.maximum(jnp.abs(low), jnp.abs(high)) / jnp.maximum(1 - doubt, 0)
        noise += largest * leak_error
        low, high = self.shifts(residual - noise, residual + noise)

        # One more backup gives each state its own interval, so a terminal state stays at 0.
        noise += (self.drift + 8 * self.roundoff) * largest
        best, carried = self.bellman.best, 1 - self.leak
        lower = offset + best(residual - noise + carried * low)
        upper = offset + best(residual + noise + carried * high)
        return lower, upper


def _distance_from_one(probability: Array) -> Array:
    """|sum - 1| over the first axis. Multiples of 2^-20 add up without rounding."""
    coarse = jnp.round(probability * 2.0**20) / 2.0**20
    fine = probability - coarse
    rounding = pairwise_depth(len(fine)) * unit_roundoff(fine) * pairwise_sum(jnp.abs(fine))
    return jnp.abs(pairwise_sum(coarse) - 1 + pairwise_sum(fine)) + rounding


def _discount_error(discount: Array, roundoff: float) -> Array:
    """Half the spacing of floats below 1, but all of it for the last, where 1 - 1e-20 lands."""
    return jnp.where(discount >= 1 - roundoff, roundoff, roundoff * jnp.minimum(discount, 0.5))
