"""Walks a jaxpr and emits the instructions of each equation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrl_tabular.compiler import indexing, reductions, scalars, shapes
from jaxrl_tabular.compiler.arrays import (
    Key,
    Operand,
    constants,
    elementwise,
    from_elements,
    select_case,
    unrolled,
)
from jaxrl_tabular.compiler.ir import Builder, Unsupported
from jaxrl_tabular.randomness import is_key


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

    for equation in jaxpr.eqns:
        results = _apply(b, equation, [read(atom) for atom in equation.invars])
        environment.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(b: Builder, equation: JaxprEqn, operands: list[Operand]) -> list[Operand]:
    name, params = equation.primitive.name, equation.params
    if any(0 in getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)):
        raise Unsupported(f"the primitive '{name}' with an empty array")
    if name in _CALLS:
        return lower(b, params.get("jaxpr") or params["call_jaxpr"], operands)
    if name == "cond":  # Lanes may part ways, so every branch runs. None has a side effect.
        branches = [lower(b, branch, operands[1:]) for branch in params["branches"]]
        return [select_case(b, operands[0], cases) for cases in zip(*branches, strict=True)]
    if name in _KEY_METHODS and len(equation.outvars) == 1:
        return [_key_method(b, equation, operands)]
    if name not in RULES:
        raise Unsupported(f"the primitive '{name}'" + " (a loop)" * (name in ("scan", "while")))
    try:
        results = RULES[name](b, *operands, **params)
    except Unsupported as reason:
        raise Unsupported(f"the primitive '{name}' with {reason}") from None
    return results if equation.primitive.multiple_results else [results]


def _wrap_keys(b: Builder, words: Operand, **_: Any) -> np.ndarray:
    rows = unrolled(b, words).reshape(-1, words.shape[-1])
    return from_elements((Key(tuple(row)) for row in rows), words.shape[:-1])


def _unwrap_keys(b: Builder, keys: np.ndarray) -> np.ndarray:
    return from_elements((word for key in keys.flat for word in key.words), (*keys.shape, -1))


def _key_method(b: Builder, equation: JaxprEqn, operands: list[Operand]) -> np.ndarray:
    """Lower a primitive on keys through the plain JAX function that their generator has for it."""
    keys, *data = (atom.aval for atom in equation.invars)
    generator, result = keys.dtype._impl, equation.outvars[0].aval  # type: ignore[attr-defined]
    method = _KEY_METHODS[equation.primitive.name]
    jaxpr = jax.make_jaxpr(partial(method, generator, **equation.params))(
        jax.ShapeDtypeStruct(generator.key_shape, np.uint32),
        *(jax.ShapeDtypeStruct((), aval.dtype) for aval in data),  # type: ignore[attr-defined]
    )
    outputs = [
        unrolled(b, *lower(b, jaxpr, [from_elements(key.words, [-1]), *map(np.array, rest)]))
        for key, *rest in np.broadcast(*(unrolled(b, operand) for operand in operands))
    ]
    shape = result.shape  # type: ignore[attr-defined]
    if is_key(result):
        return _wrap_keys(b, np.stack(outputs).reshape(*shape, -1))
    return np.stack(outputs).reshape(shape)


def _on_each_element(rule: scalars.Rule) -> Callable[..., Operand]:
    return lambda b, *operands, **params: elementwise(b, partial(rule, b, **params), *operands)


_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"}

_KEY_METHODS: dict[str, Callable[..., Any]] = {
    "random_bits": lambda generator, key, bit_width, shape, **_: generator.random_bits(
        key, bit_width, shape
    ),
    "random_fold_in": lambda generator, key, data: generator.fold_in(key, data),
    "random_split": lambda generator, key, shape, **_: generator.split(key, shape),
}

RULES: dict[str, Callable[..., Any]] = {
    **{name: _on_each_element(rule) for name, rule in scalars.RULES.items()},
    **indexing.RULES,
    **reductions.RULES,
    **shapes.RULES,
    "random_unwrap": _unwrap_keys,
    "random_wrap": _wrap_keys,
    "select_n": lambda b, which, *cases: select_case(b, which, cases),
}
