"""Sampling from finite distributions in constant time, by Walker's alias method.

Probabilities become integers that sum to 2^32, so all that follows is exact: a rare outcome
keeps its share wherever it stands in the row, and an impossible one is never drawn.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.numerics import from_start, lookup, namespace
from jaxrl_tabular.core.structs import Struct

_Sums = Callable[[Array], Array]


class Categorical(Struct):
    """A table of distributions, each resolved to 2^-32."""

    # [..., 2^b] uint32. The top b bits of a draw choose a column. The top b bits of its entry
    # are its alias, and the others the threshold below which the draw stays with the column.
    columns: Array

    @staticmethod
    @jax.jit
    def of(probability: Array) -> "Categorical":
        """From probabilities that sum to 1 over the last axis."""
        return Categorical(columns=alias_columns(probability))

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


def integer_weights(probability: Array, likeliest: Array, running: _Sums, total: _Sums) -> Array:
    """uint32 weights that sum to 2^32 in each row. A certain outcome's wraps to 0.

    `running` and `total` give uint32 sums within the rows: up to each entry, and in all.
    """
    xp = namespace(probability)
    scaled = xp.round(probability * 2.0**32)
    weight = xp.where(scaled >= 2.0**32, np.uint32(2**32 - 1), scaled.astype(np.uint32))
    # In a long row the roundings add up, so what is missing is shared out in proportion.
    missing = (-total(weight)).astype(np.int32).astype(probability.dtype)
    so_far = running(weight >> 2)
    after, before = (
        xp.round(missing * (x.astype(probability.dtype) / 2.0**30)).astype(np.int32)
        for x in (so_far, so_far - (weight >> 2))
    )
    weight += (after - before).astype(np.uint32)
    return xp.where(likeliest, weight - total(weight), weight)


def _count_passed(ends: Array, places: Array, passed: Callable[[Any, Any], Array]) -> Array:
    """`searchsorted` along the last axis, whose length is a power of two."""
    xp, length = namespace(ends), ends.shape[-1]
    if length <= 8:
        return passed(ends[..., None, :], places[..., None]).sum(axis=-1, dtype=np.int32)
    count = xp.zeros(places.shape, np.int32)
    for step in *(length >> n for n in range(1, length.bit_length())), 1:
        beyond = passed(xp.take_along_axis(ends, count + (step - 1), -1), places)
        count += beyond * np.int32(step)
    return count


def alias_columns(probability: Array) -> Array:
    """Lay the light columns' deficits end to end, and let the heavy ones cover them in turn."""
    xp, (*batch, size) = namespace(probability), probability.shape
    if size == 1:
        return xp.zeros(probability.shape, np.uint32)
    shift = _threshold_bits(size)
    count, capacity = 1 << (32 - shift), np.uint32(1 << shift)
    probability = xp.pad(probability.reshape(-1, size), [(0, 0), (0, count - size)])
    index = xp.arange(count, dtype=np.uint32)[None]

    likeliest = index == xp.argmax(probability, axis=-1, keepdims=True).astype(np.uint32)
    running = functools.partial(xp.cumsum, axis=-1, dtype=np.uint32)
    total = functools.partial(xp.sum, axis=-1, dtype=np.uint32, keepdims=True)
    weight = integer_weights(probability, likeliest, running, total)
    light = (weight < capacity) & ~(likeliest & (weight == 0))

    deficit, surplus = xp.where(light, capacity - weight, 0), xp.where(light, 0, weight - capacity)
    deficit_end, surplus_end = running(deficit), running(surplus)
    # A heavy column finishes the deficit that it began, and the next one repays the overdraft.
    begun = xp.minimum(_count_passed(deficit_end, surplus_end, operator.lt), count - 1)
    overdraft = xp.where(surplus > 0, xp.take_along_axis(deficit_end, begun, -1) - surplus_end, 0)
    covered_from = xp.where(light, deficit_end - deficit, surplus_end)
    alias = _count_passed(surplus_end, covered_from, operator.le).astype(np.uint32)

    threshold = xp.where(light, weight, capacity - overdraft)
    columns = xp.where(threshold == capacity, index << shift, alias << shift | threshold)
    return columns.reshape(*batch, count)
