"""NaN for the derivatives of a result that is no answer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxrl_tabular.core import checks


def with_slopes_times(factor: Any, inputs: Any) -> Any:
    """The same inputs. A factor of NaN on the result alone would be lost at a mask on the way."""
    if not checks.is_traced(inputs):
        return inputs
    return jax.tree.map(lambda x: _scaled(factor, x) if _is_traced_float(x) else x, inputs)


def _is_traced_float(leaf: Any) -> bool:
    return checks.is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


@jax.custom_jvp
def _scaled(factor: Array, array: Array) -> Array:
    return array


@functools.partial(_scaled.defjvp, symbolic_zeros=True)
def _differentiate(primals: Any, tangents: Any) -> Any:
    (factor, array), change = primals, tangents[1]
    return array, change if isinstance(change, SymbolicZero) else change * jnp.asarray(
        factor, array.dtype
    )
