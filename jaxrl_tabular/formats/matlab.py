"""Arguments as `scipy.io.loadmat` gives them: with two axes or more, and lists as cell arrays."""

from typing import Any

import numpy as np

from jaxrl_tabular.core import checks

_NUMBERS = "discount", "time_limit", "reward_std"
_NAMES = "state_names", "action_names"


def is_cell(given: Any) -> bool:
    return getattr(given, "dtype", None) == np.dtype(object)


def listed(name: str, given: Any) -> Any:
    """A cell array as a list."""
    if not is_cell(given):
        return given
    if np.size(given) != max(np.shape(given), default=1):
        raise ValueError(
            f"the cell array {name} must be one row or one column, not of shape {given.shape}"
        )
    return list(np.ravel(given))


def dense(given: Any) -> Any:
    return given.toarray() if hasattr(given, "toarray") else given


def is_vector(given: Any) -> bool:
    """Of several numbers, with one axis, or as a row or a column."""
    shape = getattr(given, "shape", ())
    return len(shape) in (1, 2) and np.prod(shape) == max(shape) > 1


def vector(given: Any) -> Any:
    """A row or a column with one axis. Anything else stays as it is."""
    if len(shape := getattr(given, "shape", ())) != 2 or 1 not in shape:
        return given
    return checks.numeric_array("a vector", dense(given)).reshape(-1)


def number_or_vector(given: Any) -> Any:
    return vector(given)[0] if getattr(given, "shape", ()) == (1, 1) else vector(given)


def plain_fields(fields: dict[str, Any], states: int) -> dict[str, Any]:
    """The keywords of `MDP`, in the shapes that it takes."""
    fields = dict(fields)
    for name in fields.keys() & _NUMBERS:
        if getattr(fields[name], "shape", ()) == (1, 1):
            fields[name] = number_or_vector(fields[name])
    for name in fields.keys() & _NAMES:
        if is_cell(fields[name]) and fields[name].ndim == 2:
            fields[name] = [_name(cell) for cell in listed(name, fields[name])]
    if "start" in fields:
        fields["start"] = (vector if states == 1 else number_or_vector)(fields["start"])
    return fields


def _name(cell: Any) -> Any:
    return cell.item() if isinstance(cell, np.ndarray) and cell.size == 1 else cell
