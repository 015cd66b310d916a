"""Parts of an array that may have changed."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import lookup
from jaxrl_tabular.core.structs import Struct, static

Shape = tuple[int, ...]


class Entry(Struct):
    """One entry, in the shape and by the very indices with which it was written."""

    corner: tuple[Array, ...]
    shape: Shape = static()


class Places(Struct):
    """A list of n entries, rows or other slices, all within the array."""

    coordinates: tuple[Array | None, ...]  # [n] uint32 for each axis, or None for all of it
    count: Array | None = None  # If only so many of the first have changed
    entry: Entry | None = None

    @property
    def length(self) -> int:
        return next((len(x) for x in self.coordinates if x is not None), 1)

    def at(self, number: Any) -> list[Array]:
        """The coordinates that one of them has."""
        return [x[number] for x in self.coordinates if x is not None]

    def read(self, array: Array) -> Array:
        """The value at a lone entry. By the write's own indices, it costs a kernel no load."""
        if (entry := self.entry) is None:
            return lookup(array, *self.at(0))
        array, box = array.reshape(entry.shape), [1] * len(entry.shape)
        return lax.dynamic_slice(array, entry.corner, box, allow_negative_indices=False).reshape(())

    def along(self, axes: Sequence[int | None]) -> "Places":
        """In an array whose axis i is `axes[i]` of this one, or a new one."""
        coordinates = tuple(None if x is None else self.coordinates[x] for x in axes)
        return Places(coordinates=coordinates, count=self.count)

    def reshaped(self, old: Shape, new: Shape) -> Self:
        coordinates: list[Array | None] = []
        for before, after in _groups(old, new):
            if all(self.coordinates[axis] is not None or old[axis] == 1 for axis in before):
                coordinates += _unravelled(self._flat(before, old), [new[i] for i in after])
            else:
                coordinates += [None] * len(after)
        return self.replace(coordinates=tuple(coordinates))

    def _flat(self, axes: range, shape: Shape) -> Array:
        known = [(x, shape[i]) for i in axes if (x := self.coordinates[i]) is not None]
        flat = known[0][0] if known else jnp.zeros(self.length, jnp.uint32)
        for coordinate, length in known[1:]:
            flat = flat * np.uint32(length) + coordinate
        return flat


def _groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements in both shapes."""
    groups, (i, j), (first_i, first_j) = [], (0, 0), (0, 0)
    while i < len(old) or j < len(new):
        if j == len(new) or (i < len(old) and math.prod(old[:i]) <= math.prod(new[:j])):
            i += 1
        else:
            j += 1
        if math.prod(old[:i]) == math.prod(new[:j]):
            groups.append((range(first_i, i), range(first_j, j)))
            first_i, first_j = i, j
    return groups


def _unravelled(flat: Array, lengths: Sequence[int]) -> list[Array]:
    if len(lengths) <= 1:
        return [flat] * len(lengths)
    rest = flat // np.uint32(lengths[-1])
    return [*_unravelled(rest, lengths[:-1]), flat - rest * np.uint32(lengths[-1])]


class Changes(Struct):
    """Those of one array. By default there are none."""

    places: tuple[Places, ...] = ()
    flag: Array | None = None  # If it holds, the array may have changed everywhere.
    is_total: bool = static(default=False)  # Whether that is always so

    def __or__(self, other: "Changes") -> "Changes":
        if self.is_total or other.is_total:
            return EVERYWHERE
        flags = {id(x): x for x in (self.flag, other.flag) if x is not None}
        flag = functools.reduce(operator.or_, flags.values()) if flags else None
        distinct = {_identity(x): x for x in (*self.places, *other.places)}
        return Changes(places=tuple(distinct.values()), flag=flag)

    @property
    def is_everywhere(self) -> bool:
        return self.is_total or any(all(i is None for i in x.coordinates) for x in self.places)

    def along(self, axes: Sequence[int | None]) -> "Changes":
        return self.replace(places=tuple(x.along(axes) for x in self.places))

    def reshaped(self, old: Shape, new: Shape) -> "Changes":
        if not math.prod(old):
            return Changes()
        return self.replace(places=tuple(x.reshaped(old, new) for x in self.places))

    def anywhere(self) -> "Changes":
        """In an array whose every entry may depend on every entry of this one."""
        return EVERYWHERE if self.places else self


EVERYWHERE = Changes(is_total=True)


def union(changes: Iterable[Changes]) -> Changes:
    return functools.reduce(operator.or_, changes, Changes())


def _identity(places: Places) -> tuple[int, ...]:
    return tuple(map(id, (*places.coordinates, places.count)))
