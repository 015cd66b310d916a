"""Makes XLA round each operation of a function as it is written.

Left alone, XLA merges a product into a sum, regroups constants, and divides by multiplying,
depending on the CPU and on the code nearby. One last bit can break a tie between two actions,
after which two runs that should be the same have nothing in common.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

_ARITHMETIC = {"add", "sub", "mul", "div", "square", "integer_pow"}


def rounded_as_written(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function`, for arguments shaped like `example`."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*example)
    flat, structure = jaxpr_as_fun(_rewritten(jaxpr)), jax.tree.structure(result)
    return lambda *arguments: jax.tree.unflatten(structure, flat(*jax.tree.leaves(arguments)))


def _rewritten(node: Any) -> Any:
    if isinstance(node, Jaxpr):
        return node.replace(eqns=[_rewritten_equation(equation) for equation in node.eqns])
    if isinstance(node, ClosedJaxpr):
        return node.replace(jaxpr=_rewritten(node.jaxpr))
    return tuple(map(_rewritten, node)) if type(node) is tuple else node


def _rewritten_equation(equation: Any) -> Any:
    primitive, params = equation.primitive, equation.params
    if primitive.name not in _ARITHMETIC or equation.outvars[0].aval.dtype.kind != "f":
        return equation.replace(params={name: _rewritten(param) for name, param in params.items()})

    # The selections change no value, but XLA cannot see through them.
    @jax.jit
    def opaque(*operands: Array) -> Array:
        if primitive.name == "div":
            dividend, divisor = operands
            operands = dividend, jnp.where(jnp.isnan(dividend), 1, divisor)
        result = primitive.bind(*operands, **params)
        return jnp.where(jnp.isnan(result), jnp.nan, result)

    (call,) = jax.make_jaxpr(opaque)(*(atom.aval for atom in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
