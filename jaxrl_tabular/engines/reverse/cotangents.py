"""Transposes a primitive, at a cost that follows what it reads and writes of a table.

JAX transposes a read as a write into a table of zeros, which it then adds to the cotangent. Here a
cotangent is a sum of terms, and a read's term waits until there is a table to add it to in place.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.compiler.arrays import FEW
from jaxrl_tabular.engines.graph import Apply, Node, value_of


@dataclass(frozen=True)
class Sparse:
    added_to: Callable[[Array], Array]


@dataclass(frozen=True)
class Chosen:
    """`table` if a selection between whole tables took this `case`, and otherwise 0."""

    selection: Apply
    which: Array  # A scalar
    case: int
    table: Array

    def or_zero(self, x: Array) -> Array:
        return jnp.where(self.which == self.case, x, 0)


Term = Array | Sparse | Chosen


class Cotangents:
    """Those of one block, which start at 0. If they are wide, all are in float64."""

    def __init__(self, linear: set[Node], values: dict[Node, Any], is_wide: bool) -> None:
        self._linear, self._values, self._is_wide = linear, values, is_wide
        self._terms: dict[Node, list[Term]] = collections.defaultdict(list)

    def add(self, node: Node, term: Term) -> None:
        """A node that is not linear stands for a tangent of 0."""
        if node in self._linear:
            self._terms[node].append(term)

    def take(self, node: Node) -> Array:
        """The sum of the terms, which are then forgotten."""
        return _total(self._terms.pop(node, []), functools.partial(self._zeros, node))

    def _type(self, node: Node) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(node.type.shape, np.float64) if self._is_wide else node.type

    def _zeros(self, node: Node) -> Array:
        return lax.full(node.type.shape, 0, self._type(node).dtype)

    def has_table(self, node: Node) -> bool:
        """Whether one of its terms is a whole array, or several make one up."""
        return any(isinstance(x, Array) for x in _merged(self._terms[node]))

    def transpose(self, equation: Apply) -> None:
        output = equation.outputs[0]
        if not any(self._terms[x] for x in equation.outputs):
            return
        if equation.inputs[0].size > FEW and equation.name in _READS:
            cotangent, (table, *indices) = self.take(output), equation.inputs
            add = functools.partial(_READS[equation.name], equation, self._read(indices), cotangent)
            self.add(table, Sparse(add))
        elif output.size > FEW and equation.name in _WRITES:
            for term in self._fewest_terms(output):
                self._transpose_write(equation, term)
        elif _only_reshapes(equation):
            for term in self._fewest_terms(output):
                self.add(equation.inputs[0], _reshaped(term, output, equation.inputs[0]))
        elif output.size > FEW and _selects_whole(equation):
            (which, *cases), whole = equation.inputs, self.take(output)
            (flags,) = self._read([which])
            for number, case in enumerate(cases):
                self.add(case, Chosen(equation, jnp.ravel(flags)[0], number, whole))
        else:
            self._transpose_by_jax(equation)

    def _read(self, nodes: Sequence[Node]) -> list[Any]:
        return [value_of(node, self._values) for node in nodes]

    def _fewest_terms(self, node: Node) -> list[Term]:
        return [self.take(node)] if self.has_table(node) else self._terms.pop(node)

    def _transpose_by_jax(self, equation: Apply) -> None:
        nodes = [x for x in dict.fromkeys(equation.inputs) if x in self._linear]
        stays_wide = self._is_wide and equation.name in _OF_ANY_WIDTH

        def operand(node: Node, value: Any) -> Any:
            if not jnp.issubdtype(node.type.dtype, jnp.floating):
                return value
            return jnp.asarray(value, np.float64 if stays_wide else node.type.dtype)

        def linear(*tangents: Array) -> list[Array]:
            values = collections.ChainMap(dict(zip(nodes, tangents, strict=True)), self._values)
            results = equation(*(operand(x, value_of(x, values)) for x in equation.inputs))
            pairs = zip(results, equation.outputs, strict=True)
            return [result.astype(self._type(node).dtype) for result, node in pairs]

        transposed = jax.linear_transpose(linear, *map(self._type, nodes))
        cotangents = transposed([*map(self.take, equation.outputs)])
        for node, cotangent in zip(nodes, cotangents, strict=True):
            self.add(node, cotangent)

    def _transpose_write(self, equation: Apply, term: Term) -> None:
        table, *others = equation.inputs
        update = others[0] if equation.name == "dynamic_update_slice" else others[1]
        indices = self._read([x for x in others if x is not update])
        read = functools.partial(_written_part, equation, indices)

        def overwritten(whole: Array, part: Array) -> Array:
            if equation.name == "dynamic_update_slice":
                return equation(whole, part, *indices)[0]
            return equation(whole, *indices, part)[0]

        if isinstance(term, Sparse):
            part = read(term.added_to(self._zeros(table)))
        else:
            part = term.or_zero(read(term.table)) if isinstance(term, Chosen) else read(term)
        self.add(update, -part if equation.name == "scatter-sub" else part)

        if equation.name in ("scatter-add", "scatter-sub"):
            self.add(table, term)
        elif isinstance(term, Sparse):
            self.add(table, Sparse(lambda whole: overwritten(term.added_to(whole), read(whole))))
        elif isinstance(term, Chosen):
            self.add(table, replace(term, table=overwritten(term.table, self._zeros(update))))
        else:
            self.add(table, overwritten(term, self._zeros(update)))


def _merged(terms: Sequence[Term]) -> list[Term]:
    """Where all cases of a selection meet again, they are one table."""
    others: list[Term] = [x for x in terms if not isinstance(x, Chosen)]
    chosen = [x for x in terms if isinstance(x, Chosen)]
    for selection in dict.fromkeys(x.selection for x in chosen):
        cases = sorted((x for x in chosen if x.selection is selection), key=lambda x: x.case)
        if [x.case for x in cases] == [*range(len(selection.inputs) - 1)]:
            others.append(lax.select_n(cases[0].which, *(x.table for x in cases)))
        else:
            others += cases
    return others


def _total(terms: Sequence[Term], zeros: Callable[[], Array]) -> Array:
    terms = _merged(terms)
    tables = [
        x.or_zero(x.table) if isinstance(x, Chosen) else x
        for x in terms
        if not isinstance(x, Sparse)
    ]
    total = functools.reduce(lax.add, tables) if tables else zeros()
    for term in terms:
        if isinstance(term, Sparse):
            total = term.added_to(total)
    return total


def _only_reshapes(equation: Apply) -> bool:
    if equation.name == "reshape":
        return equation.original.params["dimensions"] is None
    is_candidate = equation.name in ("squeeze", "broadcast_in_dim", "copy", "convert_element_type")
    old, new = equation.inputs[0], equation.outputs[0]
    return is_candidate and (old.size, old.type.dtype) == (new.size, new.type.dtype)


def _reshaped(term: Term, old: Node, new: Node) -> Term:
    def to_new(table: Array) -> Array:
        return lax.reshape(table, new.type.shape)

    if isinstance(term, Sparse):
        return Sparse(lambda table: to_new(term.added_to(lax.reshape(table, old.type.shape))))
    return replace(term, table=to_new(term.table)) if isinstance(term, Chosen) else to_new(term)


def _selects_whole(equation: Apply) -> bool:
    which = equation.inputs[0]
    return equation.name == "select_n" and (which.size == 1 or which.is_uniform)


def _added_to_gathered(equation: Apply, indices: Any, cotangent: Array, table: Array) -> Array:
    params, axes = equation.original.params, equation.original.params["dimension_numbers"]
    numbers = lax.ScatterDimensionNumbers(
        axes.offset_dims,
        axes.collapsed_slice_dims,
        axes.start_index_map,
        axes.operand_batching_dims,
        axes.start_indices_batching_dims,
    )
    return lax.scatter_add(table, indices[0], cotangent, numbers, mode=params["mode"])


def _added_to_box(_: Apply, corner: Any, cotangent: Array, table: Array) -> Array:
    old = lax.dynamic_slice(table, corner, cotangent.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(table, old + cotangent, corner, allow_negative_indices=False)


def _added_to_slice(equation: Apply, _: Any, cotangent: Array, table: Array) -> Array:
    params = equation.original.params
    strides = params["strides"] or [1] * table.ndim
    spans = map(slice, params["start_indices"], params["limit_indices"], strides)
    return table.at[tuple(spans)].add(cotangent)


def _written_part(equation: Apply, indices: Any, table: Array) -> Array:
    """What lies where the equation writes, or 0 where it drops its update."""
    if equation.name == "dynamic_update_slice":
        shape = equation.inputs[1].type.shape
        return lax.dynamic_slice(table, indices, shape, allow_negative_indices=False)
    params, shape = equation.original.params, equation.inputs[2].type.shape
    axes = params["dimension_numbers"]
    numbers = lax.GatherDimensionNumbers(
        axes.update_window_dims,
        axes.inserted_window_dims,
        axes.scatter_dims_to_operand_dims,
        axes.operand_batching_dims,
        axes.scatter_indices_batching_dims,
    )
    widths = (shape[axis] for axis in axes.update_window_dims)
    narrow = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    sizes = [1 if axis in narrow else next(widths) for axis in range(table.ndim)]
    mode = "clip" if params["mode"] == lax.GatherScatterMode.CLIP else "fill"
    return lax.gather(table, indices[0], numbers, sizes, mode=mode, fill_value=0)


_READS = {"gather": _added_to_gathered, "dynamic_slice": _added_to_box, "slice": _added_to_slice}
# JAX differentiates a scatter whose places may repeat by way of "scatter-add".
_WRITES = {"dynamic_update_slice", "scatter", "scatter-add", "scatter-sub"}
# Any other primitive may name its types, and so rounds what passes through it to those.
_OF_ANY_WIDTH = {
    *_READS,
    *_WRITES,
    *("add", "add_any", "sub", "neg", "mul", "div", "select_n", "reduce_sum"),
    *("broadcast_in_dim", "concatenate", "pad", "rev", "split", "stack", "transpose"),
}
