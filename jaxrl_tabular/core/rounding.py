"""Makes XLA round each operation of a function as it is written.

Left alone, XLA merges a product into a sum, regroups constants, and divides by multiplying,
depending on the CPU and on the code nearby. One last bit can break a tie between two actions,
after which two runs that should be the same have nothing in common. On a GPU it also approximates
quotients and roots in float32, keeps denormals, and adds scattered terms in any order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.jaxprs import with_substitutes

_ARITHMETIC = {"add", "sub", "mul", "div", "square", "integer_pow"}
_READS_DENORMALS_AS_ZERO = {
    *("sqrt", "floor", "ceil", "max", "min", "reduce_max", "reduce_min", "argmax", "argmin"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}
_FAR = 2.0**128  # Scaled by it, a float32 is exact in float64, but LLVM cannot narrow it back.


def rounded_as_written(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function`, for arguments shaped like `example`."""
    if checks.is_eager():  # XLA then sees one operation at a time.
        return function
    return with_substitutes(function, _on_gpu if machine.platform() == "gpu" else _on_cpu, *example)


def _takes_floats(equation: JaxprEqn) -> bool:
    return jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)  # type: ignore[attr-defined]


def _on_cpu(equation: JaxprEqn) -> Callable[..., Array] | None:
    if equation.primitive.name in _ARITHMETIC and _takes_floats(equation):
        return functools.partial(_opaque, equation)
    return None


def _on_gpu(equation: JaxprEqn) -> Callable[..., Array] | None:
    name = equation.primitive.name
    if name == "scatter-add" and _takes_floats(equation):
        # A GPU's atomic sums flush denormals in float32 only.
        flushed = _flushed if equation.outvars[0].aval.dtype == np.float64 else lambda x: x  # type: ignore[attr-defined]
        return lambda table, places, terms: flushed(
            _scattered_in_order(equation, table, places, _flushed(terms))
        )
    if name == "integer_pow" and (power := equation.params["y"]) < 0 and _takes_floats(equation):
        return lambda x: rounded_as_written(lambda x: 1 / x**-power, x)(x)
    if name not in _ARITHMETIC | _READS_DENORMALS_AS_ZERO or not _takes_floats(equation):
        return None

    def exact(*operands: Array) -> Array:
        operands = tuple(map(_flushed, operands))
        if name in ("div", "sqrt") and operands[0].dtype == np.float32:
            return _flushed(_by_way_of_float64(equation)(*operands))
        if name in _ARITHMETIC:
            return _flushed(_opaque(equation, *operands))
        return equation.primitive.bind(*operands, **equation.params)

    return exact


def _opaque(equation: JaxprEqn, *operands: Array) -> Array:
    """The selections change no value, but XLA cannot see through them."""
    if equation.primitive.name == "div":
        dividend, divisor = operands
        operands = dividend, jnp.where(jnp.isnan(dividend), 1, divisor)
    result = equation.primitive.bind(*operands, **equation.params)
    return jnp.where(jnp.isnan(result), jnp.nan, result)


def _flushed(x: Array) -> Array:
    """A zero is left alone, so that derivatives pass through it."""
    return jnp.where((jnp.abs(x) < jnp.finfo(x.dtype).tiny) & (x != 0), 0 * x, x)


def _by_way_of_float64(equation: JaxprEqn) -> Callable[..., Array]:
    """With over twice the digits, rounding a quotient or a root twice does no harm."""

    @jax.custom_jvp
    def rounded(*operands: Array) -> Array:
        with jax.enable_x64(True):
            first, *others = (x.astype(np.float64) for x in operands)
            scale = _FAR if others else _FAR * _FAR
            return (_opaque(equation, scale * first, *others) * (1 / _FAR)).astype(np.float32)

    @rounded.defjvp
    def differentiate(primals: Any, tangents: Any) -> Any:
        plain = functools.partial(equation.primitive.bind, **equation.params)
        return rounded(*primals), jax.jvp(plain, primals, tangents)[1]

    return rounded


def _scattered_in_order(equation: JaxprEqn, table: Array, places: Array, terms: Array) -> Array:
    """One place at a time, unless no two can be the same."""
    scatter = functools.partial(equation.primitive.bind, **equation.params)
    numbers = equation.params["dimension_numbers"]
    of_terms = [i for i in range(terms.ndim) if i not in numbers.update_window_dims]
    axes = [i for i in range(places.ndim - 1) if i not in numbers.scatter_indices_batching_dims]
    lengths = [places.shape[i] for i in axes]
    if equation.params["unique_indices"] or math.prod(lengths) <= 1:
        return scatter(table, places, terms)

    def add(number: Array, table: Array) -> Array:
        place, term = places, terms
        for axis, index in zip(axes, jnp.unravel_index(number, lengths), strict=True):
            place = lax.dynamic_index_in_dim(place, index, axis)
            term = lax.dynamic_index_in_dim(term, index, of_terms[axis])
        return scatter(table, place, term)

    return lax.fori_loop(0, math.prod(lengths), add, table)
