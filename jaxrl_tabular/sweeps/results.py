"""The arrays that a sweep fills, and the dataset that they become."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_tabular.numerics import float_type
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.sweeps.grid import Grid

if TYPE_CHECKING:
    import xarray

_TABLE_NAMES = {1: "values", 2: "q"}
Runs = tuple[np.ndarray, np.ndarray]  # The numbers of their points and of their seeds


class Layout:
    """The name, dimensions and type of each array, after those of the grid and the seeds."""

    def __init__(self, settings: Settings, tables: bool | str, shapes: Sequence[tuple[int, ...]]):
        self.sizes = {"step": len(settings.log_steps)}
        self.arrays: dict[str, tuple[tuple[str, ...], Any]] = {"diverged": ((), bool)}
        for name in settings.metrics:
            self.arrays[name] = ("step",), np.int64 if name == "episodes" else float_type()
        for shape in shapes if tables else ():
            dimensions = ("state", "action")[: len(shape)]
            for dimension, size in zip(dimensions, shape, strict=True):
                self.sizes[dimension] = max(size, self.sizes.get(dimension, 0))
            history = ("step",) if tables == "all" else ()
            self.arrays[_TABLE_NAMES[len(shape)]] = history + dimensions, float_type()

    @property
    def bytes_per_run(self) -> int:
        return sum(
            math.prod(self.sizes[name] for name in dimensions) * np.dtype(dtype).itemsize
            for dimensions, dtype in self.arrays.values()
        )


class Results:
    """Batches write to their own rows, so they need no lock."""

    def __init__(self, layout: Layout, points: int, seeds: int) -> None:
        self._layout = layout
        self._arrays = {
            name: np.full(
                (points, seeds, *(layout.sizes[dimension] for dimension in dimensions)),
                np.nan if np.issubdtype(dtype, np.floating) else 0,
                dtype,
            )
            for name, (dimensions, dtype) in layout.arrays.items()
        }

    def record(self, runs: Runs, name: str, values: np.ndarray, *log_point: int) -> None:
        """Store a row for each run. One from a smaller MDP leaves the rest NaN."""
        place: Any = (*runs, *log_point, *map(slice, values.shape[1:]))
        self._arrays[name][place] = values

    def record_tables(self, runs: Runs, tables: np.ndarray, *log_point: int) -> None:
        self.record(runs, _TABLE_NAMES[tables.ndim - 1], tables, *log_point)

    def dataset(
        self,
        grid: Grid,
        seeds: np.ndarray,
        settings: Settings,
        targets: Sequence[str],
        engines: Sequence[str],
    ) -> "xarray.Dataset":
        import xarray

        axes = tuple(grid.axes)
        variables = {
            name: (
                (*axes, "seed", *self._layout.arrays[name][0]),
                array.reshape(*grid.shape, *array.shape[1:]),
            )
            for name, array in self._arrays.items()
        }
        coordinates = {
            **grid.coordinates,
            "seed": seeds,
            **{name: np.arange(size) for name, size in self._layout.sizes.items()},
            "step": np.array(settings.log_steps),
            "diverged": variables.pop("diverged"),
            "target": (axes, np.array(targets).reshape(grid.shape)),
        }
        attributes = {
            "engine": ", ".join(sorted(set(engines))),
            "target": ", ".join(dict.fromkeys(targets)),
        }
        return xarray.Dataset(variables, coordinates, attributes)
