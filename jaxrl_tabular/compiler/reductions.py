"""Reductions of unrolled arrays. Sums and products go in order, first to last."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from jaxrl_tabular.compiler import scalars
from jaxrl_tabular.compiler.arrays import Operand, elementwise, from_elements, unrolled
from jaxrl_tabular.compiler.ir import BOOL, Builder, Unsupported, Value


def _along(
    b: Builder, x: Operand, axes: Sequence[int], collapse: Callable[[np.ndarray], Value]
) -> np.ndarray:
    length = math.prod(x.shape[axis] for axis in axes)
    moved = np.moveaxis(unrolled(b, x), axes, range(-len(axes), 0))
    rows = moved.reshape(-1, length)
    return from_elements(map(collapse, rows), moved.shape[: moved.ndim - len(axes)])


def _reduce(combine: scalars.Rule, b: Builder, x: Operand, *, axes: Any, **_: Any) -> np.ndarray:
    return _along(b, x, axes, lambda row: reduce(partial(combine, b), row))


def _extreme(largest: bool, b: Builder, x: Operand, *, axes: Any, **_: Any) -> np.ndarray:
    """Comparisons alone find the size. NaN and the sign of a zero are settled once, at the end."""

    def pick(row: np.ndarray) -> Value:
        dtype = row[0].dtype
        if dtype.kind != "f":
            return reduce(partial(scalars.maximum if largest else scalars.minimum, b), row)
        relation, integer = "gt" if largest else "lt", np.dtype(f"i{dtype.itemsize}")
        best = reduce(lambda x, y: b.select(b.compare(relation, x, y), x, y), row)
        bits = (b.cast("bitcast", value, integer) for value in row)
        sign = b.cast("bitcast", reduce(partial(b.binary, "and" if largest else "or"), bits), dtype)
        any_nan = reduce(partial(b.binary, "or"), (b.compare("ne", value, value) for value in row))
        return b.select(any_nan, np.nan, b.intrinsic("copysign", best, sign))

    return _along(b, x, axes, pick)


def _index_of_best(
    relation: str, b: Builder, x: Operand, *, axes: Any, index_dtype: Any
) -> np.ndarray:
    def search(row: np.ndarray) -> Value:
        best, index = row[0], b.constant(0, np.dtype(index_dtype))
        for position, value in enumerate(row[1:], 1):
            # The first NaN wins, as in JAX.
            no_better = b.compare(relation, value, best)
            better = b.binary("xor", b.binary("or", no_better, b.compare("ne", best, best)), True)
            best, index = b.select(better, value, best), b.select(better, position, index)
        return index

    return _along(b, x, axes, search)


def _accumulate(
    combine: scalars.Rule, b: Builder, x: Operand, *, axis: int, reverse: bool
) -> np.ndarray:
    order = slice(None, None, -1 if reverse else 1)
    result = unrolled(b, x).copy()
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
) -> np.ndarray:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers

    def arranged(operand: Operand, batch: Sequence[int], summed: Sequence[int]) -> np.ndarray:
        free = [axis for axis in range(len(operand.shape)) if axis not in (*batch, *summed)]
        return unrolled(b, operand).transpose([*batch, *free, *summed])

    x, y = arranged(x, x_batch, x_summed), arranged(y, y_batch, y_summed)
    types = {x.flat[0].dtype, y.flat[0].dtype, np.dtype(preferred_element_type or x.flat[0].dtype)}
    if len(types) > 1 or BOOL in types:
        raise Unsupported("booleans or mixed types")
    x_end, y_free = x.ndim - len(x_summed), y.ndim - len(y_batch) - len(y_summed)
    x = np.expand_dims(x, tuple(range(x_end, x_end + y_free)))
    y = np.expand_dims(y, tuple(range(len(y_batch), x_end)))
    terms = elementwise(b, partial(scalars.multiply, b), x, y)
    return _reduce(scalars.add, b, terms, axes=range(x_end + y_free, terms.ndim))


RULES: dict[str, Callable[..., Operand]] = {
    "argmax": partial(_index_of_best, "le"),
    "argmin": partial(_index_of_best, "ge"),
    "dot_general": _dot,
    "reduce_sum": partial(_reduce, scalars.add),
    "reduce_prod": partial(_reduce, scalars.multiply),
    **{f"reduce_{name}": partial(_reduce, scalars.RULES[name]) for name in ("and", "or", "xor")},
    "reduce_max": partial(_extreme, True),
    "reduce_min": partial(_extreme, False),
    "cumsum": partial(_accumulate, scalars.add),
    "cumprod": partial(_accumulate, scalars.multiply),
    "cummax": partial(_accumulate, scalars.maximum),
    "cummin": partial(_accumulate, scalars.minimum),
}
