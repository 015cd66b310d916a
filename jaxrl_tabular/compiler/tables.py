"""Puts arrays into memory, in place wherever nothing needs what was there.

Whether anything does shows only later, as `Overwritten`. The jaxpr is then lowered again, with that
overwrite among the program's `preserved` ones.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl_tabular.compiler import memory, places
from jaxrl_tabular.compiler.arrays import (
    FEW,
    Formula,
    Operand,
    Table,
    dtype_of,
    element_at,
    size,
    unrolled,
)
from jaxrl_tabular.compiler.control import Counted, for_each_lane
from jaxrl_tabular.compiler.ir import BOOL, INDEX, Builder, Unsupported, Value
from jaxrl_tabular.compiler.memory import Buffer, Version, Writes
from jaxrl_tabular.compiler.places import PASS_WIDTH, Pass, Place, Shape


def scratch(b: Builder, dtype: Any, count: int) -> Buffer:
    if not isinstance(dtype, np.dtype):
        raise Unsupported("an array of keys that is large, or that a loop stacks")
    buffer, outermost = memory.argument(b, dtype, count, b.loop), b.view
    while outermost.parent:
        outermost = outermost.parent.view
    if outermost is not b.view:  # The lanes take turns here, so one array serves all, in the cache.
        buffer.origin, buffer.is_transient = outermost.spread(buffer.origin), True
    return buffer


def blank(b: Builder, *, shape: Shape, dtype: np.dtype, interleaved: bool) -> Table:
    buffer = scratch(b, dtype, math.prod(shape))
    if interleaved:
        memory.interleave(b, buffer)
    return Table.of(buffer, shape)


def _overwrite(b: Builder, buffer: Buffer) -> tuple[int, int]:
    return b.program.equation, b.program.buffers.index(buffer)


def may_overwrite(b: Builder, x: Operand) -> bool:
    return (
        isinstance(x, Table)
        and x.buffer.owner is b.loop
        and _overwrite(b, x.buffer) not in b.program.preserved
    )


def changed(b: Builder, buffer: Buffer, writes: Writes | None = None) -> None:
    buffer.version = Version(buffer.version, writes, _overwrite(b, buffer))


def committed(b: Builder, table: Table) -> Table:
    """The same table, with its writes made."""
    if writes := table.current().writes:
        for index, value in writes:
            memory.store(b, table.buffer, index, value)
        changed(b, table.buffer, writes)
    return table.current()


def copied(b: Builder, x: Operand, dtype: np.dtype) -> Table:
    buffer = scratch(b, dtype, size(x))
    assign(b, [(x, buffer)])
    return Table.of(buffer, x.shape)


def settled(b: Builder, *operands: Operand) -> list[Operand]:
    """Arrays that a loop can read again and again, without computing them each time."""
    lazy = (x for x in operands if isinstance(x, Formula) and not x.uniform)
    buffers = {x: scratch(b, dtype_of(b, x), size(x)) for x in dict.fromkeys(lazy)}
    assign(b, list(buffers.items()))  # Those of one shape share a pass, and so their common work.
    return [
        Table.of(buffers[x], x.shape) if isinstance(x, Formula) and x in buffers else x
        for x in operands
    ]


def claimed(b: Builder, x: Operand, dtype: np.dtype) -> Buffer:
    """A buffer that holds `x`, and that the caller may change."""
    table = committed(b, x) if isinstance(x, Table) and may_overwrite(b, x) else copied(b, x, dtype)
    changed(b, table.buffer)
    return table.buffer


def holds(buffer: Buffer, x: Operand) -> bool:
    """Whether `x` is what the buffer holds now."""
    return isinstance(x, Table) and x.buffer is buffer and not x.current().writes


def assign(b: Builder, assignments: Sequence[tuple[Operand, Buffer]]) -> None:
    """Make each buffer hold its array, all as if at once."""
    stores, wholes = list[tuple[Buffer, Value, Value]](), []
    for x, buffer in assignments:
        if isinstance(x, Table) and x.buffer is buffer:
            stores += [(buffer, *write) for write in x.current().writes]
        elif isinstance(x, np.ndarray) or size(x) <= FEW:
            elements = enumerate(unrolled(b, x).flat)
            stores += [(buffer, b.constant(index, INDEX), value) for index, value in elements]
        else:
            wholes.append((x, buffer))
    if not _assign_in_passes(b, wholes):
        _assign_in_passes(b, [(copied(b, x, buffer.dtype), buffer) for x, buffer in wholes])
    for store in stores:
        memory.store(b, *store)
    for _, buffer in assignments:
        changed(b, buffer)


def _assign_in_passes(b: Builder, assignments: Sequence[tuple[Operand, Buffer]]) -> bool:
    """One pass for each shape. Does nothing if one would read an element that is overwritten."""
    passes, destinations = [], {buffer for _, buffer in assignments}
    by_shape = sorted(assignments, key=lambda pair: pair[0].shape)
    for shape, group in itertools.groupby(by_shape, lambda pair: pair[0].shape):
        cursor = Pass(b, shape)
        values = {buffer: element_at(cursor.block, x, cursor.place) for x, buffer in group}
        if any(
            buffer in destinations and not (in_step and buffer in values)
            for buffer, in_step in cursor.reads
        ):
            return False
        for buffer, value in values.items():
            memory.store_run(cursor.block, buffer, cursor.indices, cursor.mask, value)
        passes.append(cursor)
    for cursor in passes:
        _run(b, cursor)
    return True


def _run(b: Builder, cursor: Pass) -> None:
    cursor.close()
    for_each_lane(b, b.constant(True, BOOL), cursor.view)


def with_block(b: Builder, x: Operand, corner: Place, block: Operand, dtype: np.dtype) -> Table:
    """`x` with a box of any size replaced."""
    block = copied(b, block, dtype)  # It may depend on what it replaces.
    buffer, cursor = claimed(b, x, dtype), Pass(b, block.shape)
    inner, value = cursor.block, element_at(cursor.block, block, cursor.place)
    place = tuple(places.plus(inner, *pair) for pair in zip(corner, cursor.place, strict=True))
    if (run := cursor.run_start(place, x.shape)) is None:
        index = places.as_value(inner, places.flat_index(inner, place, x.shape))
        memory.store(
            inner, buffer, inner.select(cursor.mask, index, inner.constant(-1, INDEX)), value
        )
    else:
        start = places.as_value(inner, places.plus(inner, run, cursor.indices))
        memory.store_run(inner, buffer, start, cursor.mask, value)
    _run(b, cursor)
    return Table.of(buffer, x.shape)


def folded(
    b: Builder,
    shape: Sequence[int],
    element: Callable[[Builder, Place], Value],
    combine: Callable[[Builder, Value, Value], Value],
) -> Value:
    """Combine more than `PASS_WIDTH` elements, in an order that depends on their number alone."""
    cursor = Pass(b, shape, ordered=True)
    inner, view = cursor.block, cursor.view
    value = element(inner, cursor.place)
    so_far = inner.declare(value.dtype)
    combined = inner.select(cursor.mask, combine(inner, so_far, value), so_far)
    combined = inner.select(inner.compare("eq", cursor.indices, 0), value, combined)
    (total,) = cursor.close([so_far], [view.constant(0, value.dtype)], [combined])
    for bit in range(PASS_WIDTH.bit_length() - 1):
        total = combine(view, total, view.shuffle(total, total, np.arange(PASS_WIDTH) ^ 1 << bit))
    return for_each_lane(b, b.constant(True, BOOL), view, [total])[0]


@contextlib.contextmanager
def row_by_row(b: Builder, shape: Shape) -> Iterator[tuple[Counted, Place]]:
    """A loop over the places of `shape`. Each lane takes it alone, so its arrays stay in cache."""
    lane = Builder(1, b)
    rows = Counted(lane, math.prod(shape))
    yield rows, places.unflattened(rows.block, rows.indices, shape)
    rows.close()
    for_each_lane(b, b.constant(True, BOOL), lane)


def accumulated(b: Builder, x: Operand, combine: Callable[[Builder, Value, Value], Value]) -> Table:
    """The running totals along the last axis, in an order that depends on its length alone."""
    result = scratch(b, dtype_of(b, x), size(x))
    with row_by_row(b, x.shape[:-1]) as (rows, outer):
        cursor, lanes = Pass(rows.block, x.shape[-1:], ordered=True), np.arange(PASS_WIDTH)
        inner = cursor.block
        place = (*(places.plus(inner, i, 0) for i in outer), *cursor.place)
        value = element_at(inner, x, place)
        for bit in range(PASS_WIDTH.bit_length() - 1):
            earlier = inner.shuffle(value, value, np.maximum(lanes - (1 << bit), 0))
            has_earlier = inner.compare("ge", inner.lane_numbers(), 1 << bit)
            value = inner.select(has_earlier, combine(inner, earlier, value), value)
        so_far, is_first = inner.declare(value.dtype), inner.compare("eq", cursor.indices, 0)
        value = inner.select(is_first, value, combine(inner, so_far, value))
        start = places.plus(
            inner, places.times(rows.block, rows.indices, x.shape[-1]), cursor.indices
        )
        memory.store_run(inner, result, places.as_value(inner, start), cursor.mask, value)
        last = inner.shuffle(value, value, np.full(PASS_WIDTH, PASS_WIDTH - 1))
        cursor.close([so_far], [cursor.view.constant(0, value.dtype)], [last])
        for_each_lane(rows.block, rows.block.constant(True, BOOL), cursor.view)
    return Table.of(result, x.shape)
