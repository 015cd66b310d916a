"""Models in which a choice leads to an afterstate for certain, and chance follows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.concrete import computed_now
from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Closure, result_of
from jaxrl_tabular.formats.dynamics import checked_shape
from jaxrl_tabular.formats.kronecker import Kronecker, checked_product
from jaxrl_tabular.formats.origin import made_from
from jaxrl_tabular.model.as_given import Built, Table
from jaxrl_tabular.model.mdp import MDP, factored_mdp
from jaxrl_tabular.model.storage.product import Product

_INDEX = np.int32(0)


def from_afterstates(
    afterstate: Any,
    reward: Any,
    transition: Any,
    *,
    discount: Any,
    actions: int | None = None,
    start: Any = None,
    time_limit: Any = None,
) -> MDP:
    """A model in which a choice leads to an afterstate for certain, and chance follows.

    The two steps are stored apart, so memory and a backup grow with the pairs plus the entries of
    `transition`, and not with their product.

    Args:
        afterstate: [S, A] integers, or a JAX function of `(state, action)`.
        reward: Likewise. A reward of -inf makes the action illegal.
        transition: [M, S], dense, sparse or a `Kronecker`: the chances of the next states from
            each afterstate.
        discount: From 0 to 1. Over a finite horizon it may be larger.
        actions: How many, if both of the first two are functions.
        start: A state, or [S] probabilities. By default uniform over the feasible states.
        time_limit: As for `MDP`.
    """
    require_own_jax()
    if isinstance(transition, Kronecker):
        product = transition.product
    else:
        product = checked_product({"transition": transition})
    given = {"afterstate": afterstate, "reward": reward}
    functions = {name: x for name, x in given.items() if callable(x)}
    tables = {name: checks.numeric_array(name, given[name]) for name in given.keys() - functions}
    matrices = [x for _, x in sorted(tables.items()) if x.ndim == 2]
    # One that has a row for each state tells the actions, even if the other is transposed.
    widths = [x.shape[1] for x in sorted(matrices, key=lambda x: len(x) != product.columns)]
    if actions is None and not widths:
        raise TypeError("give actions=, unless afterstate or reward is an array of shape [S, A]")
    shape = checked_shape(product.columns, widths[0] if actions is None else actions)
    for name, table in sorted(tables.items()):
        checks.shaped(f"{name}, since transition has {shape[0]} columns,", table, shape)
    fields = {"discount": discount, "start": start, "time_limit": time_limit}
    if not functions:
        return _noting(tables, _built(product, tables, fields, shape, {}))
    # The model is built again if a function is edited, and the user's arrays may have changed too.
    tables = {name: x.copy() for name, x in tables.items()}
    build = partial(_built, product, tables, fields, shape)
    mdp = made_from(tuple(functions.values()), partial(_traced, tuple(functions)), build)
    return _noting(tables | functions, mdp)


def _noting(given: dict[str, Any], mdp: MDP) -> MDP:
    storage: Any = mdp.storage
    if storage.is_listed or len(storage.transition.factors) > 1 or checks.is_traced(storage):
        return mdp
    afterstate, reward = given["afterstate"], given["reward"]
    if not callable(afterstate):
        afterstate = Table.of_afterstates(storage.afterstate, afterstate)
    reward = reward if callable(reward) else Table(storage.reward, reward.dtype)
    return mdp._changed(_given=Built(afterstate, reward))


def _traced(names: tuple[str, ...], code: tuple[Any, ...]) -> dict[str, Closure]:
    return {
        name: Closure.of(partial(_entry, name), function, _INDEX, _INDEX)
        for name, function in zip(names, code, strict=True)
    }


def _entry(name: str, function: Callable[..., Any], state: Array, action: Array) -> Array:
    dtype = np.int32 if name == "afterstate" else float_type()
    return result_of(f"the {name}", function(state, action), dtype)


def _built(
    product: Product,
    tables: dict[str, Any],
    fields: dict[str, Any],
    shape: tuple[int, int],
    functions: dict[str, Closure],
) -> MDP:
    with without_debugging():
        tables = tables | {
            name: checks.numeric_array(name, computed_now(partial(_tabulated, x, shape), x))
            for name, x in functions.items()
        }
    build = partial(factored_mdp, **tables, transition=product, **fields)
    return computed_now(build, tables, product, fields)


@partial(cached_jit, static=(1,))
def _tabulated(function: Closure, shape: tuple[int, int]) -> Array:
    states, actions = (jnp.arange(count, dtype=jnp.int32) for count in shape)
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(states, actions)
