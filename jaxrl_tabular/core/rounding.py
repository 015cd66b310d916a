"""Makes XLA round each operation of a function as it is written.

Left alone, XLA merges a product into a sum, regroups constants, and divides by multiplying,
depending on the CPU and on the code nearby. One last bit can break a tie between two actions,
after which two runs that should be the same have nothing in common.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.jaxprs import with_substitutes

_ARITHMETIC = {"add", "sub", "mul", "div", "square", "integer_pow"}


def rounded_as_written(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function`, for arguments shaped like `example`."""
    if checks.is_eager():  # XLA then sees one operation at a time.
        return function
    return with_substitutes(function, _opaque, *example)


def _opaque(equation: JaxprEqn) -> Callable[..., Array] | None:
    primitive, params = equation.primitive, equation.params
    if primitive.name not in _ARITHMETIC or equation.outvars[0].aval.dtype.kind != "f":  # type: ignore[attr-defined]
        return None

    # The selections change no value, but XLA cannot see through them.
    def opaque(*operands: Array) -> Array:
        if primitive.name == "div":
            dividend, divisor = operands
            operands = dividend, jnp.where(jnp.isnan(dividend), 1, divisor)
        result = primitive.bind(*operands, **params)
        return jnp.where(jnp.isnan(result), jnp.nan, result)

    return opaque
