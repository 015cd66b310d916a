"""Tells a metric as it was recorded from what arithmetic has made of it.

A name or an attribute cannot: xarray keeps both through arithmetic in place, and through other
arithmetic in some of its versions. So the numbers are compared with a copy. That travels in the
`encoding` of the metric and of each coordinate, which xarray does not show, compare or save. A
selection keeps all of those encodings, and `where` and arithmetic keep the coordinates'.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr

from jaxrl_tabular.stats.meanings import Meaning

_KEY = "jaxrl_tabular_recording"
_ROUNDING_OF_A_MEAN = 1e-5  # xarray takes that of float32 numbers in float32.


@dataclass(frozen=True, eq=False, repr=False)
class _Recording:
    labels: dict[Hashable, np.ndarray]  # Of each dimension
    copies: dict[Hashable, xr.Variable]
    meanings: dict[Hashable, Meaning]

    def __deepcopy__(self, memo: object) -> Self:
        """It never changes, so copies of a result share it."""
        return self

    def holds(self, values: xr.DataArray) -> bool:
        """Whether they are a selection from their metric, or its mean over whole dimensions."""
        if (copy := self.copies.get(values.name)) is None:
            return False
        places = {dim: x for dim in copy.dims if (x := self._places(values, dim)) is not None}
        traced = {
            d: n for d, n in values.sizes.items() if any(d in x.dims for x in places.values())
        }
        indices = tuple(x.set_dims(traced).values for x in places.values())

        # Labels lead to each row. The columns are the dimensions that were renamed or dropped.
        expected, found = copy.transpose(*places, ...).values, values.transpose(*traced, ...).values
        recorded_shape, found_shape = expected.shape[len(places) :], found.shape[len(traced) :]
        rows = math.prod(traced.values())
        expected = np.reshape(expected[indices], (rows, math.prod(recorded_shape)))
        found = np.reshape(found, (rows, math.prod(found_shape))).astype(float, copy=False)

        if expected.shape[1] == 1 or recorded_shape == found_shape:
            return bool(((found == expected) | np.isnan(found)).all())
        if found.shape[1] == 1 and _is_mean(found[:, 0], expected):
            return True
        # With no label to go by, arithmetic can pass for a selection: where runs reach 0 or the
        # optimum, one setting's shortfall is another's value. A third number rules that out, and so
        # does the metric's own encoding.
        is_telling = (
            values.encoding.get(_KEY) is self or len(np.unique(found[~np.isnan(found)])) > 2
        )
        return is_telling and _has_columns(expected.astype(float), found)

    def _places(self, values: xr.DataArray, dimension: Hashable) -> xr.Variable | None:
        """Where their labels stood along a recorded dimension, or None if that is not known."""
        if dimension not in values.coords or dimension not in self.labels:
            return None
        given, recorded = values.coords[dimension].variable, self.labels[dimension]
        if np.array_equal(given.values, recorded):
            return xr.Variable(given.dims, np.arange(len(recorded)))
        numbers = {label: number for number, label in enumerate(recorded.tolist())}
        places = [numbers.get(label) for label in given.values.ravel().tolist()]
        if None in places:
            return None
        return xr.Variable(given.dims, np.array(places, int).reshape(given.shape))


def _is_mean(means: np.ndarray, rows: np.ndarray) -> bool:
    """As xarray takes it, without the NaN."""
    with np.errstate(invalid="ignore", divide="ignore"):
        counts = (~np.isnan(rows)).sum(axis=1)
        exact, size = (np.nansum(x, axis=1, dtype=float) / counts for x in (rows, np.abs(rows)))
        is_close = np.isfinite(exact) & (np.abs(means - exact) <= _ROUNDING_OF_A_MEAN * size)
    return bool((is_close | (means == exact) | np.isnan(means)).all())


def _has_columns(table: np.ndarray, columns: np.ndarray) -> bool:
    """Whether each of the `columns` is in the table, but for the entries that NaN masks."""
    by_mask: dict[bytes, set[bytes]] = {}
    for column in columns.T:
        shown = ~np.isnan(column)
        if (mask := shown.tobytes()) not in by_mask:
            by_mask[mask] = {known.tobytes() for known in table[shown].T}
        if column[shown].tobytes() not in by_mask[mask]:
            return False
    return True


def record(data: xr.Dataset | xr.DataArray, meanings: Mapping[Hashable, Meaning | None]) -> None:
    """Give variables their meanings, for as long as they keep their present numbers.

    None is for a metric that has lost its meaning already, and whose name is then no label.
    """
    arrays = {data.name: data.variable} if isinstance(data, xr.DataArray) else data.variables
    coordinates, kept = data.coords.variables, {k: x for k, x in meanings.items() if x is not None}
    recording = _Recording(
        labels={dim: coordinates[dim].values for dim in data.dims if dim in coordinates},
        copies={name: xr.Variable(arrays[name].dims, arrays[name].values.copy()) for name in kept},
        meanings={name: kept.get(name, Meaning()) for name in meanings},
    )
    for variable in *(arrays[name] for name in meanings), *coordinates.values():
        variable.encoding = {**variable.encoding, _KEY: recording}


def _recordings(values: xr.DataArray) -> set[_Recording]:
    """Those that know their name."""
    carried = (x.encoding.get(_KEY) for x in (values.variable, *values.coords.variables.values()))
    return {x for x in carried if x is not None and values.name in x.meanings}


def was_recorded(values: xr.DataArray) -> bool:
    """Whether they stem from a recorded metric of their name, with or without arithmetic."""
    return bool(_recordings(values))


def recorded_meaning(values: xr.DataArray) -> Meaning | None:
    return next((x.meanings[values.name] for x in _recordings(values) if x.holds(values)), None)


def meaning_of(values: xr.DataArray) -> Meaning:
    """After arithmetic, only a name that the user has given is left, as a label."""
    if was_recorded(values):
        return recorded_meaning(values) or Meaning()
    return Meaning(None if values.name is None else str(values.name))


def resolved(values: xr.DataArray) -> xr.DataArray:
    """With their meaning settled, for a function that goes on with parts of them.

    A part alone may look as it was recorded, as the zeros of a scaled metric do.
    """
    meaning, values = meaning_of(values), values.copy(deep=False)
    record(values, {values.name: meaning})
    return values
