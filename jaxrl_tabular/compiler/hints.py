"""What a step can promise the compiler. In plain JAX these do nothing."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def alike(x: Array) -> Array:
    """A scalar that is the same in all runs. The lanes take a `while` in step if its test is."""
    return alike_p.bind(x)


def gives_alike(test: Any) -> bool:
    """Whether the jaxpr of a `while`'s test ends with that promise."""
    return any(equation.primitive is alike_p for equation in test.eqns[-1:])


def loops_in_step(equation: Any) -> bool:
    return equation.primitive.name == "while" and gives_alike(equation.params["cond_jaxpr"])


def blank(shape: tuple[int, ...], dtype: jnp.dtype, *, interleaved: bool) -> Array:
    """An array in which the step reads only what it has written.

    If it is `interleaved`, the lanes' elements lie side by side, for indices that are `alike`.
    """
    return blank_p.bind(shape=shape, dtype=dtype, interleaved=interleaved)


def _zeros(*, shape: tuple[int, ...], dtype: jnp.dtype, interleaved: bool) -> Array:
    return jnp.zeros(shape, dtype)


alike_p = Primitive("jaxrl_tabular_alike")
alike_p.def_impl(lambda x: x)
alike_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(alike_p, lambda _, x: [x])
batching.defvectorized(alike_p)

blank_p = Primitive("jaxrl_tabular_blank")
blank_p.def_impl(_zeros)
blank_p.def_abstract_eval(lambda *, shape, dtype, **_: jax.core.ShapedArray(shape, dtype))
mlir.register_lowering(blank_p, mlir.lower_fun(_zeros, multiple_results=False))
