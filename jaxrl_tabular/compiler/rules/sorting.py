"""Sorting and its order of floats, as JAX functions of primitives that have rules.

An element's rank is the number of those that come before it. Comparing all pairs takes no jump
and fills the vectors, so it beats a cleverer sort up to thousands of elements.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.compiler.ir import Unsupported

LONGEST = 2048


def _in_total_order(x: Array) -> Array:
    """Floats as integers that compare alike, with -0 below 0 and a NaN beyond its infinity."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _as_sorted(x: Array) -> Array:
    """`sort` takes the zeros as equal, and puts every NaN last."""
    if x.dtype.kind == "f":
        x = jnp.where(x == 0, 0, jnp.where(jnp.isnan(x), jnp.nan, x))
    return _in_total_order(x)


def _order(*keys: Array) -> Array:
    """The indices that sort along the last axis, stably."""
    if (length := keys[0].shape[-1]) > LONGEST:
        raise Unsupported(f"{length} elements in a row; the limit is {LONGEST}")
    places = lax.broadcasted_iota(jnp.int32, keys[0].shape, keys[0].ndim - 1)
    before = places[..., None, :] < places[..., None]
    for key in reversed(lax.optimization_barrier(keys)):
        other, own = key[..., None, :], key[..., None]
        before = (other < own) | ((other == own) & before)
    ranks = before.sum(axis=-1, dtype=jnp.int32)
    return jnp.put_along_axis(jnp.zeros_like(places), ranks, places, -1, inplace=False, mode="clip")


def _taken(x: Array, order: Array, axis: int) -> Array:
    last = jnp.take_along_axis(jnp.moveaxis(x, axis, -1), order, -1, mode="clip")
    return jnp.moveaxis(last, -1, axis)


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    order = _order(*(_as_sorted(jnp.moveaxis(x, dimension, -1)) for x in operands[:num_keys]))
    return [_taken(x, order, dimension) for x in operands]


def _top_k(x: Array, *, k: int, axis: int = -1, **_: Any) -> list[Array]:
    order = _order(~_in_total_order(jnp.moveaxis(x, axis, -1)))[..., :k]
    return [_taken(x, order, axis), jnp.moveaxis(order, -1, axis)]


def _total_comparison(relation: Any) -> Callable[[Array, Array], Array]:
    return lambda x, y: relation(_in_total_order(x), _in_total_order(y))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sort": _sort,
    "top_k": _top_k,
    **{f"{name}_to": _total_comparison(getattr(operator, name)) for name in ("eq", "le", "lt")},
}
