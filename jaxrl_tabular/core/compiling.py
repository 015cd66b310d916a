"""`jit` for large programs that mostly run on small arrays, where compiling is the wait."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import jax

from jaxrl_tabular.core import checks, machine

Function = TypeVar("Function", bound=Callable[..., Any])
_SMALL_BYTES, _TINY_BYTES = 2**22, 2**17

# JAX 0.10 still has XLA's older CPU code generator, which takes half as long.
_QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
_hurried = ContextVar("hurried", default=False)


@contextlib.contextmanager
def hurried(model: Any) -> Iterator[None]:
    """For work that is done once on this model. If it is tiny, `quick_jit` does not optimise."""
    token = _hurried.set(machine.size_in_bytes(model) < _TINY_BYTES)
    try:
        yield
    finally:
        _hurried.reset(token)


@contextlib.contextmanager
def without_debugging() -> Iterator[None]:
    """For the library's own work on a model, which uses NaN and infinities on purpose."""
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        yield


def quick_jit(function: Function) -> Function:
    """On a CPU, it trades speed for a shorter wait if the arguments are small."""
    usual = jax.jit(function)
    quick = jax.jit(function, compiler_options=_QUICK) if _QUICK else usual
    unoptimised = jax.jit(function, compiler_options=_QUICK | _UNOPTIMISED)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        # Only the outermost jit may have options.
        if checks.is_transformed(arguments) or machine.platform() != "cpu":
            return usual(*arguments)
        if _hurried.get():
            return unoptimised(*arguments)
        return (quick if machine.size_in_bytes(arguments) < _SMALL_BYTES else usual)(*arguments)

    return cast(Function, call)
