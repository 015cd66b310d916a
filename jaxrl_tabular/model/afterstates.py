"""Validation of a model's afterstates and rewards. Models that have equal ones store them once."""

import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import aligned_empty, on_device
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.feasibility import dead_ends
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.product import Product
from jaxrl_tabular.model.validation import as_indices, is_rounded, unlisted_fields

_SAMPLED = 251  # Entries of a table, from which an equal one is found
_in_use: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def factored_fields(
    afterstate: Any,
    reward: Any,
    transition: Product,
    *,
    legal: Any = None,
    rounded: Mapping[str, Any] | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """Like `checked_fields`, for [S, A] arrays and a `transition` that was checked on its own.

    By default an action that pays -inf is illegal, unless all in its state do.
    """
    known, given = {"probability": transition.rounded, **(rounded or {})}, reward
    if legal is not None:
        given = checks.namespace_for(reward, legal).where(legal, reward, -np.inf)
    reward = _stored(given, float_type())
    seen = reward if checks.is_traced(reward) else np.asarray(reward)
    known["reward"] = is_rounded(given, seen, known.get("reward"))
    available = seen != -np.inf
    if not checks.is_traced(reward) and not seen.max() < np.inf:
        state, action = place = checks.first_index(~(seen < np.inf))
        raise ValueError(
            f"state {state}, action {action} has reward {given[place]}, "
            f"which is not a finite {float_type()}"
        )

    afterstate, strays = _checked_afterstates(afterstate, available, transition.rows)
    if strays is not None:  # Traced numbers cannot raise an error, so the model is made invalid.
        reward = reward + jnp.where(strays, np.nan, 0)
    if legal is None:
        legal = available | dead_ends(np.ones((1, 1), bool), available)[:, None]
    storage = Factored.of(afterstate, reward, transition)
    # The storage itself is kept, since its transition is shared for only as long as that is held.
    return unlisted_fields(storage, legal, rounded=known, **fields) | {"storage": storage}


def _checked_afterstates(given: Any, available: Any, count: int) -> tuple[Any, Any]:
    """Also gives the available pairs that lead out of range, if that is not known to be none."""
    if given.dtype.kind == "f":
        raise TypeError(
            f"the afterstate must be of integers, not {given.dtype}; round it, and use astype(int)"
        )
    if checks.is_traced(given):
        afterstate = as_indices(given, count)
        is_inside = (afterstate >= 0) & (afterstate < count)
        return jnp.where(is_inside, afterstate, -1), available & ~is_inside
    if given.min() >= 0 and given.max() < count:
        return _stored(given, np.int32), None
    is_inside = (given >= 0) & (given < count)
    strays = available & ~is_inside
    if not checks.is_traced(strays) and strays.any():
        state, action = place = checks.first_index(strays)
        raise ValueError(
            f"state {state}, action {action} has afterstate {given[place]}, "
            f"but transition has {count} rows"
        )
    afterstate = _stored(np.where(is_inside, given.astype(np.int64), -1), np.int32)
    return afterstate, strays if checks.is_traced(strays) else None


def _stored(table: Any, dtype: Any) -> Any:
    """A copy on the device, or an equal one that another model has."""
    if checks.is_traced(table):
        return table.astype(dtype)
    copy = aligned_empty(table.shape, np.dtype(dtype))
    with np.errstate(over="ignore"):
        copy[...] = table
    key = copy.shape, copy.dtype, zlib.crc32(copy.flat[:: copy.size // _SAMPLED + 1].data)
    if (found := _in_use.get(key)) is None or not np.array_equal(found, copy):
        found = _in_use[key] = on_device(copy)
    return found
