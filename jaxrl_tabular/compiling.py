"""`jit` for large programs that mostly run on small arrays, where compiling is the wait."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxrl_tabular import checks, machine

Function = TypeVar("Function", bound=Callable[..., Any])
_SMALL_BYTES = 2**22


def quick_jit(function: Function) -> Function:
    """JAX 0.10 still has XLA's older CPU code generator, which takes half as long."""
    usual = jax.jit(function)
    if jax.__version_info__ >= (0, 11):
        return cast(Function, usual)
    quick = jax.jit(function, compiler_options={"xla_cpu_use_fusion_emitters": False})

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        # Only the outermost jit may have options.
        if checks.is_transformed(arguments) or machine.platform() != "cpu":
            return usual(*arguments)
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(arguments))
        return (quick if size < _SMALL_BYTES else usual)(*arguments)

    return cast(Function, call)
