"""Functions as they were traced, which are equal if they compute the same."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, primitives

from jaxrl_tabular.core import checks, jaxprs, machine
from jaxrl_tabular.core.lapack import one_matrix_at_a_time
from jaxrl_tabular.core.randomness import as_numbers

_CUSTOM_DERIVATIVES = primitives.custom_jvp_call_p, primitives.custom_vjp_call_p


class Program:
    """It keeps no hold on the function, and no later edit or assignment changes what it does.

    As a static argument of `jit`, it makes the compiled code belong to what was traced.

    Attributes:
        result: The shapes and types of what it returns.
        digest: Of its equations and constants. It is the same in every process.
    """

    def __init__(self, function: Callable[..., Any], *example: Any, source: Any = None) -> None:
        """Rules for derivatives are traced only later, so where it has any, `source` names them."""
        leaves, structure = jax.tree.flatten(example)

        # JAX would reuse its trace of a function that it knows, and keep the static fields alive.
        def afresh(*leaves: Any) -> Any:
            return function(*jax.tree.unflatten(structure, leaves))

        jaxpr, self.result = jax.make_jaxpr(afresh, return_shape=True)(*leaves)
        self._jaxpr = jaxprs.rewritten(jaxpr, _substitute, _copied)
        objects, content = list[Any](), hashlib.sha256()
        for part in _content(jaxpr, objects):
            content.update(part)
        self.digest = content.hexdigest()[:32]
        has_rules = any(x.primitive in _CUSTOM_DERIVATIVES for x in jaxprs.equations(jaxpr))
        self._structure: Any = jax.tree.structure(self.result)
        self._key = self.digest, self._structure, tuple(objects), has_rules and source

    def __call__(self, *arguments: Any) -> Any:
        import chex  # Only now, since a run of the library's own code starts sooner without it

        given, types = jax.tree.leaves(arguments), self._jaxpr.in_avals
        chex.assert_shape(given, [aval.shape for aval in types])  # A jaxpr would not check.
        pairs = zip(given, types, strict=True)
        leaves = (
            x if jax.typeof(x).dtype == a.dtype else jnp.asarray(x, a.dtype) for x, a in pairs
        )
        return self._structure.unflatten(jaxpr_as_fun(self._jaxpr)(*leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self.digest)


def _substitute(equation: Any) -> Any:
    return one_matrix_at_a_time(equation) if machine.platform() == "cpu" else None


def _copied(constant: Any) -> Any:
    """A jaxpr shares the memory of the NumPy arrays that it closes over."""
    return constant.copy() if isinstance(constant, np.ndarray) else constant


def _content(node: Any, objects: list[Any]) -> Iterator[Any]:
    """Bytes that tell it from any other. What they can only name is added to `objects`."""
    if isinstance(node, Jaxpr | ClosedJaxpr):
        yield from _jaxpr_content(node, objects)
    elif isinstance(node, tuple | list):
        yield f"{len(node)} items;".encode()
        for item in node:
            yield from _content(item, objects)
    elif isinstance(node, jax.Array | np.ndarray):
        if checks.is_traced(node):
            objects.append(object())  # It equals nothing else.
        else:
            yield f"{node.dtype}{node.shape};".encode()
            yield np.asarray(as_numbers(node)).tobytes()  # type: ignore[arg-type]
    elif callable(node) or type(node).__repr__ is object.__repr__:
        objects.append(node)
        yield f"{getattr(node, '__name__', type(node).__name__)};".encode()
    else:
        yield f"{node!r};".encode()


def _jaxpr_content(jaxpr: Any, objects: list[Any]) -> Iterator[Any]:
    numbers: dict[Any, int] = {}

    def defined(variables: Any) -> list[str]:
        for variable in variables:
            numbers.setdefault(variable, len(numbers))
        return [variable.aval.str_short() for variable in variables]

    def used(atoms: Any) -> list[Any]:
        return [
            (x.aval.str_short(), np.asarray(x.val)) if isinstance(x, Literal) else numbers[x]
            for x in atoms
        ]

    parts = [defined(jaxpr.constvars), getattr(jaxpr, "consts", ()), defined(jaxpr.invars)]
    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        names = ["call_jaxpr"] if primitive in _CUSTOM_DERIVATIVES else sorted(params)
        settings = [(name, params[name]) for name in names if name != "name"]
        parts.append((primitive.name, settings, used(equation.invars), defined(equation.outvars)))
    return _content([*parts, used(jaxpr.outvars)], objects)
