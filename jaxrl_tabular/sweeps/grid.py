"""The points of a sweep, and their labels."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.runs.selection import RESULT_NAMES
from jaxrl_tabular.sweeps import populations


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[dict[str, Any]]]  # For each dimension, the keywords at each place
    coordinates: dict[str, tuple[str, np.ndarray]]  # For each name, its dimension and labels
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # Of each axis that is a population

    @classmethod
    def of(cls, grid: Any) -> Self:
        if isinstance(grid, Mapping):
            return cls._of_axes(grid)
        points = list(grid) if isinstance(grid, Iterable) else [grid]
        if not all(isinstance(point, Mapping) for point in points):
            raise TypeError(
                f"the grid must be a dictionary of axes or a list of points, not {grid!r:.60}"
            )
        if not points:
            raise ValueError("the list of points is empty")
        coordinates = {"point": ("point", np.arange(len(points)))}
        for name in dict.fromkeys(name for point in points for name in point):
            labels = [_label(point.get(name, math.nan)) for point in points]
            _checked_name(name)
            if not any(label is _UNLABELLED for label in labels):
                coordinates[name] = "point", label_array(labels)
        return cls({"point": [dict(point) for point in points]}, coordinates)

    @classmethod
    def _of_axes(cls, grid: Mapping[Any, Any]) -> Self:
        axes, rows = {}, {}
        for name, axis in grid.items():
            _checked_name(name)
            if populations.is_population(axis):
                rows[name], labels, members = populations.parts_of(name, axis)
                _require_distinct(f"axis {name!r}", labels)
                axis = dict(zip(labels, members, strict=True))
            axes[name] = _labelled(name, axis)
        if taken := axes.keys() & populations.names_in_result(rows):
            raise ValueError(
                f"the result uses the name {min(taken)!r} itself; give the axis another"
            )
        return cls(
            {name: [{name: value} for value in axis.values()] for name, axis in axes.items()},
            {name: (name, label_array(list(axis))) for name, axis in axes.items()},
            rows,
        )

    @property
    def names(self) -> set[str]:
        """Those that it gives to a result."""
        return {*self.coordinates, *populations.names_in_result(self.rows)}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def points(self) -> Iterator[dict[str, Any]]:
        """The keywords of each point, with the last axis changing fastest."""
        return _combinations(self.axes.values())

    def labels(self) -> Iterator[dict[str, Any]]:
        """The coordinates of each point, in the same order."""
        places: dict[str, list[dict[str, Any]]] = {
            axis: [{} for _ in keywords] for axis, keywords in self.axes.items()
        }
        for name, (axis, labels) in self.coordinates.items():
            for place, label in zip(places[axis], labels.tolist(), strict=True):
                place[name] = label
        return _combinations(places.values())


def _combinations(axes: Iterable[list[dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    for parts in itertools.product(*axes):
        joined: dict[str, Any] = {}
        for part in parts:
            joined |= part
        yield joined


def plain_labels(results: Any, name: str) -> list[Any]:
    """A coordinate of a result, as Python's own values."""
    return np.atleast_1d(results[name].values).tolist()


def checked_seeds(seeds: Any) -> range | list[int]:
    if not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0:
        return range(checks.whole_number("seeds", seeds, least=1, most=2**63 - 1))
    if isinstance(seeds, range) and seeds and min(seeds[0], seeds[-1]) >= 0:
        return seeds  # Not listed, so that far too many are refused quickly.
    listed = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    numbers = [checks.whole_number("each seed", seed, least=0, most=2**63 - 1) for seed in listed]
    if not numbers:
        raise ValueError("the list of seeds is empty")
    _require_distinct("seeds", numbers)
    return numbers


_UNLABELLED = object()


def _label(value: Any) -> Any:
    """A plain value as itself, and a class or function by its name."""
    if type(value) in (int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not value.shape:
        # By its digits, so that a float32 0.1 is found by .sel(alpha=0.1).
        return float(str(value)) if value.dtype.kind == "f" else value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__name__", _UNLABELLED)


def label_array(labels: list[Any]) -> np.ndarray:
    kinds = {float if type(label) is int else type(label) for label in labels}
    if kinds in ({float}, {str}, {bool}):
        array = np.array(labels)
        if all(x == kept or x != x for x, kept in zip(labels, array.tolist(), strict=True)):
            return array
    return np.fromiter(labels, object)  # NumPy would turn mixed labels into text.


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of an axis must be a keyword of setup, not {name!r}")
    if "/" in name:
        raise ValueError(f"a result cannot be saved with a / in the name {name!r}")
    if name in RESULT_NAMES:
        raise ValueError(f"the result uses the name {name!r} itself; give the axis another")
    return name


def _labelled(name: str, axis: Any) -> dict[Any, Any]:
    if (
        isinstance(axis, str | bytes | Set)
        or not isinstance(axis, Iterable)
        or getattr(axis, "ndim", 1) == 0
    ):
        raise TypeError(
            f"axis {name!r} must be a list of values or a {{label: object}} mapping, "
            f"not {axis!r:.60}"
        )
    if hasattr(axis, "columns"):  # Iterating would give its headings.
        raise TypeError(
            f"axis {name!r} is a data frame; for a point with each of its rows, give .to_numpy()"
        )
    values = list(axis.values() if isinstance(axis, Mapping) else axis)
    labels = [_label(value) for value in (axis if isinstance(axis, Mapping) else values)]
    if not values:
        raise ValueError(f"axis {name!r} is empty")
    if any(label is _UNLABELLED for label in labels):
        raise TypeError(
            f"axis {name!r} needs numbers or text for labels; give it as {{label: object}}, "
            "or as an array with a row for each point"
        )
    if any(label != label for label in labels):
        raise ValueError(f"axis {name!r} has NaN for a label; give it as {{label: object}}")
    _require_distinct(f"axis {name!r}", labels, "; to name its values, give {label: object}")
    return dict(zip(labels, values, strict=True))


def _require_distinct(subject: str, labels: list[Any], remedy: str = "") -> None:
    seen = set()
    for label in labels:
        if label in seen:
            raise ValueError(f"{subject} must not repeat {label!r}{remedy}")
        seen.add(label)
