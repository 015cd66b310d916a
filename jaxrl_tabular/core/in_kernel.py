"""Lets a step choose between two ways to one result, by which engine runs it."""

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

in_kernel_p = Primitive("jaxrl_tabular_in_kernel")


def in_kernel() -> Array:
    """True on `fused`, where a turn of a loop costs nothing. XLA is faster on whole arrays."""
    return in_kernel_p.bind()


in_kernel_p.def_impl(lambda: jax.numpy.bool_(False))
in_kernel_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(in_kernel_p, lambda _: [mlir.ir_constant(np.False_)])
