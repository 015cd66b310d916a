"""An axis that is an array with a row for each point, such as a population of parameter vectors.

Its labels number the rows. A result keeps the rows too, and they tell which points of two sweeps
are the same, as the labels do on any other axis.
"""

import collections
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.randomness import is_key

if TYPE_CHECKING:
    import xarray


def is_population(axis: Any) -> bool:
    """An array of two axes or more, or a list of arrays."""
    if isinstance(axis, list | tuple):
        return bool(axis) and all(_is_array(row) and row.ndim > 0 for row in axis)
    return _is_array(axis) and axis.ndim > 1


def _is_array(thing: Any) -> bool:
    is_labelled = hasattr(thing, "dims") and hasattr(thing, "dtype")  # xarray is slow to import.
    return (isinstance(thing, np.ndarray | jax.Array) and not is_key(thing)) or is_labelled


def parts_of(name: str, axis: Any) -> tuple[np.ndarray, list[Any], list[Any]]:
    """A copy of all the rows; their labels; and each row as `setup` gets it."""
    if checks.is_traced([axis]):
        raise TypeError("sweep cannot run under jit, vmap or grad; use train there")
    if isinstance(axis, list | tuple) and len({row.shape for row in axis}) > 1:
        raise ValueError(
            f"the arrays of axis {name!r} differ in shape; give it as {{label: object}}"
        )
    rows = checks.numeric_array(f"axis {name!r}", axis).copy()
    if hasattr(axis, "dims"):
        return rows, axis[axis.dims[0]].values.tolist(), list(rows.copy())
    return rows, list(range(len(rows))), list(axis)


def name_of_rows(axis: str) -> str:
    return f"{axis}_values"


def coordinates(populations: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {
        name_of_rows(axis): ((axis, *(f"{axis}_axis_{i}" for i in range(rows.ndim - 1))), rows)
        for axis, rows in populations.items()
    }


def names_in_result(populations: Mapping[str, np.ndarray]) -> set[str]:
    named = coordinates(populations).items()
    return {x for name, ((_, *others), _) in named for x in (name, *others)}


def rows_in(results: "xarray.Dataset", axis: str) -> np.ndarray | None:
    """Those of the labels that were selected, or None if the axis is no population."""
    rows = results.coords.get(name_of_rows(axis))
    if rows is None or f"{axis}_axis_0" not in rows.dims:
        return None
    return rows.transpose(axis, ...).values if axis in rows.dims else rows.values[None]


def identities(rows: Iterable[np.ndarray]) -> list[Hashable]:
    """Each row's numbers, and how many earlier rows have the same."""
    seen, found = collections.Counter[Hashable](), list[Hashable]()
    for row in rows:
        content = row.shape, row.astype(float).tobytes()
        found.append((content, seen[content]))
        seen[content] += 1
    return found
