"""Runs a function in float64 within a program that is otherwise in float32.

`jax.enable_x64` alone does not serve, since `vmap` and lowering go over a traced function again
after that context has ended. So the function becomes one primitive, whose rules enter it again.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import float_type


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(dtype, *arguments)`, jitted, in x64 mode. No derivative passes.

    `dtype` is the caller's type of float, in which the arguments come and the results are given.
    """
    dtype = float_type()
    if not checks.is_transformed(arguments):
        with jax.enable_x64(True):
            return _narrowed(function, dtype, arguments)
    arguments = jax.tree.map(jnp.asarray, lax.stop_gradient(arguments))
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    with jax.enable_x64(True):
        traced = _traceable.trace(function, dtype, types)
    results = _in_float64_p.bind(*jax.tree.leaves(arguments), program=_Program(traced.jaxpr))
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)


def _call(function: Callable[..., Any], dtype: Any, arguments: tuple[Any, ...]) -> Any:
    results = function(dtype, *arguments)
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, results)


_narrowed, _traceable = cached_jit(_call, static=(0, 1)), jax.jit(_call, static_argnums=(0, 1))


class _Program:
    """A bare jaxpr among an equation's parameters would be rewritten outside x64 mode."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.jaxpr = jaxpr

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and other.jaxpr.jaxpr is self.jaxpr.jaxpr

    def __hash__(self) -> int:
        return id(self.jaxpr.jaxpr)

    def __repr__(self) -> str:
        return str(self.jaxpr)


@functools.partial(jax.jit, static_argnames="program")
def _jitted(*operands: Any, program: _Program) -> Any:
    return _in_float64_p.bind(*operands, program=program)


def _lowered(context: Any, *operands: Any, program: _Program) -> Any:
    function, platforms = jaxpr_as_fun(program.jaxpr), context.module_context.platforms
    with jax.enable_x64(True):
        if len(platforms) == 1:
            return mlir.lower_fun(function)(context, *operands)
        # Each function of such a module takes the platform's number, whose type the mode decides.
        exported = jax.export.export(jax.jit(function), platforms=platforms)(*context.avals_in)
    return mlir.lower_fun(exported.call)(context, *operands)


def _batched(operands: Any, axes: Any, *, program: _Program) -> Any:
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    results = _in_float64_p.bind(*operands, program=_mapped(program, tuple(axes), types))
    return results, [0] * len(results)


@functools.lru_cache(64)
def _mapped(program: _Program, axes: tuple[Any, ...], types: tuple[Any, ...]) -> _Program:
    with jax.enable_x64(True):
        return _Program(jax.make_jaxpr(jax.vmap(jaxpr_as_fun(program.jaxpr), axes))(*types))


_in_float64_p = Primitive("in_float64")
_in_float64_p.multiple_results = True
_in_float64_p.def_impl(jax.disable_jit(False)(_jitted))
_in_float64_p.def_abstract_eval(lambda *_, program: program.jaxpr.out_avals)
mlir.register_lowering(_in_float64_p, _lowered)
batching.primitive_batchers[_in_float64_p] = _batched
