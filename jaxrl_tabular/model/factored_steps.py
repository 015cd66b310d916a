"""A stack of models from afterstates, which stay factored."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import form_of
from jaxrl_tabular.model.mdp import MDP, concrete_if_known
from jaxrl_tabular.model.sharing import Shared
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.product import Product, padded_matrix


def factored_stack(mdps: Sequence[MDP], actions: int) -> MDP:
    """All its actions count as legal, since their rewards show which are available."""
    storages: list[Any] = [x.storage for x in mdps]
    states = mdps[0].num_states
    transition = _alike(Shared.of([x.transition for x in storages]))
    storage = Factored(
        afterstate=Shared.of([x.afterstate for x in storages]).each(_widening(actions, 0)),
        reward=Shared.of([x.reward for x in storages]).each(_widening(actions, -np.inf)),
        transition=transition,  # type: ignore[arg-type]
        sizes=(states, actions, transition.items[0].longest),
    )
    numbers = {name: [getattr(x, name) for x in mdps] for name in ("discount", "rounded")}
    xp: Any = jnp if checks.is_transformed(storage, numbers, mdps[0].start) else np
    first = mdps[0].unnamed()._changed(time_limit=None, reward_std=None)
    return first._changed(
        storage=storage,
        legal=xp.broadcast_to(True, (len(mdps), states, actions)),
        start=xp.broadcast_to(first.start, (len(mdps), states)),
        **{name: _stacked(x) for name, x in numbers.items()},
    )


def _stacked(numbers: list[Any]) -> Any:
    return (
        jnp.stack(numbers) if checks.is_traced(numbers) else np.array([*map(np.asarray, numbers)])
    )


def _padded(table: Any, shape: tuple[int, ...], **options: Any) -> Any:
    if table.shape == shape:
        return table
    xp = checks.namespace_for(table)
    return xp.pad(
        table, [(0, n - own) for n, own in zip(shape, table.shape, strict=True)], **options
    )


def _widening(actions: int, filler: float) -> Any:
    return lambda table: _padded(table, (len(table), actions), constant_values=filler)


def _alike(transitions: Shared) -> Shared:
    """In one form. Products whose factors differ in shape have to be formed for that."""
    if len({*map(form_of, transitions.items)}) == 1:
        return transitions
    if len({x.shapes for x in transitions.items}) > 1:
        rows = max(x.rows for x in transitions.items)
        transitions = transitions.each(lambda x: _formed(x, rows))
    by_place = zip(*(x.factors for x in transitions.items), strict=True)
    factors = zip(*map(_alike_factors, by_place, transitions.items[0].shapes), strict=True)
    items = (x.replace(factors=own) for x, own in zip(transitions.items, factors, strict=True))
    return transitions.replace(items=tuple(items))


def _formed(product: Product, rows: int) -> Product:
    """As one matrix, whose last row is repeated up to so many."""
    require_memory(
        32 * rows * product.longest,
        "forming a Kronecker product, as a list must if its steps' factors differ in shape,",
        "give every step factors of the same shapes",
    )
    own = np.minimum(np.arange(rows, dtype=np.int32), product.rows - 1)
    matrix = padded_matrix(*concrete_if_known(product).lists_of(own))
    return product.replace(factors=(matrix,), shapes=((rows, product.columns),))


def _alike_factors(factors: tuple[Any, ...], shape: tuple[int, int]) -> Sequence[Any]:
    if len({*map(form_of, factors)}) == 1:
        return factors
    states = np.arange(shape[0], dtype=np.int32)[:, None]
    identity = padded_matrix(states, np.ones(states.shape, float_type()))
    matrices = [identity if x is None else concrete_if_known(x) for x in factors]
    room = shape[0], max(x.shape[2] for x in matrices)
    return [
        padded_matrix(
            *(_padded(x.padded(name)[:, 0], room) for name in ("next_state", "probability"))
        )
        for x in matrices
    ]
