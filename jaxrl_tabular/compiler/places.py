"""Places in an array: a coordinate for each axis, either known or computed, and always in range."""

import math
from collections.abc import Sequence

import numpy as np

from jaxrl_tabular.compiler.control import Counted
from jaxrl_tabular.compiler.ir import BOOL, INDEX, Builder, Value
from jaxrl_tabular.compiler.rules import scalars

Coordinate = int | Value
Place = tuple[Coordinate, ...]
Shape = tuple[int, ...]

PASS_WIDTH = 16


def as_value(b: Builder, x: Coordinate) -> Value:
    return b.adopt(x) if isinstance(x, Value) else b.constant(x, INDEX)


def plus(b: Builder, x: Coordinate, y: Coordinate) -> Coordinate:
    if not isinstance(x, Value):
        return x + y if not isinstance(y, Value) else plus(b, y, x)
    return b.adopt(x) if y == 0 else scalars.add(b, b.adopt(x), as_value(b, y))


def times(b: Builder, x: Coordinate, factor: int) -> Coordinate:
    if not isinstance(x, Value):
        return x * factor
    return x if factor == 1 else scalars.multiply(b, x, factor)


def divided(b: Builder, x: Coordinate, divisor: int) -> tuple[Coordinate, Coordinate]:
    if not isinstance(x, Value):
        return divmod(x, divisor)
    return (x, 0) if divisor == 1 else (b.binary("udiv", x, divisor), b.binary("urem", x, divisor))


def clamped(b: Builder, x: Coordinate, last: int) -> tuple[Coordinate, Value]:
    """An index of any integer type, moved into 0 to `last`, and whether it was there."""
    if not isinstance(x, Value) or x.constant is not None:
        number = int(x.constant) if isinstance(x, Value) else x
        return min(max(number, 0), last), b.constant(0 <= number <= last, BOOL)
    last = min(last, np.iinfo(x.dtype).max)
    inside = scalars.minimum(b, scalars.maximum(b, x, 0), last)
    return scalars.convert(b, inside, INDEX) if last else 0, b.compare("eq", inside, x)


def flattened(b: Builder, place: Place, shape: Shape) -> tuple[Coordinate, int]:
    """The flat index, as a computed part and a known one."""
    if (cursor := Pass.of(b)) and (run := cursor.run_start(place, shape)) is not None:
        return plus(b, run, cursor.flat), 0
    start: Coordinate = 0
    offset = 0
    for axis, coordinate in enumerate(place):
        stride = math.prod(shape[axis + 1 :])
        if isinstance(coordinate, Value):
            start = plus(b, start, times(b, coordinate, stride))
        else:
            offset += coordinate * stride
    return start, offset


def flat_index(b: Builder, place: Place, shape: Shape) -> Coordinate:
    return plus(b, *flattened(b, place, shape))


def unflattened(b: Builder, index: Coordinate, shape: Shape) -> Place:
    place: list[Coordinate] = [0] * len(shape)
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    for axis in axes[:0:-1]:
        index, place[axis] = divided(b, index, shape[axis])
    if axes:
        place[axes[0]] = index
    return tuple(place)


def _squeezed(place: Place, shape: Shape) -> list[tuple[Coordinate, int]]:
    return [(x, length) for x, length in zip(place, shape, strict=True) if length > 1]


def reshaped(b: Builder, place: Place, shape: Shape, other: Shape) -> Place:
    """The same element in an array of the `other` shape."""
    kept = _squeezed(place, shape)
    if [length for _, length in kept] != [length for length in other if length > 1]:
        return unflattened(b, flat_index(b, place, shape), other)
    coordinates = (x for x, _ in kept)
    return tuple(next(coordinates) if length > 1 else 0 for length in other)


class Pass(Counted):
    """A loop over a whole array of one lane, whose own lanes are neighbouring elements."""

    def __init__(self, b: Builder, shape: Sequence[int], *, ordered: bool = False) -> None:
        """An `ordered` pass has the same width on every machine, as a sum needs."""
        width = PASS_WIDTH if ordered or b.program.has_vectors else 1
        self.view, size = Builder(width, b), math.prod(shape)
        super().__init__(self.view, size, width)
        block = self.block
        index = scalars.add(block, self.indices, block.lane_numbers())
        whole = size % width == 0
        self.mask = block.constant(True, BOOL) if whole else block.compare("lt", index, size)
        self.flat = index if whole else scalars.minimum(block, index, size - 1)
        self.shape, self.place = tuple(shape), unflattened(block, self.flat, tuple(shape))
        self.reads: set[tuple[object, bool]] = set()  # Buffers, and if only at the running index
        block.known[Pass] = self

    @staticmethod
    def of(b: Builder) -> "Pass | None":
        return b.known.get(Pass)

    def run_start(self, place: Place, shape: Shape) -> Coordinate | None:
        """Where the array's elements at `place` began, if they run along with this pass."""
        b, size = self.block, math.prod(self.shape)
        for axis in range(len(shape)):
            if math.prod(tail := shape[axis:]) == size and (
                place[axis:] == unflattened(b, self.flat, tail)
                and not any(isinstance(x, Value) and b.home_of(x.name) is b for x in place[:axis])
            ):
                return times(b, flat_index(self.view, place[:axis], shape[:axis]), size)
        return None
