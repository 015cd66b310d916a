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
    MOVE,
    UNROLL_LIMIT,
    Formula,
    Operand,
    Table,
    depth_of,
    dtype_of,
    element_at,
    elementwise,
    from_elements,
    looped,
    size,
    tabulate,
    unrolled,
)
from jaxrl_tabular.compiler.ir import BOOL, Builder, Unsupported, Value
from jaxrl_tabular.compiler.places import Place, Shape
from jaxrl_tabular.compiler.rules import scalars, shapes
from jaxrl_tabular.core.jaxprs import called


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

    def collapsed(b: Builder, outer: Place) -> Value:
        return collapse(b, [element(outer, b, inner) for inner in np.ndindex(reduced)])

    count = math.prod(shape)
    # Many short rows stay a formula, since only a few of them may be read.
    is_wanted_whole = count <= FEW or (count <= UNROLL_LIMIT and math.prod(reduced) > FEW // 4)
    if size(x) > UNROLL_LIMIT and is_wanted_whole:
        return looped(b, Formula(shape, collapsed))
    return tabulate(b, shape, collapsed, x, depth=depth_of(x) + MOVE + math.prod(reduced) // 4)


def _in_order(combine: scalars.Rule, b: Builder, row: list[Value]) -> Value:
    return reduce(partial(combine, b), row)


def _reduce(
    combine: scalars.Rule, b: Builder, x: Operand, *, axes: Any, short: Any = _in_order, **_: Any
) -> Operand:
    shape, reduced, element = _parted(x, axes)
    whole = math.prod(shape) == 1 and not isinstance(x, np.ndarray)
    if math.prod(reduced) <= (FEW if whole else UNROLL_LIMIT):
        return _along(b, x, axes, partial(short, combine))
    if short is _extreme and (dtype := dtype_of(b, x)).kind == "f":
        keys = elementwise(b, partial(_as_ordered, combine), x)
        return elementwise(b, partial(_from_ordered, dtype), _reduce(combine, b, keys, axes=axes))
    if whole:
        total = tables.folded(b, reduced, partial(element, (0,) * len(shape)), combine)
        return from_elements([total], shape)
    result = tables.scratch(b, dtype_of(b, x), math.prod(shape))
    with tables.row_by_row(b, shape) as (rows, outer):

        def in_row(b: Builder, inner: Place) -> Value:
            return element(tuple(places.plus(b, i, 0) for i in outer), b, inner)

        total = tables.folded(rows.block, reduced, in_row, combine)
        memory.store(rows.block, result, rows.indices, total)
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


def _flipped_if_negative(b: Builder, bits: Value) -> Value:
    signs = b.binary("ashr", bits, 8 * bits.dtype.itemsize - 1)
    return b.binary("xor", bits, b.binary("lshr", signs, 1))


def _as_ordered(combine: scalars.Rule, b: Builder, x: Value) -> Value:
    """An integer that compares like the float, but in one cycle. A NaN wins."""
    integer = np.dtype(f"i{x.dtype.itemsize}")
    winner = np.iinfo(integer).max if combine is scalars.maximum else np.iinfo(integer).min
    ordered = _flipped_if_negative(b, b.cast("bitcast", x, integer))
    return b.select(b.compare("ne", x, x), winner, ordered)


def _from_ordered(dtype: np.dtype, b: Builder, x: Value) -> Value:
    return b.cast("bitcast", _flipped_if_negative(b, x), dtype)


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

    if x.shape[axes[0]] <= (UNROLL_LIMIT if isinstance(x, np.ndarray) else FEW):
        return _along(b, x, axes, first_extreme)
    combine, dtype = scalars.maximum if relation == "le" else scalars.minimum, np.dtype(index_dtype)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    best = _reduce(combine, b, x, axes=axes, short=_extreme)
    best = shapes.broadcast(b, best, shape=x.shape, broadcast_dimensions=kept)

    def place_if_best(b: Builder, value: Value, best: Value, place: Value) -> Value:
        wins = b.binary("or", b.compare("eq", value, best), b.compare("ne", value, value))
        return b.select(wins, place, b.constant(np.iinfo(dtype).max, dtype))

    numbers = shapes.iota(b, dtype=dtype, shape=x.shape, dimension=axes[0])
    return _reduce(scalars.minimum, b, elementwise(b, place_if_best, x, best, numbers), axes=axes)


def _accumulate(
    combine: scalars.Rule, b: Builder, x: Operand, *, axis: int, reverse: bool
) -> Operand:
    if size(x) > (UNROLL_LIMIT if isinstance(x, np.ndarray) else FEW):
        flipped, last = [axis] * reverse, [*np.delete(range(len(x.shape)), axis), axis]
        x = shapes.transpose(b, shapes.reverse(b, x, dimensions=flipped), permutation=last)
        x = shapes.transpose(b, tables.accumulated(b, x, combine), permutation=np.argsort(last))
        return shapes.reverse(b, x, dimensions=flipped)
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

    if min(len(x.shape) - len(x_summed), len(y.shape) - len(y_summed)) > len(x_batch):
        x, y = tables.settled(b, x, y)  # Each element is read many times.
    x, y = arranged(x, x_batch, x_summed), arranged(y, y_batch, y_summed)
    batch, x_end = len(x_batch), len(x.shape) - len(x_summed)
    shape = x.shape[:x_end] + y.shape[batch:]
    summed = len(shape) - len(y_summed)

    def term(b: Builder, place: Place) -> Value:
        left = element_at(b, x, place[:x_end] + place[summed:])
        return scalars.multiply(b, left, element_at(b, y, place[:batch] + place[x_end:]))

    terms = Formula(shape, term, depth_of(x, y) + 1)
    return _reduce(scalars.add, b, terms, axes=range(summed, len(shape)))


def multiplies_matrices(jaxpr: Any) -> bool:
    """Whether every run of it takes a product that XLA's blocked kernels would do much faster."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), (batch, _) = equation.params["dimension_numbers"]
            x, y = (atom.aval for atom in equation.invars)
            depth, count = (math.prod(x.shape[i] for i in axes) for axes in (summed, batch))
            rows, columns = (size(z) // (depth * count) for z in (x, y))
            if rows * columns > UNROLL_LIMIT and min(rows, columns, depth) >= FEW // 4:
                return True
        elif (inner := called(equation)) and multiplies_matrices(inner):
            return True
    return False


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
