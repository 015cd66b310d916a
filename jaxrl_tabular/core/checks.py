"""Checks of users' numbers. Traced values cannot be seen, so they pass."""

import functools
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.core.jax_internals import outside_any_trace
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.row_sums import sums_to_one

_FLOATS = {float, np.float32, np.float64}
_PLAIN = {*_FLOATS, int, np.ndarray}


def is_traced(*trees: Any) -> bool:
    return any(map(_is_tracer, map(type, jax.tree_util.tree_leaves(trees))))


@functools.lru_cache(256)  # A plain call of a planner asks this dozens of times.
def _is_tracer(kind: type) -> bool:
    return issubclass(kind, jax.core.Tracer)


def namespace_for(*trees: Any) -> Any:
    """NumPy, which compiles nothing, unless something is traced."""
    return jnp if is_traced(*trees) else np


def is_transformed(*trees: Any) -> bool:
    """Like `is_traced`, but true inside any jit, even one that the trees do not depend on."""
    return is_traced(trees) or (not outside_any_trace() and is_traced(jax.numpy.add(0, 0)))


def is_eager() -> bool:
    """Whether `jax.disable_jit` holds."""
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_known(value: Any, number: float) -> bool:
    """Whether `value` is concrete and equal to `number`."""
    return not is_traced(value) and float(value) == number


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or (
        getattr(value, "shape", None) == () and value.dtype.kind in "biuf"
    )


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def numeric_array(name: str, value: Any) -> Any:
    """`value` as a NumPy array, or as a JAX array if any of it is traced."""
    if type(value) not in _PLAIN and is_traced(value):
        return jax.numpy.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {value!r:.60}")
    return array


def _one_number(name: str, value: Any, accepts: Callable[[Any], Any], wanted: str) -> Any:
    """As a float, so that 1 and 0.5 share a compilation."""
    if type(value) in _FLOATS and accepts(value):  # Quickly, for each point of a sweep
        return float(value)
    number = numeric_array(name, value)
    if number.shape:
        raise ValueError(
            f"{name} must be one number, but has shape {number.shape}; "
            "for several, use a sweep or jax.vmap"
        )
    if is_traced(number):
        return number.astype(float_type())
    if not accepts(number):
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return float(number)


def fraction(name: str, value: Any) -> Any:
    return _one_number(name, value, lambda x: 0 <= x <= 1, "between 0 and 1")


def not_negative(name: str, value: Any, *, infinite: bool = False) -> Any:
    wanted = "at least 0" if infinite else "finite and at least 0"
    return _one_number(name, value, lambda x: x >= 0 and (infinite or x < np.inf), wanted)


def positive(name: str, value: Any) -> Any:
    return _one_number(name, value, lambda x: 0 < x < np.inf, "one positive number")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def shaped(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    array = numeric_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array


def vector(name: str, value: Any, length: int) -> Any:
    return shaped(name, value, (length,)).astype(float_type())


def whole_number(name: str, value: Any, *, least: int, most: int) -> int:
    """A concrete integer in range. A float such as 1e6 counts as one."""
    if is_traced(value):
        raise TypeError(f"{name} must be a Python integer; under jax.jit, make it static")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")
    return number


def flags(name: str, value: Any, shape: tuple[int, ...], *, default: bool) -> Any:
    if value is None:
        return np.full(shape, default)
    array = shaped(name, value, shape)
    if (
        array.dtype != bool
        and not is_traced(array)
        and (wrong := (array != 0) & (array != 1)).any()
    ):
        index = first_index(wrong)
        raise ValueError(f"{name}{list(index)} must be true or false, not {array[index]}")
    return array.astype(bool, copy=False)


class _LastAxis:
    """Rows as an array's last axis, with the methods of a model's storage."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def total(self, entries: np.ndarray, dtype: Any = None) -> Any:
        return entries.any(axis=-1) if entries.dtype == bool else entries.sum(axis=-1, dtype=dtype)

    def spread(self, per_row: np.ndarray) -> np.ndarray:
        return per_row[..., None]


def distributions(
    entries: np.ndarray, describe: Callable[..., str], used: Any = True, rows: Any = None
) -> np.ndarray:
    """Check that each used row is a distribution, and return them as floats.

    A row that sums to 1 only roughly, as numbers typed with six digits do, is rescaled.
    `describe` names a row from its index. The `rows` are the last axis, unless a storage is given.
    """
    rows, entries = (
        rows or _LastAxis(entries.shape),
        entries + 0 if entries.dtype == bool else entries,
    )
    with np.errstate(invalid="ignore", over="ignore"):
        total = np.where(used, rows.total(entries, np.float64), 1)
    if not (np.isfinite(total).all() and entries.min() >= 0) and (
        (invalid := rows.total(~(np.isfinite(entries) & (entries >= 0))) & used).any()
    ):
        row, shown = first_index(invalid), np.zeros(invalid.shape, bool)
        shown[row] = True
        listed = entries[np.broadcast_to(rows.spread(shown), entries.shape)]
        raise ValueError(
            f"the probabilities of {describe(*row)} must be finite and not negative: {listed}"
        )
    excess, length = np.abs(total - 1), rows.shape[-1]
    if (wrong := ~sums_to_one(np.clip(total, 0, 2), length)).any():
        row = first_index(wrong)
        raise ValueError(f"the probabilities of {describe(*row)} sum to {total[row]:.9g}, not 1")
    # Rows that only rounding keeps from 1 stay as they are, so checking twice changes nothing.
    rough = excess > np.finfo(float_type()).eps + length * np.finfo(np.float64).eps
    if rough.any():
        entries = entries / rows.spread(np.where(rough, total, 1))
    return entries.astype(float_type(), copy=False)
