"""Walks a jaxpr and emits the instructions of each equation."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrl_tabular.compiler import hints, tables
from jaxrl_tabular.compiler.arrays import (
    DEEPEST,
    FEW,
    Key,
    Operand,
    constants,
    depth_of,
    element_at,
    elementwise,
    from_elements,
    select_case,
    size,
    unrolled,
)
from jaxrl_tabular.compiler.ir import Builder, Unsupported, Value
from jaxrl_tabular.compiler.rules import flow, indexing, reductions, scalars, shapes, sorting
from jaxrl_tabular.core import elementary
from jaxrl_tabular.core.in_kernel import in_kernel_p
from jaxrl_tabular.core.jax_internals import generator_of
from jaxrl_tabular.core.jaxprs import called
from jaxrl_tabular.core.randomness import is_key


class _Explained(Unsupported):
    """Names the primitive already."""


def lower(b: Builder, jaxpr: Any, operands: Sequence[Operand]) -> list[Operand]:
    """The outputs of a jaxpr, open or closed."""
    environment = dict(zip(getattr(jaxpr, "jaxpr", jaxpr).invars, operands, strict=True))
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    for variable, const in zip(jaxpr.constvars, consts, strict=True):
        if is_key(variable.aval):
            raise Unsupported("a key that the step closes over")
        environment[variable] = constants(b, const, variable.aval.dtype)

    def read(atom: Any) -> Operand:
        dtype = atom.aval.dtype
        return constants(b, atom.val, dtype) if isinstance(atom, Literal) else environment[atom]

    outer = b.program.equation
    for equation in jaxpr.eqns:
        b.program.equation = id(equation)
        results = _apply(b, equation, [read(atom) for atom in equation.invars])
        for variable, x in zip(equation.outvars, results, strict=True):
            deep = depth_of(x) > DEEPEST
            environment[variable] = tables.copied(b, x, variable.aval.dtype) if deep else x
    b.program.equation = outer
    return [read(atom) for atom in jaxpr.outvars]


def _apply(b: Builder, equation: JaxprEqn, operands: list[Operand]) -> list[Operand]:
    name, params = equation.primitive.name, equation.params
    if any(0 in getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)):
        raise _Explained(f"the primitive '{name}' with an empty array")
    if inner := called(equation):
        return lower(b, inner, operands)
    if not any(name in rules for rules in (RULES, _KEY_METHODS, sorting.FUNCTIONS)):
        raise _Explained(f"the primitive '{name}'")
    try:
        if name in _KEY_METHODS:
            return [_key_method(b, equation, operands)]
        if name in sorting.FUNCTIONS:
            types = (atom.aval for atom in equation.invars)
            return lower(b, _traced(sorting.FUNCTIONS[name], *types, **params), operands)
        results = RULES[name](b, *operands, **params)
    except _Explained:
        raise
    except Unsupported as reason:
        raise _Explained(f"the primitive '{name}' with {reason}") from None
    return results if equation.primitive.multiple_results else [results]


@functools.lru_cache(maxsize=1024)
def _traced(function: Callable[..., Any], *types: Any, **params: Any) -> Any:
    """It is kept, since lowering again must meet the very same equations."""
    with jax.enable_x64(True):
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types)
        return jax.make_jaxpr(partial(function, **params))(*shapes)


def _wrap_keys(b: Builder, words: Operand, **_: Any) -> np.ndarray:
    rows = unrolled(b, words).reshape(-1, words.shape[-1])
    return from_elements((Key(tuple(row)) for row in rows), words.shape[:-1])


def _unwrap_keys(b: Builder, keys: Operand) -> np.ndarray:
    words = (word for key in unrolled(b, keys).flat for word in key.words)
    return from_elements(words, (*keys.shape, -1))


def _key_method(b: Builder, equation: JaxprEqn, operands: list[Operand]) -> Operand:
    """Lower a primitive on keys through the plain JAX function that their generator has for it."""
    keys, *data = (atom.aval for atom in equation.invars)
    generator, result = generator_of(keys.dtype), equation.outvars[0].aval  # type: ignore[attr-defined]
    if generator is None:
        raise Unsupported(f"random keys in JAX {jax.__version__}")
    method = _KEY_METHODS[equation.primitive.name]
    jaxpr = jax.make_jaxpr(partial(method, generator, **equation.params))(
        jax.ShapeDtypeStruct(generator.key_shape, np.uint32),
        *(jax.ShapeDtypeStruct((), aval.dtype) for aval in data),  # type: ignore[attr-defined]
    )
    outputs = [
        lower(b, jaxpr, [from_elements(key.words, [-1]), *map(np.array, rest)])[0]
        for key, *rest in np.broadcast(*(unrolled(b, operand) for operand in operands))
    ]
    stacked, shape = shapes.stack(b, *outputs, axis=0), result.shape  # type: ignore[attr-defined]
    if is_key(result):
        return _wrap_keys(b, shapes.reshape(b, stacked, (*shape, *generator.key_shape)))
    bits = shapes.reshape(b, stacked, shape)
    # For a single lane, what follows is better done in passes than unrolled.
    in_passes = b.view.parent is not None and size(bits) > FEW
    return tables.copied(b, bits, result.dtype) if in_passes else bits  # type: ignore[attr-defined]


def _on_each_element(rule: scalars.Rule) -> Callable[..., Operand]:
    return lambda b, *operands, **params: elementwise(b, partial(rule, **params), *operands)


def _expanded(function: Callable[..., Any]) -> scalars.Rule:
    """A rule from a JAX function of floats, so that no machine needs a library of its own."""

    def rule(b: Builder, *values: Value, **_: Any) -> Value:
        dtype = values[0].dtype
        if function is elementary.erf_inv and dtype != np.float32:
            raise Unsupported(f"values of type {dtype}")
        operands = [from_elements([scalars.convert(b, x, dtype)], ()) for x in values]
        jaxpr = _traced(function, *[jax.ShapeDtypeStruct((), dtype)] * len(values))
        return element_at(b, lower(b, jaxpr, operands)[0], ())

    return rule


_KEY_METHODS: dict[str, Callable[..., Any]] = {
    "random_bits": lambda generator, key, bit_width, shape, **_: generator.random_bits(
        key, bit_width, shape
    ),
    "random_fold_in": lambda generator, key, data: generator.fold_in(key, data),
    "random_split": lambda generator, key, shape, **_: generator.split(key, shape),
}

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf_inv": elementary.erf_inv,
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "logistic": elementary.logistic,
    "pow": elementary.power,
    "tanh": elementary.tanh,
}

RULES: dict[str, Callable[..., Any]] = {
    **{name: _on_each_element(rule) for name, rule in scalars.RULES.items()},
    **{name: _on_each_element(_expanded(function)) for name, function in _FUNCTIONS.items()},
    **{name: partial(rule, lower) for name, rule in flow.RULES.items()},
    **indexing.RULES,
    **reductions.RULES,
    **shapes.RULES,
    hints.alike_p.name: _on_each_element(lambda b, x: b.spread(x)),
    hints.blank_p.name: tables.blank,
    in_kernel_p.name: lambda b: constants(b, True, np.dtype(bool)),
    "optimization_barrier": tables.settled,
    "random_unwrap": _unwrap_keys,
    "random_wrap": _wrap_keys,
    "select_n": lambda b, which, *cases: select_case(b, which, cases),
}
