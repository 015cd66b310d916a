"""Sampled returns, with the digits that rounding takes from them.

A bootstrapped table adds up an error in its targets over the whole horizon, so near discount 1 even
their last bit would move its fixed point.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.numerics import pairwise_sum
from jaxrl_tabular.core.structs import Struct


class Return(Struct):
    """`value + lost`. Where nothing reads `lost`, the compiler leaves its arithmetic out."""

    value: Any
    lost: Any = 0.0

    @classmethod
    def expected(cls, probabilities: Array, q: Array) -> Self:
        """The mean of a row of Q, whose illegal actions have no probability."""
        q = jnp.where(q == -jnp.inf, 0, q)
        mean = pairwise_sum(probabilities * q)
        return cls(value=mean, lost=pairwise_sum(probabilities * (q - mean)))

    def after(self, reward: Array, discount: Any) -> Self:
        """reward + discount * this."""
        value = reward + discount * self.value
        # No term here is much larger than the reward, and above 1/2, 1 - discount is exact.
        lost = (self.value - value) + (reward - (1 - discount) * self.value)
        return self.replace(
            value=value, lost=jnp.where(discount > 0.5, lost + discount * self.lost, 0)
        )
