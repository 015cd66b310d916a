"""Sampling from finite distributions in constant time, by Walker's alias method.

Probabilities become integers that sum to 2^32, so all that follows is exact: a rare outcome
keeps its share wherever it stands in the row, and an impossible one is never drawn.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.numerics import from_start, lookup
from jaxrl_tabular.core.structs import Struct


class Categorical(Struct):
    """A table of distributions, each resolved to 2^-32."""

    # [..., 2^b] uint32. The top b bits of a draw choose a column. The top b bits of its entry
    # are its alias, and the others the threshold below which the draw stays with the column.
    columns: Array

    @staticmethod
    @jax.jit
    def of(probability: Array) -> "Categorical":
        """From probabilities that sum to 1 over the last axis."""
        *batch, size = probability.shape
        if size == 1:
            return Categorical(columns=jnp.zeros(probability.shape, jnp.uint32))
        columns = jax.vmap(_alias_columns)(probability.reshape(-1, size))
        return Categorical(columns=columns.reshape(*batch, -1))

    def sample(self, key: Array, *index: Array) -> Array:
        """Draw from the distribution at `index`, with one 32-bit word of `key` for each draw."""
        shape = jnp.broadcast_shapes(*map(jnp.shape, index))
        if self.columns.shape[-1] == 1:
            return jnp.zeros(shape, jnp.int32)
        shift = _threshold_bits(self.columns.shape[-1])
        low = np.uint32((1 << shift) - 1)
        draw = jax.random.bits(key, shape, jnp.uint32)
        column = draw >> shift
        entry = lookup(self.columns, *map(from_start, index, self.columns.shape), column)
        return jnp.where(draw & low < entry & low, column, entry >> shift).astype(jnp.int32)


def _threshold_bits(size: int) -> int:
    return 32 - (size - 1).bit_length()


def _integer_weights(probability: Array, likeliest: Array) -> Array:
    """uint32 weights that sum to 2^32. A certain outcome's wraps to 0."""
    weight = jnp.round(probability * 2.0**32).astype(jnp.uint32)
    # In a long row the roundings add up, so what is missing is shared out in proportion.
    missing = (-weight.sum(dtype=jnp.uint32)).astype(jnp.int32).astype(probability.dtype)
    so_far = jnp.cumsum(weight >> 2, dtype=jnp.uint32).astype(probability.dtype) / 2.0**30
    weight += jnp.diff(jnp.round(missing * so_far).astype(jnp.int32), prepend=jnp.int32(0)).astype(
        jnp.uint32
    )
    return jnp.where(likeliest, weight - weight.sum(dtype=jnp.uint32), weight)


def _alias_columns(probability: Array) -> Array:
    """Lay the light columns' deficits end to end, and let the heavy ones cover them in turn."""
    shift = _threshold_bits(len(probability))
    count, capacity = 1 << (32 - shift), np.uint32(1 << shift)
    probability = jnp.pad(probability, (0, count - len(probability)))
    index = jnp.arange(count, dtype=jnp.uint32)

    likeliest = index == jnp.argmax(probability).astype(jnp.uint32)
    weight = _integer_weights(probability, likeliest)
    light = (weight < capacity) & ~(likeliest & (weight == 0))

    locate = functools.partial(jnp.searchsorted, method="compare_all" if count <= 8 else "scan")
    deficit = jnp.where(light, capacity - weight, 0)
    deficit_end = jnp.cumsum(deficit, dtype=jnp.uint32)
    surplus = jnp.where(light, 0, weight - capacity)
    surplus_end = jnp.cumsum(surplus, dtype=jnp.uint32)
    # A heavy column finishes the deficit that it began, and the next one repays the overdraft.
    overdraft = deficit_end[locate(deficit_end, surplus_end)] - surplus_end
    overdraft = jnp.where(surplus > 0, overdraft, 0)
    covered_from = jnp.where(light, deficit_end - deficit, surplus_end)
    alias = locate(surplus_end, covered_from, side="right").astype(jnp.uint32)

    threshold = jnp.where(light, weight, capacity - overdraft)
    return jnp.where(threshold == capacity, index << shift, alias << shift | threshold)
