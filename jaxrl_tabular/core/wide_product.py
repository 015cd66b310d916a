"""`lax.mulhi`, which JAX 0.10 and 0.11 fail to compile for several devices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

high_word_p = Primitive("jaxrl_tabular_high_word")


def high_word(x: Any, y: Any) -> Array:
    """The upper 32 bits of the product of uint32 numbers. For a random x, it is uniform below y."""
    return high_word_p.bind(
        *jnp.broadcast_arrays(jnp.asarray(x, jnp.uint32), jnp.asarray(y, jnp.uint32))
    )


def _lowered(context: Any, *operands: Any) -> Any:
    def by_64_bits(x: Array, y: Array) -> Array:
        return (x.astype(jnp.uint64) * y.astype(jnp.uint64) >> 32).astype(jnp.uint32)

    with jax.enable_x64(True):
        return mlir.lower_fun(by_64_bits, multiple_results=False)(context, *operands)


def _batched(operands: Any, axes: Any) -> tuple[Array, int]:
    pairs = zip(operands, axes, strict=True)
    return high_word(
        *(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
    ), 0


high_word_p.def_impl(jax.lax.mulhi)
high_word_p.def_abstract_eval(lambda x, y: x)
mlir.register_lowering(high_word_p, _lowered)
batching.primitive_batchers[high_word_p] = _batched
