"""Reads and writes at computed indices. No index, whatever its value, leaves its array."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxrl_tabular.compiler import places, tables
from jaxrl_tabular.compiler.arrays import (
    DEEPEST,
    FEW,
    MOVE,
    UNROLL_LIMIT,
    Formula,
    Key,
    Operand,
    Table,
    depth_of,
    dtype_of,
    element_at,
    elementwise,
    from_elements,
    select,
    size,
    tabulate,
    unrolled,
    written,
)
from jaxrl_tabular.compiler.carry import Carry
from jaxrl_tabular.compiler.control import Counted, if_any
from jaxrl_tabular.compiler.ir import BOOL, Builder, Unsupported, Value
from jaxrl_tabular.compiler.places import Place, Shape
from jaxrl_tabular.compiler.rules import scalars, shapes


def _moved_in(b: Builder, corner: Sequence[Any], box: Shape, shape: Shape) -> tuple[Place, Value]:
    """The corner of a box, moved so that it lies in the array, and whether it lay there already."""
    place, inside = [], b.constant(True, BOOL)
    for index, width, length in zip(corner, box, shape, strict=True):
        coordinate, within = places.clamped(b, index, length - width)
        place.append(coordinate)
        inside = b.select(within, inside, b.constant(False, BOOL))
    return tuple(place), inside


def _within(b: Builder, corner: Place, place: Place) -> Place:
    return tuple(places.plus(b, *pair) for pair in zip(corner, place, strict=True))


def read_box(b: Builder, x: Operand, corner: Place, box: Shape) -> Operand:
    def element(b: Builder, place: Place) -> Any:
        return element_at(b, x, _within(b, corner, place))

    return tabulate(b, box, element, depth=depth_of(x) + MOVE)


def write_box(
    b: Builder, x: Operand, corner: Place, box: Operand, wanted: Value | None = None
) -> Operand:
    wanted, pending = wanted or b.constant(True, BOOL), len(getattr(x, "writes", ()))
    if pending + size(box) > UNROLL_LIMIT or (size(box) > FEW and not isinstance(box, np.ndarray)):
        box = elementwise(
            b, select, from_elements([wanted], ()), box, read_box(b, x, corner, box.shape)
        )
        return tables.with_block(b, x, corner, box, dtype_of(b, box))
    if isinstance(x, Formula) and x.depth + size(box) > DEEPEST:
        x = tables.copied(b, x, dtype_of(b, x))
    for place, value in np.ndenumerate(unrolled(b, box)):
        x = written(b, x, _within(b, corner, place), value, wanted)
    return x


def _corner(
    b: Builder,
    indices: Operand,
    position: Place,
    rank: int,
    indexed_axes: Sequence[int],
    batch_axes: Sequence[int],
    batch_axes_of_indices: Sequence[int],
) -> list[Any]:
    """What the index vector at one position of a gather or scatter names."""
    given = {axis: element_at(b, indices, (*position, i)) for i, axis in enumerate(indexed_axes)}
    given.update(zip(batch_axes, (position[axis] for axis in batch_axes_of_indices), strict=True))
    return [given.get(axis, 0) for axis in range(rank)]


def _gather(
    b: Builder,
    x: Operand,
    indices: Operand,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Operand:
    axes, rank = dimension_numbers, len(x.shape)
    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    kept = dict(zip(axes.offset_dims, sorted(set(range(rank)) - set(dropped)), strict=True))
    batch = iter(indices.shape[:-1])
    shape = [
        slice_sizes[kept[axis]] if axis in kept else next(batch)
        for axis in range(len(kept) + len(indices.shape) - 1)
    ]

    def element(b: Builder, place: Place) -> Any:
        position = tuple(i for axis, i in enumerate(place) if axis not in kept)
        offsets = {kept[axis]: place[axis] for axis in kept}
        named = axes.start_index_map, axes.operand_batching_dims, axes.start_indices_batching_dims
        corner = _corner(b, indices, position, rank, *named)
        moved, inside = _moved_in(b, corner, slice_sizes, x.shape)
        offset = tuple(offsets.get(axis, 0) for axis in range(rank))
        source = _within(b, moved, offset)
        if mode != GatherScatterMode.FILL_OR_DROP:
            return element_at(b, x, source)
        if shape or not isinstance(x, Table):
            value = element_at(b, x, source)
        else:  # A lone read is skipped if it is out of range in every lane.
            block = b.block()
            held = tuple(block.held(i) if isinstance(i, Value) else i for i in source)
            (value,) = if_any(b, inside, block, [element_at(block, x, held)])
        if isinstance(value, Key):
            raise Unsupported("a fill value for keys")
        return b.select(inside, value, b.constant(fill_value, value.dtype))

    return tabulate(b, shape, element, indices, depth=depth_of(x, indices) + MOVE)


def _scatter(
    combine: Callable[[Builder, Value, Value], Value] | None,
    b: Builder,
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    dimension_numbers: Any,
    mode: GatherScatterMode,
    update_jaxpr: Any,
    **_: Any,
) -> Operand:
    if combine is None and update_jaxpr is not None:
        raise Unsupported("an update function of its own")
    axes, rank = dimension_numbers, len(x.shape)
    inserted = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    kept = dict(zip(axes.update_window_dims, sorted(set(range(rank)) - set(inserted)), strict=True))
    widths = {kept[axis]: updates.shape[axis] for axis in kept}
    box = tuple(widths.get(axis, 1) for axis in range(rank))

    def source(position: Place, b: Builder, place: Place) -> Any:
        batch = (places.plus(b, i, 0) for i in position)
        return (place[kept[i]] if i in kept else next(batch) for i in range(len(updates.shape)))

    def written_at(b: Builder, x: Operand, position: Place) -> Operand:
        named = (
            axes.scatter_dims_to_operand_dims,
            axes.operand_batching_dims,
            axes.scatter_indices_batching_dims,
        )
        corner, inside = _moved_in(b, _corner(b, indices, position, rank, *named), box, x.shape)
        new = shapes.moved(b, updates, box, partial(source, position))
        if combine is not None:
            new = elementwise(b, combine, read_box(b, x, corner, box), new)
        return write_box(b, x, corner, new, None if mode == GatherScatterMode.CLIP else inside)

    # Each write that waits must be compared with every later read.
    positions = indices.shape[:-1]
    if math.prod(positions) <= (FEW if isinstance(x, Table) else FEW // 4):
        for position in np.ndindex(positions):
            x = written_at(b, x, position)
        return x
    indices, updates = tables.settled(b, indices, updates)
    carry, loop = Carry.of(b, [x]), Counted(b, math.prod(positions))
    inner, values = loop.block, carry.enter(loop.block)
    x = written_at(
        inner, carry.arrays(values)[0], places.unflattened(inner, loop.indices, positions)
    )
    return carry.arrays(loop.close(values, carry.initial, carry.leave(inner, [x])))[0]


def _dynamic_slice(b: Builder, x: Operand, *starts: Operand, slice_sizes: Shape) -> Operand:
    corner = [element_at(b, start, ()) for start in starts]
    return read_box(b, x, _moved_in(b, corner, slice_sizes, x.shape)[0], slice_sizes)


def _dynamic_update_slice(b: Builder, x: Operand, update: Operand, *starts: Operand) -> Operand:
    corner = [element_at(b, start, ()) for start in starts]
    return write_box(b, x, _moved_in(b, corner, update.shape, x.shape)[0], update)


RULES: dict[str, Callable[..., Operand]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": partial(_scatter, None),
    "scatter-add": partial(_scatter, scalars.add),
    "scatter-max": partial(_scatter, scalars.maximum),
    "scatter-min": partial(_scatter, scalars.minimum),
    "scatter-mul": partial(_scatter, scalars.multiply),
    "scatter-sub": partial(_scatter, scalars.subtract),
}
