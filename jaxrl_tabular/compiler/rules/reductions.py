"""Reductions. Short sums and products go in order, first to last."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from jaxrl_tabular.compiler import memory, places, tables
from jaxrl_tabular.compiler.arrays import (
    FEW,
    UNROLL_LIMIT,
    Formula,
    Operand,
    Table,
    depth_of,
    element_at,
    from_elements,
    require_small,
    tabulate,
    unrolled,
)
from jaxrl_tabular.compiler.control import Counted
from jaxrl_tabular.compiler.ir import BOOL, Builder, Unsupported, Value
from jaxrl_tabular.compiler.places import Place, Shape
from jaxrl_tabular.compiler.rules import scalars, shapes
from jaxrl_tabular.compiler.rules.indexing import dtype_of


def _parted(x: Operand, axes: Sequence[int]) -> tuple[Shape, Shape, Callable[..., Value]]:
    """The shape that is left, the one that is reduced, and the element at a place in each."""
    kept, axes = [axis for axis in range(len(x.shape)) if axis not in axes], sorted(axes)

    def element(outer: Place, b: Builder, inner: Place) -> Value:
        coordinates = dict(zip([*kept, *axes], outer + inner, strict=True))
        return element_at(b, x, tuple(coordinates[axis] for axis in range(len(x.shape))))

    return tuple(x.shape[i] for i in kept), tuple(x.shape[i] for i in axes), element


def _along(
    b: Builder, x: Operand, axes: Sequence[int], collapse: Callable[[Builder, list[Value]], Value]
) -> Operand:
    shape, reduced, element = _parted(x, axes)
    require_small(reduced)

    def collapsed(b: Builder, outer: Place) -> Value:
        return collapse(b, [element(outer, b, inner) for inner in np.ndindex(reduced)])

    return tabulate(b, shape, collapsed, x)


def _in_order(combine: scalars.Rule, b: Builder, row: list[Value]) -> Value:
    return reduce(partial(combine, b), row)


def _reduce(
    combine: scalars.Rule, b: Builder, x: Operand, *, axes: Any, short: Any = _in_order, **_: Any
) -> Operand:
    shape, reduced, element = _parted(x, axes)
    whole = math.prod(shape) == 1 and not isinstance(x, np.ndarray)
    if math.prod(reduced) <= (FEW if whole else UNROLL_LIMIT):
        return _along(b, x, axes, partial(short, combine))
    if whole:
        total = tables.folded(b, reduced, partial(element, (0,) * len(shape)), combine)
        return from_elements([total], shape)
    result, rows = tables.scratch(b, dtype_of(b, x), math.prod(shape)), Counted(b, math.prod(shape))
    outer = places.unflattened(rows.block, rows.indices, shape)

    def in_row(b: Builder, inner: Place) -> Value:
        return element(tuple(places.plus(b, i, 0) for i in outer), b, inner)

    memory.store(
        rows.block, result, rows.indices, tables.folded(rows.block, reduced, in_row, combine)
    )
    rows.close()
    return Table.of(result, shape)


def _extreme(combine: scalars.Rule, b: Builder, row: list[Value]) -> Value:
    """Comparisons alone find the size. NaN and the sign of a zero are settled once, at the end."""
    dtype, largest = row[0].dtype, combine is scalars.maximum
    if dtype.kind != "f":
        return _in_order(combine, b, row)
    relation, integer = "gt" if largest else "lt", np.dtype(f"i{dtype.itemsize}")
    best = reduce(lambda x, y: b.select(b.compare(relation, x, y), x, y), row)
    bits = (b.cast("bitcast", value, integer) for value in row)
    sign = b.cast("bitcast", reduce(partial(b.binary, "and" if largest else "or"), bits), dtype)
    any_nan = reduce(partial(b.binary, "or"), (b.compare("ne", value, value) for value in row))
    return b.select(any_nan, np.nan, b.intrinsic("copysign", best, sign))


def _index_of_best(
    relation: str, b: Builder, x: Operand, *, axes: Any, index_dtype: Any
) -> Operand:
    def first_extreme(b: Builder, row: list[Value]) -> Value:
        best, index = row[0], b.constant(0, np.dtype(index_dtype))
        for position, value in enumerate(row[1:], 1):
            # The first NaN wins, as in JAX.
            no_better = b.compare(relation, value, best)
            better = b.binary("xor", b.binary("or", no_better, b.compare("ne", best, best)), True)
            best, index = b.select(better, value, best), b.select(better, position, index)
        return index

    return _along(b, x, axes, first_extreme)


def _accumulate(
    combine: scalars.Rule, b: Builder, x: Operand, *, axis: int, reverse: bool
) -> np.ndarray:
    order = slice(None, None, -1 if reverse else 1)
    result = unrolled(b, x)
    moved = np.moveaxis(result, axis, -1)[..., order]
    for position in np.ndindex(moved.shape[:-1]):
        moved[position] = list(itertools.accumulate(moved[position], partial(combine, b)))
    return result


def _dot(
    b: Builder,
    x: Operand,
    y: Operand,
    *,
    dimension_numbers: Any,
    preferred_element_type: Any,
    **_: Any,
) -> Operand:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    types = {dtype_of(b, x), dtype_of(b, y), np.dtype(preferred_element_type or dtype_of(b, x))}
    if len(types) > 1 or BOOL in types:
        raise Unsupported("booleans or mixed types")

    def arranged(operand: Operand, batch: Sequence[int], summed: Sequence[int]) -> Operand:
        free = [axis for axis in range(len(operand.shape)) if axis not in (*batch, *summed)]
        return shapes.transpose(b, operand, permutation=[*batch, *free, *summed])

    x, y = arranged(x, x_batch, x_summed), arranged(y, y_batch, y_summed)
    batch, x_end = len(x_batch), len(x.shape) - len(x_summed)
    shape = x.shape[:x_end] + y.shape[batch:]
    summed = len(shape) - len(y_summed)

    def term(b: Builder, place: Place) -> Value:
        left = element_at(b, x, place[:x_end] + place[summed:])
        return scalars.multiply(b, left, element_at(b, y, place[:batch] + place[x_end:]))

    terms = Formula(shape, term, depth_of(x, y) + 1)
    return _reduce(scalars.add, b, terms, axes=range(summed, len(shape)))


RULES: dict[str, Callable[..., Operand]] = {
    "argmax": partial(_index_of_best, "le"),
    "argmin": partial(_index_of_best, "ge"),
    "dot_general": _dot,
    "reduce_sum": partial(_reduce, scalars.add),
    "reduce_prod": partial(_reduce, scalars.multiply),
    **{f"reduce_{name}": partial(_reduce, scalars.RULES[name]) for name in ("and", "or", "xor")},
    "reduce_max": partial(_reduce, scalars.maximum, short=_extreme),
    "reduce_min": partial(_reduce, scalars.minimum, short=_extreme),
    "cumsum": partial(_accumulate, scalars.add),
    "cumprod": partial(_accumulate, scalars.multiply),
    "cummax": partial(_accumulate, scalars.maximum),
    "cummin": partial(_accumulate, scalars.minimum),
}
