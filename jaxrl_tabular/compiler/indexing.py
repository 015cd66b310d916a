"""Reads and writes at computed indices. No index, whatever its value, leaves its array."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxrl_tabular.compiler import scalars
from jaxrl_tabular.compiler.arrays import (
    Key,
    Operand,
    Table,
    elementwise,
    from_elements,
    require_small,
    select_element,
    unrolled,
)
from jaxrl_tabular.compiler.ir import BOOL, INDEX, Builder, Unsupported, Value


@dataclass(frozen=True)
class _Window:
    """A box inside an array, moved back in if its corner was out of range."""

    shape: tuple[int, ...]
    start: Value  # The flat index of its corner, counting only the axes with a computed start
    offsets: list[int]  # Of its elements, from `start`
    inside: Value  # Whether it was in range
    reach: list[range]  # For each axis with a computed start, what it can add to `start`

    @property
    def possible_starts(self) -> list[int]:
        return [int(start) for start in np.ravel(sum(np.ix_(*self.reach)))]


def _window(
    b: Builder, shape: Sequence[int], corner: Sequence[Any], sizes: Sequence[int]
) -> _Window:
    require_small(sizes)
    start, inside = b.constant(0, INDEX), b.constant(True, BOOL)
    offsets, reach = np.zeros((), int), []
    for axis, (length, index, size) in enumerate(zip(shape, corner, sizes, strict=True)):
        stride, first = math.prod(shape[axis + 1 :]), index
        if isinstance(index, Value):
            last = min(length - size, np.iinfo(index.dtype).max)
            clamped = scalars.minimum(b, scalars.maximum(b, index, 0), last)
            inside = b.binary("and", inside, b.compare("eq", clamped, index))
            step = scalars.multiply(b, scalars.convert(b, clamped, INDEX), stride)
            start, first = scalars.add(b, start, step), 0
            reach.append(range(0, last * stride + 1, stride))
        offsets = np.add.outer(offsets, (first + np.arange(size)) * stride)
    return _Window(tuple(sizes), start, offsets.ravel().tolist(), inside, reach)


def _read(b: Builder, operand: Operand, window: _Window) -> np.ndarray:
    if isinstance(operand, Table):
        return from_elements(operand.read(b, window.start, window.offsets), window.shape)
    flat = unrolled(b, operand).ravel()
    values = flat[window.offsets]
    for start in window.possible_starts[1:]:
        here = b.compare("eq", window.start, start)
        values = elementwise(
            b, partial(select_element, b, here), flat[start:][window.offsets], values
        )
    return values.reshape(window.shape)


def _write(b: Builder, operand: Operand, window: _Window, values: np.ndarray) -> Operand:
    if isinstance(operand, Table):
        indices = (scalars.add(b, window.start, i) if i else window.start for i in window.offsets)
        return operand.write(zip(indices, values.flat, strict=True))
    flat = unrolled(b, operand).flatten()
    for start in window.possible_starts:
        choose = partial(select_element, b, b.compare("eq", window.start, start))
        places = np.add(window.offsets, start)
        flat[places] = elementwise(b, choose, values.ravel(), flat[places])
    return flat.reshape(operand.shape)


def _at(array: np.ndarray, index: Sequence[Any]) -> np.ndarray:
    """A view, even of a single element."""
    whole: Any = (*index, ...)
    return array[whole]


def _corners(
    indices: np.ndarray,
    rank: int,
    indexed_axes: Sequence[int],
    batch_axes: Sequence[int],
    batch_axes_of_indices: Sequence[int],
) -> Iterator[tuple[tuple[int, ...], list[Any]]]:
    """For each index vector of a gather or scatter, its position and the corner that it names."""
    for position in np.ndindex(indices.shape[:-1]):
        given = dict(zip(indexed_axes, indices[position], strict=True))
        given.update(
            zip(batch_axes, (position[axis] for axis in batch_axes_of_indices), strict=True)
        )
        yield position, [given.get(axis, 0) for axis in range(rank)]


def _gather(
    b: Builder,
    operand: Operand,
    indices: Operand,
    *,
    dimension_numbers: Any,
    slice_sizes: tuple[int, ...],
    mode: GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> np.ndarray:
    axes, indices = dimension_numbers, unrolled(b, indices)
    require_small(indices.shape[:-1] + slice_sizes)
    result = np.empty(indices.shape[:-1] + slice_sizes, object)
    for position, corner in _corners(
        indices,
        len(operand.shape),
        axes.start_index_map,
        axes.operand_batching_dims,
        axes.start_indices_batching_dims,
    ):
        window = _window(b, operand.shape, corner, slice_sizes)
        values = _read(b, operand, window)
        if mode == GatherScatterMode.FILL_OR_DROP:
            if isinstance(values.flat[0], Key):
                raise Unsupported("a fill value for keys")
            outside = b.binary("xor", window.inside, True)
            values = elementwise(b, partial(b.select, outside, fill_value), values)
        _at(result, position)[...] = values
    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    result = result.squeeze(tuple(indices.ndim - 1 + axis for axis in dropped))
    return np.moveaxis(result, range(indices.ndim - 1, result.ndim), axes.offset_dims)


def _scatter(
    combine: Callable[[Builder, Value, Value], Value] | None,
    b: Builder,
    operand: Operand,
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
    axes, indices, updates = dimension_numbers, unrolled(b, indices), unrolled(b, updates)
    updates = np.moveaxis(updates, axes.update_window_dims, range(indices.ndim - 1, updates.ndim))
    inserted = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    updates = np.expand_dims(updates, tuple(indices.ndim - 1 + axis for axis in inserted))
    for position, corner in _corners(
        indices,
        len(operand.shape),
        axes.scatter_dims_to_operand_dims,
        axes.operand_batching_dims,
        axes.scatter_indices_batching_dims,
    ):
        new = _at(updates, position)
        window = _window(b, operand.shape, corner, new.shape)
        old = _read(b, operand, window)
        if combine is not None:
            new = elementwise(b, partial(combine, b), old, new)
        if mode != GatherScatterMode.CLIP:  # To drop a write is to write back what is there.
            new = elementwise(b, partial(select_element, b, window.inside), new, old)
        operand = _write(b, operand, window, new)
    return operand


def _dynamic_slice(
    b: Builder, operand: Operand, *starts: Operand, slice_sizes: tuple[int, ...]
) -> np.ndarray:
    corner = [unrolled(b, start).item() for start in starts]
    return _read(b, operand, _window(b, operand.shape, corner, slice_sizes))


def _dynamic_update_slice(
    b: Builder, operand: Operand, update: Operand, *starts: Operand
) -> Operand:
    corner = [unrolled(b, start).item() for start in starts]
    return _write(b, operand, _window(b, operand.shape, corner, update.shape), unrolled(b, update))


def _slice(
    b: Builder, operand: Operand, *, start_indices: Any, limit_indices: Any, strides: Any
) -> np.ndarray:
    sizes = [limit - start for start, limit in zip(start_indices, limit_indices, strict=True)]
    box = _read(b, operand, _window(b, operand.shape, start_indices, sizes))
    return _at(box, [slice(None, None, stride) for stride in strides or ()])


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
    "slice": _slice,
}
