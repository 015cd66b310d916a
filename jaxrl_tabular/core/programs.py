"""Functions as they were traced, which are equal if they compute the same."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, primitives
from jax.sharding import AbstractMesh, Mesh

from jaxrl_tabular.core import checks, jaxprs, machine
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.lapack import one_matrix_at_a_time
from jaxrl_tabular.core.randomness import as_numbers

_CUSTOM_DERIVATIVES = primitives.custom_jvp_call_p, primitives.custom_vjp_call_p


class Program:
    """It keeps no hold on the function, and no later edit or assignment changes what it does.

    As a static argument of `jit`, it makes the compiled code belong to what was traced.

    Attributes:
        result: The shapes and types of what it returns.
        digest: Of its equations and constants. It is the same in every process.
        is_portable: Whether the digest tells all that it does, as it does not of a callback.
        has_tracers: Whether it closes over a traced value.
    """

    def __init__(self, function: Callable[..., Any], *example: Any, source: Any = None) -> None:
        """`source` stands for its custom derivatives, which JAX traces only when it needs them."""
        leaves, structure = jax.tree.flatten(example)

        # JAX would reuse its trace of a function that it knows, and keep the static fields alive.
        def afresh(*leaves: Any) -> Any:
            return function(*jax.tree.unflatten(structure, leaves))

        jaxpr, self.result = jax.make_jaxpr(afresh, return_shape=True)(*leaves)
        self._jaxpr = jaxprs.rewritten(jaxpr, _substitute, _copied)
        objects: list[Any] = []
        self.digest = digest(_described(jaxpr, objects))
        self.is_portable = all(map(_is_the_same_in_any_process, objects))
        has_rules = any(x.primitive in _CUSTOM_DERIVATIVES for x in jaxprs.equations(jaxpr))
        self._structure: Any = jax.tree.structure(self.result)
        self._key = self.digest, self._structure, tuple(objects), source if has_rules else None
        self.has_tracers = checks.is_traced(jaxpr.consts)

    def __call__(self, *arguments: Any) -> Any:
        import chex  # Only now, since a run of the library's own code starts sooner without it

        given, types = jax.tree.leaves(arguments), self._jaxpr.in_avals
        chex.assert_shape(given, [aval.shape for aval in types])  # A jaxpr would not check.
        pairs = zip(given, types, strict=True)
        leaves = (
            x if jax.typeof(x).dtype == a.dtype else jnp.asarray(x, a.dtype) for x, a in pairs
        )
        return self._structure.unflatten(map(jnp.asarray, jaxpr_as_fun(self._jaxpr)(*leaves)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self.digest)


def _substitute(equation: Any) -> Any:
    return one_matrix_at_a_time(equation) if machine.platform() == "cpu" else None


def _copied(constant: Any) -> Any:
    """A jaxpr shares the memory of the NumPy arrays that it closes over."""
    return constant.copy() if isinstance(constant, np.ndarray) else constant


def _is_the_same_in_any_process(thing: Any) -> bool:
    """As the functions behind a type of key are."""
    is_function = isinstance(thing, FunctionType) and not thing.__closure__
    return is_function and thing.__module__.partition(".")[0] in ("jax", "jaxrl_tabular")


def _described(node: Any, objects: list[Any]) -> Any:
    """What tells it from any other. What that can only name is added to `objects`."""
    if isinstance(node, Jaxpr | ClosedJaxpr):
        return _described_jaxpr(node, objects)
    if isinstance(node, tuple | list):
        return [_described(item, objects) for item in node]
    if isinstance(node, jax.core.Tracer):
        objects.append(object())  # It equals nothing else.
        return None
    if isinstance(node, jax.Array | np.ndarray):
        return [np.asarray(as_numbers(node)), str(node.dtype)]  # type: ignore[arg-type]
    is_code = callable(node) and not isinstance(node, type | Mesh | AbstractMesh)
    if is_code or type(node).__repr__ is object.__repr__:
        objects.append(node)
        return getattr(node, "__name__", type(node).__name__)
    return repr(node)


def _described_jaxpr(jaxpr: Any, objects: list[Any]) -> Any:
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
    return _described([*parts, used(jaxpr.outvars)], objects)
