"""Keeps XLA from merging a product and a sum into one fused multiply-add.

Whether it does depends on the CPU and on the code around them. One last bit can break a tie
between two actions, after which two runs that should be the same have nothing in common.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

_PRODUCTS = {"mul", "div", "square", "integer_pow"}  # XLA divides by a constant by multiplying.


def with_rounded_products(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function`, for arguments shaped like `example`, with every product rounded."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*example)
    flat, structure = jaxpr_as_fun(_rewritten(jaxpr)), jax.tree.structure(result)
    return lambda *arguments: structure.unflatten(flat(*jax.tree.leaves(arguments)))


def _rewritten(node: Any) -> Any:
    if isinstance(node, Jaxpr):
        return node.replace(eqns=[_rewritten_equation(equation) for equation in node.eqns])
    if isinstance(node, ClosedJaxpr):
        return node.replace(jaxpr=_rewritten(node.jaxpr))
    return tuple(map(_rewritten, node)) if type(node) is tuple else node


def _rewritten_equation(equation: JaxprEqn) -> JaxprEqn:
    primitive, params = equation.primitive, equation.params
    if primitive.name not in _PRODUCTS or not jnp.issubdtype(
        equation.outvars[0].aval.dtype, jnp.floating
    ):
        return equation.replace(params={name: _rewritten(param) for name, param in params.items()})

    @jax.jit
    def rounded(*operands: Array) -> Array:
        product = primitive.bind(*operands, **params)
        return jnp.where(jnp.isnan(product), jnp.nan, product)  # No merge reaches through this.

    (call,) = jax.make_jaxpr(rounded)(*(atom.aval for atom in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
