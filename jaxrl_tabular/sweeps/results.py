"""The arrays that a sweep fills, and the dataset that they become."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.metrics.table import TABLE, Need
from jaxrl_tabular.records.states import HEADER_BYTES, STATE, STATE_AXIS
from jaxrl_tabular.runs.problem import Output, RunPlan
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.runs.until import STOPPED_AT
from jaxrl_tabular.sweeps import populations
from jaxrl_tabular.sweeps.grid import Grid

if TYPE_CHECKING:
    import xarray


class Runs(NamedTuple):
    """The number of each one's point and of its seed, which index a [points, seeds] array."""

    points: np.ndarray
    seeds: np.ndarray


class Schema:
    """The name, dimensions and type of each array, after those of the grid and the seeds."""

    def __init__(
        self,
        settings: Settings,
        tables: bool | str,
        plans: Sequence[RunPlan],
        resumable: bool = False,
    ):
        """With no `plans`, it counts on all the built-in metrics that were asked for."""
        # How each run has ended. These become coordinates.
        self.endings: dict[str, Any] = {"diverged": bool}
        if settings.cap:
            self.endings["capped"] = bool
        if settings.until is not None:
            self.endings[STOPPED_AT] = np.float64
        curve = (settings.axis,)
        self._axis, self.sizes = settings.axis, {settings.axis: len(settings.log_steps)}
        self.arrays: dict[str, tuple[tuple[str, ...], Any]] = {
            name: ((), dtype) for name, dtype in self.endings.items()
        }
        self.state_bytes = HEADER_BYTES + max((plan.state_bytes for plan in plans), default=0)
        if resumable:
            self.sizes[STATE_AXIS], self.arrays[STATE] = self.state_bytes, ((STATE_AXIS,), np.uint8)
        if taken := {*self.arrays, *self.sizes} & set(dict(settings.metrics.own)):
            raise ValueError(f"the name {taken.pop()!r} is taken; give the metric another")
        of_players: tuple[str, ...] = curve
        if players := max((plan.players for plan in plans), default=0):
            if not all(plan.players for plan in plans):
                raise ValueError("a sweep's points must be all games or all MDPs")
            self.sizes["player"], of_players = players, (*curve, "player")
        for name in settings.metrics.built_in:
            metric, applies = TABLE[name], [name in plan.metrics for plan in plans]
            if any(applies) or not (plans or metric.needs & (Need.FEATURES | Need.GAME)):
                count = np.int64 if all(applies) else np.float64
                dimensions = curve if metric.is_common else of_players
                self.arrays[name] = dimensions, count if metric.is_count else float_type()
        for name, _ in settings.metrics.own:
            outputs = [x for plan in plans for x in plan.own_outputs if x.name == name]
            self._add(outputs, curve, everywhere=len(outputs) == len(plans))
        for name in dict.fromkeys(x.name for plan in plans if tables for x in plan.tables):
            if name in self.arrays:
                raise ValueError(f"the name {name!r} is taken; give the metric another")
            outputs = [x for plan in plans for x in plan.tables if x.name == name]
            self._add(outputs, curve if tables == "all" else (), everywhere=False)

    def _add(self, outputs: list[Output], history: tuple[str, ...], *, everywhere: bool) -> None:
        if len({len(output.axes) for output in outputs}) > 1:
            raise ValueError(f"{outputs[0].name!r} must have as many axes at every point")
        for output in outputs:
            for dimension, size in output.axes:
                self.sizes[dimension] = max(size, self.sizes.get(dimension, 0))
            dtype = np.result_type(*(other.dtype for other in outputs))
            if dtype.kind != "f" and not (everywhere and len(set(outputs)) == 1):
                dtype = np.dtype(np.float64)  # So that it can show NaN
            self.arrays[output.name] = history + tuple(dict(output.axes)), dtype

    @property
    def bytes_per_run(self) -> int:
        return sum(
            math.prod(self.sizes[name] for name in dimensions) * np.dtype(dtype).itemsize
            for dimensions, dtype in self.arrays.values()
        )

    @property
    def copied_bytes(self) -> int:
        """For each run, those of the metrics of one number, of which the result keeps a copy."""
        return sum(
            math.prod(self.sizes[name] for name in dimensions) * np.dtype(dtype).itemsize
            for dimensions, dtype in self.arrays.values()
            if dimensions in ((self._axis,), (self._axis, "player"))
        )


class Results:
    """Batches write to their own rows, so they need no lock."""

    def __init__(self, schema: Schema, points: int, seeds: int) -> None:
        self.schema = schema
        self._arrays = {
            name: np.full(
                (points, seeds, *(schema.sizes[dimension] for dimension in dimensions)),
                np.nan if np.issubdtype(dtype, np.floating) else 0,
                dtype,
            )
            for name, (dimensions, dtype) in schema.arrays.items()
        }

    def record(self, runs: Runs, name: str, values: np.ndarray, *log_points: slice) -> None:
        """Store a row for each run. One from a smaller MDP leaves the rest NaN."""
        place: Any = (*runs, *log_points, *map(slice, values.shape[1 + len(log_points) :]))
        self._arrays[name][place] = values

    def rows(self, runs: Runs, *names: str) -> dict[str, np.ndarray]:
        """By default of every array."""
        return {name: self._arrays[name][runs] for name in names or self._arrays}

    def make_room(self, rows: Mapping[str, np.ndarray]) -> None:
        """For finished runs whose state an earlier release made larger."""
        own = self._arrays.get(STATE)
        if own is not None and (more := rows[STATE].shape[1] - own.shape[2]) > 0:
            self._arrays[STATE] = np.pad(own, [(0, 0), (0, 0), (0, more)])

    def fill(self, runs: Runs, rows: Mapping[str, np.ndarray]) -> None:
        for name, array in self._arrays.items():
            if name != STATE:
                self.record(runs, name, rows[name])
            elif name in rows:  # That of a run under way is missing, or blank and of any length.
                self.record(runs, name, rows[name][:, : array.shape[2]])

    def dataset(
        self,
        grid: Grid,
        seeds: np.ndarray,
        settings: Settings,
        of_points: Mapping[str, Sequence[Any]],
        attributes: Mapping[str, Any],
    ) -> "xarray.Dataset":
        import xarray

        axes = tuple(grid.axes)
        variables = {
            name: (
                (*axes, "seed", *self.schema.arrays[name][0]),
                array.reshape(*grid.shape, *array.shape[1:]),
            )
            for name, array in self._arrays.items()
        }
        coordinates = {
            **grid.coordinates,
            **populations.coordinates(grid.rows),
            "seed": seeds,
            **{
                name: np.arange(size)
                for name, size in self.schema.sizes.items()
                if name != STATE_AXIS
            },
            settings.axis: np.array(settings.log_steps),
            **{name: variables.pop(name) for name in self.schema.endings},
        }
        for name, values in of_points.items():
            dimensions = axes
            # With an MDP for each seed, they differ by seed.
            if any(getattr(x, "ndim", 0) for x in values):
                dimensions = (*axes, "seed")
                values = [np.broadcast_to(x, len(seeds)) for x in values]
            array = np.array(values)
            coordinates[name] = dimensions, array.reshape((*grid.shape, *array.shape[1:]))
        target = ", ".join(dict.fromkeys(of_points["target"]))
        return xarray.Dataset(variables, coordinates, {"target": target, **attributes})
