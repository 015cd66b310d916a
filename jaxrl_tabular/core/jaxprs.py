"""Walks over a jaxpr and all the jaxprs inside it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params

from jaxrl_tabular.core.jax_internals import expansion

STEPWISE = {"floor", "ceil", "round", "sign"}  # From floats to floats, with a derivative of 0
OWN_DERIVATIVE = {"custom_jvp_call", "custom_vjp_call"}
_CALLS = {"jit", "closed_call", "eval_jaxpr", "remat2", *OWN_DERIVATIVE}


def called(equation: JaxprEqn) -> Any:
    """The jaxpr that the equation does nothing but call, or None."""
    if equation.primitive.name not in _CALLS:
        return expansion(equation)
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Of a jaxpr, or from a list of them."""
    for equation in getattr(jaxpr, "eqns", jaxpr):
        yield equation
        for inner in filter(None, [*jaxprs_in_params(equation.params), expansion(equation)]):
            yield from equations(inner)


def rewritten(
    node: Any,
    substitute: Callable[[JaxprEqn], Callable[..., Any] | None],
    constant: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """A copy in which each equation calls its `substitute`, if it has one."""

    def atoms(listed: Any) -> list[Any]:
        return [Literal(constant(x.val), x.aval) if isinstance(x, Literal) else x for x in listed]

    def equation(old: JaxprEqn) -> JaxprEqn:
        if function := substitute(old):
            with jax.disable_jit(False):
                (call,) = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in old.invars)).eqns
            return call.replace(invars=atoms(old.invars), outvars=old.outvars)
        params = {name: copy(param) for name, param in old.params.items()}
        return old.replace(invars=atoms(old.invars), params=params)

    def body(jaxpr: Jaxpr) -> Jaxpr:
        return jaxpr.replace(eqns=[*map(equation, jaxpr.eqns)], outvars=atoms(jaxpr.outvars))

    def copy(node: Any) -> Any:
        if isinstance(node, ClosedJaxpr):  # In later releases of JAX, every jaxpr is.
            return node.replace(jaxpr=body(node.jaxpr), consts=[*map(constant, node.consts)])
        if isinstance(node, Jaxpr):
            return body(node)
        if isinstance(node, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in node):
            return getattr(node, "_make", tuple)(map(copy, node))
        return node

    return copy(node)


def with_substitutes(function: Callable[..., Any], substitute: Any, *example: Any) -> Any:
    """`function`, `rewritten` for arguments shaped like `example`."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*example)
    flat, structure = jaxpr_as_fun(rewritten(jaxpr, substitute)), jax.tree.structure(result)
    return lambda *arguments: jax.tree.unflatten(structure, flat(*jax.tree.leaves(arguments)))


def mapped_leaves(tree: Any, mapped: Any) -> list[bool]:
    """Directly under `vmap`, which leaves differ within the batch. `mapped` is one that does."""
    found: list[bool] = []
    probe = custom_vmap(lambda *_: ())

    @probe.def_vmap
    def record(_: int, flags: Any, *__: Any) -> Any:
        found.extend(jax.tree.leaves(flags[0]))
        return (), ()

    probe(tree, mapped)
    return found
