"""Lets `vmap` keep runs in step though their loops differ in length.

`vmap` itself would take every branch for every run, and copy all tables at each turn of a `while`.
Here the runs that need a loop or a costly branch take it one after another, and the others wait.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from jaxrl_tabular.compiler.rules.flow import parts_ways
from jaxrl_tabular.core.jaxprs import called


class Inseparable(Exception):
    """The step has a loop or a branch that a run cannot simply skip."""


def evaluated(jaxpr: Any, active: Array, operands: Sequence[Any]) -> list[Any]:
    """The outputs of a jaxpr, open or closed. A run that is not `active` skips its loops."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _applied(equation, active, [*map(read, equation.invars)])
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _applied(equation: JaxprEqn, active: Array, operands: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if inner := called(equation):
        return evaluated(inner, active, operands)
    if not parts_ways([equation]):
        results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]

    if primitive.name == "while":
        first = params["cond_nconsts"] + params["body_nconsts"]
        tested = *operands[: params["cond_nconsts"]], *operands[first:]
        (needed,), changed = (
            jaxpr_as_fun(params["cond_jaxpr"])(*tested),
            range(first, len(operands)),
        )
        return _where(needed & active, lambda *x: primitive.bind(*x, **params), operands, changed)

    branches = params.get("branches", ())
    for number, idle in enumerate(x.jaxpr for x in branches if len(branches) == 2):
        places = {variable: place for place, variable in enumerate(idle.invars)}
        kept = [None if isinstance(x, Literal) else places.pop(x, None) for x in idle.outvars]
        if None not in kept:
            needed = (operands[0] != number) & active
            return _where(needed, jaxpr_as_fun(branches[1 - number]), operands[1:], kept)
    raise Inseparable


def _where(
    needed: Array, function: Callable[..., Any], operands: Sequence[Any], changed: Sequence[Any]
) -> Sequence[Array]:
    """New values for the `changed` operands: `function(*operands)`, if that is `needed`."""
    others = [i for i in range(len(operands)) if i not in changed]

    def call(fixed: list[Array], carried: list[Array]) -> list[Array]:
        given = dict(zip([*others, *changed], [*fixed, *carried], strict=True))
        return list(function(*(given[i] for i in range(len(operands)))))

    @custom_vmap
    def maybe(needed: Array, fixed: list[Array], carried: list[Array]) -> list[Array]:
        return lax.cond(needed, call, lambda _, same: same, fixed, carried)

    @maybe.def_vmap
    def in_turn(size: int, batched: Any, needed: Array, fixed: Any, carried: Any) -> Any:
        def one_more(state: Any) -> Any:
            (waiting, rows), run = state, state[0].argmax()
            own = [x[run] if mapped else x for x, mapped in zip(fixed, batched[1], strict=True)]
            results = call(own, [x[run] for x in rows])
            return jax.tree.map(
                lambda x, new: lax.dynamic_update_index_in_dim(x, new, run, 0),
                (waiting, rows),
                (jnp.bool_(False), results),
            )

        first = jax.tree.map(
            lambda x, mapped: x if mapped else jnp.broadcast_to(x, (size, *x.shape)),
            (needed, carried),
            (batched[0], batched[2]),
        )
        return lax.while_loop(lambda state: state[0].any(), one_more, first)[1], [True] * len(
            carried
        )

    return maybe(needed, *([jnp.asarray(operands[i]) for i in part] for part in (others, changed)))
