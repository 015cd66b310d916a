"""Arithmetic whose rounding is known: exact sums, and totals that never stall."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl_tabular.core.structs import Struct

_SHORT_ROW, _MANY_TERMS = 16, 2**12


def float_type() -> np.dtype:
    """float32, or float64 when JAX's x64 mode is on."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def namespace(*trees: Any) -> Any:
    """NumPy if all the arrays are its own, and otherwise `jax.numpy`."""
    leaves = jax.tree.leaves(trees)
    return np if all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves) else jnp


def unit_roundoff(array: Array) -> float:
    """The largest relative error of one rounding to the array's type."""
    return float(jnp.finfo(array.dtype).eps) / 2


def strongly_typed(tree: Any) -> Any:
    """A loop's carry must keep its types, and a Python number's gives way to any other."""

    def strong(leaf: Any) -> Array:
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if jax.typeof(array).weak_type else array

    return jax.tree.map(strong, tree)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and, exactly, what the rounding lost (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def pairwise_sum(terms: Any) -> Array:
    """Sum over the first axis or a list, rounding no term over log2(count) times.

    On a CPU it is also many times faster than XLA's own reduction over a short leading axis.
    """
    count = len(terms)
    half = (count + 1) // 2
    if count == 0:
        return jnp.asarray(terms).sum(axis=0)
    if count == 1:
        return terms[0]
    if count <= 8:
        return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:])
    if not hasattr(terms, "ndim"):
        terms = jnp.stack(jnp.broadcast_arrays(*terms))
    rest = jnp.pad(terms[half:], [(0, count % 2)] + [(0, 0)] * (terms.ndim - 1))
    return pairwise_sum(terms[:half] + rest)


def along_last(combine: Any, terms: Array) -> Array:
    """`jnp.add` or `jnp.maximum` over the last axis.

    On a CPU, XLA's reduction of many short rows takes several times as long as that of their
    slices, though it compiles sooner.
    """
    if terms.shape[-1] > _SHORT_ROW or terms.size < _MANY_TERMS:
        return combine.reduce(terms, axis=-1)
    return functools.reduce(combine, [terms[..., k] for k in range(terms.shape[-1])])


def bitcast_to_float(number: Array, like: Array) -> Array:
    """The bits of a number under 2^29 inside an ordinary float, which is never denormal or NaN."""
    bits = 8 * like.dtype.itemsize
    return (number.astype(f"int{bits}") | 1 << bits - 2).view(like.dtype)


def bitcast_to_int(carrier: Array) -> Array:
    number = lax.bitcast_convert_type(carrier, jnp.dtype(f"int{8 * carrier.dtype.itemsize}"))
    return number.astype(jnp.int32) & (2**29 - 1)


def lookup(table: Array, *index: ArrayLike) -> Array:
    """`table[index]` in fewer instructions, for indices that are not negative.

    As in JAX, one that is too large is clamped, so an axis of length 1 serves every index.
    """
    axes = tuple(range(len(index)))
    unsigned = jnp.broadcast_arrays(*(jnp.asarray(i).astype(jnp.uint32) for i in index))
    kept = tuple(unsigned[0].ndim + axis for axis in range(table.ndim - len(axes)))
    numbers = lax.GatherDimensionNumbers(kept, axes, axes)
    sizes = (1,) * len(axes) + table.shape[len(axes) :]
    return lax.gather(table, jnp.stack(unsigned, -1), numbers, sizes, mode="clip")


def from_start(index: Any, length: int) -> Array:
    """A user's index, which counts from the end if it is negative, made fit for `lookup`."""
    if (kind := (index := jnp.asarray(index)).dtype.kind) not in "iu":
        raise TypeError(f"an index must be an integer, not {index.dtype}")
    return index if kind == "u" else jnp.where(index < 0, jnp.maximum(index + length, 0), index)


def stored(table: Array, value: ArrayLike, *index: ArrayLike) -> Array:
    """`table.at[index].set(value)` likewise, for one place."""
    corner = [jnp.asarray(i).astype(jnp.uint32) for i in index]
    corner += [jnp.uint32(0)] * (table.ndim - len(index))
    box = jnp.asarray(value, table.dtype).reshape((1,) * len(index) + table.shape[len(index) :])
    return lax.dynamic_update_slice(table, box, corner, allow_negative_indices=False)


def larger(x: Array, y: ArrayLike) -> Array:
    """`maximum` in one instruction: if either is NaN, it gives `y`."""
    return lax.select(x > y, x, y)


def one_more(count: Array) -> Array:
    """A uint32 count that stays at its largest value."""
    return jnp.minimum(count, np.uint32(2**32 - 2)) + 1


class RunningSum(Struct):
    """A compensated sum: small terms still count after billions of additions."""

    total: Array
    lost: Array

    @classmethod
    def zero(cls, shape: tuple[int, ...] = ()) -> Self:
        return cls(total=jnp.zeros(shape, float_type()), lost=jnp.zeros(shape, float_type()))

    def add(self, term: Array) -> Self:
        total, lost = two_sum(self.total, term + self.lost)
        return self.replace(total=total, lost=jnp.where(jnp.isfinite(lost), lost, 0))


class Counter(Struct):
    """A 64-bit count in two words, since JAX has no 64-bit integers by default."""

    low: Array
    high: Array

    @classmethod
    def zero(cls) -> Self:
        return cls(low=jnp.uint32(0), high=jnp.uint32(0))

    def add(self, amount: ArrayLike) -> Self:
        low = self.low + jnp.asarray(amount, jnp.uint32)
        return self.replace(low=low, high=self.high + (low < self.low).astype(jnp.uint32))

    def to_float(self) -> Array:
        return self.high.astype(float_type()) * 2.0**32 + self.low.astype(float_type())

    def to_numpy(self) -> np.ndarray:
        return np.asarray(self.high, np.int64) << 32 | np.asarray(self.low, np.int64)


def kahan_sum(sums: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """A total and its excess, with one more term.

    It stays within two roundings of the terms' sizes.
    """
    total, corrected = sums[0], term - sums[1]
    larger_total = total + corrected
    return larger_total, (larger_total - total) - corrected
