"""The three forms of an array: unrolled into scalars, a table in memory, or a formula."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrl_tabular.compiler import memory, places
from jaxrl_tabular.compiler.control import Counted
from jaxrl_tabular.compiler.ir import Builder, Unsupported, Value, stored_dtype
from jaxrl_tabular.compiler.memory import Buffer, Version, Writes
from jaxrl_tabular.compiler.places import Coordinate, Pass, Place, Shape
from jaxrl_tabular.compiler.rules.scalars import convert, maximum, subtract

UNROLL_LIMIT = 128
FEW = 32  # An array up to this size is better off in registers.
TINY = 12  # Up to this size that holds even for one that is only indexed.
_MOST_SELECTED = 8  # Among more, a computed index reads from the stack.
DEEPEST = 48  # A deeper formula is stored, since Python's stack is limited.
MOVE = 12  # The depth of a read at other places. Nested, those multiply the code.


class Overwritten(Exception):
    """A table was read after its buffer had been reused. The argument is what reused it."""


@dataclass(frozen=True)
class Key:
    """An element of an array of random keys."""

    words: tuple[Value, ...]


@dataclass(frozen=True)
class Table:
    """A version of a buffer, and the writes that this array adds to it.

    Writes reach memory only when a loop needs them there. Until then every version of a table
    stays readable, as the jaxpr assumes, though nothing is copied.
    """

    buffer: Buffer
    version: Version
    shape: Shape
    writes: Writes = ()

    @classmethod
    def of(cls, buffer: Buffer, shape: Sequence[int]) -> "Table":
        return cls(buffer, buffer.version, tuple(shape))

    def current(self) -> "Table":
        """The same array, in terms of what the buffer holds now."""
        changes, version, writes = [], self.buffer.version, self.writes
        while version is not self.version and version.previous:
            changes.append(version)
            version = version.previous
        for change in reversed(changes):
            if change.writes is None or writes[: len(change.writes)] != change.writes:
                raise Overwritten(change.cause)
            writes = writes[len(change.writes) :]
        return Table(self.buffer, self.buffer.version, self.shape, writes)

    def element(self, b: Builder, place: Place) -> Value:
        start, offset = places.flattened(b, place, self.shape)
        cursor = Pass.of(b)
        run = cursor.run_start(place, self.shape) if cursor else None
        if cursor:
            cursor.reads.add((self.buffer, run == 0))
        if cursor and run is not None:
            first = places.as_value(b, places.plus(b, run, cursor.indices))
            value = memory.load_run(b, self.buffer, first, cursor.mask)
        else:
            row = range(offset, offset + 1)
            if place and isinstance(column := place[-1], int):
                row = range(offset - column, offset - column + self.shape[-1])
            value = memory.load(b, self.buffer, places.as_value(b, start), offset, row)
        return _overlaid(b, value, start, offset, self.current().writes)


@dataclass(frozen=True, eq=False)
class Formula:
    """An array whose elements are computed only where they are read."""

    shape: Shape
    element: Callable[[Builder, Place], Any]
    depth: int = 1  # Of the formulas within formulas
    uniform: bool = False  # Whether all its elements are known to be the same


Operand = np.ndarray | Table | Formula


def size(x: Any) -> int:
    return math.prod(x.shape)


def require_small(shape: Sequence[int]) -> None:
    if math.prod(shape) > UNROLL_LIMIT:
        raise Unsupported(
            f"a whole array of shape {list(shape)}; the limit is {UNROLL_LIMIT} elements"
        )


def from_elements(elements: Iterable[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(elements, object).reshape(shape)


def constants(b: Builder, numbers: Any, dtype: np.dtype) -> Operand:
    numbers = np.asarray(numbers, dtype)
    if numbers.size > FEW:
        return Table.of(memory.embedded(b, numbers), numbers.shape)
    return from_elements((b.constant(number, dtype) for number in numbers.flat), numbers.shape)


def on_words(function: Callable[..., Value], *elements: Any) -> Any:
    """Apply a function of values to values or to keys."""
    if isinstance(elements[0], Key):
        return Key(tuple(map(function, *(key.words for key in elements))))
    return function(*elements)


def select(b: Builder, condition: Value, x: Any, y: Any) -> Any:
    return on_words(lambda x, y: b.select(condition, x, y), x, y)


def element_at(b: Builder, x: Operand, place: Place) -> Any:
    if isinstance(x, np.ndarray):
        return _pick(b, x, place)
    if isinstance(x, Table):
        return x.element(b, place)
    if (x, place) not in b.known:
        b.known[x, place] = x.element(b, place)
    return b.known[x, place]


def dtype_of(b: Builder, x: Operand) -> Any:
    return getattr(element_at(b, x, (0,) * len(x.shape)), "dtype", None)


def _pick(b: Builder, x: np.ndarray, place: Place) -> Any:
    computed = tuple(i for i in place if isinstance(i, Value))
    among = x[(*(slice(None) if isinstance(i, Value) else i for i in place), ...)]
    if among.size > _MOST_SELECTED:
        flat = places.as_value(b, places.flat_index(b, computed, among.shape))
        return on_words(lambda *values: memory.one_of(b, values, flat), *among.flat)
    if not place:
        return on_words(b.adopt, x.item())
    if not isinstance(coordinate := place[0], Value):
        return _pick(b, x[coordinate, ...], place[1:])
    picked = _pick(b, x[0, ...], place[1:])
    for index in range(1, len(x)):
        here = b.compare("eq", coordinate, index)
        picked = select(b, here, _pick(b, x[index, ...], place[1:]), picked)
    return picked


def unrolled(b: Builder, x: Operand) -> np.ndarray:
    require_small(x.shape)
    return from_elements((element_at(b, x, place) for place in np.ndindex(x.shape)), x.shape)


def looped(b: Builder, formula: Formula) -> np.ndarray:
    """Like `unrolled`, for costly elements. One loop makes them, which the lanes take in step."""
    loop = Counted(b, size(formula))
    inner = loop.block
    value = element_at(inner, formula, places.unflattened(inner, loop.indices, formula.shape))
    dtype = stored_dtype(value.dtype)
    slot = b.slot(dtype, size(formula))
    inner.lines.append(f"store {convert(inner, value, dtype)}, {inner.item(slot, loop.index.name)}")
    loop.close()
    loads = (f"load {b.vector_type(dtype)}, {b.item(slot, i)}" for i in range(size(formula)))
    values = (convert(b, b.emit(dtype, load, reads=slot), value.dtype) for load in loads)
    return from_elements(values, formula.shape)


def depth_of(*operands: Operand) -> int:
    return max((x.depth for x in operands if isinstance(x, Formula)), default=0)


def tabulate(
    b: Builder,
    shape: Sequence[int],
    element: Callable[[Builder, Place], Any],
    *sources: Operand,
    depth: int | None = None,
) -> Operand:
    """The array with these elements. It is unrolled if it is small, or if its `sources` are.

    A single lane has passes to gain from, so there only a small one is.
    """
    depth = depth_of(*sources) + MOVE if depth is None else depth
    formula = Formula(tuple(shape), element, depth)
    unrolls = b.view.parent is None and all(isinstance(x, np.ndarray) for x in sources)
    limit = UNROLL_LIMIT if unrolls else FEW
    return formula if size(formula) > limit else unrolled(b, formula)


def elementwise(b: Builder, function: Callable[..., Any], *operands: Operand) -> Operand:
    """`function` takes a builder and an element of each operand, broadcast as by NumPy."""

    def element(b: Builder, place: Place) -> Any:
        return function(b, *(element_at(b, x, _broadcast_from(place, x.shape)) for x in operands))

    shape = np.broadcast_shapes(*(x.shape for x in operands))
    return tabulate(b, shape, element, *operands, depth=depth_of(*operands) + 1)


def _broadcast_from(place: Place, shape: Shape) -> Place:
    trailing = place[len(place) - len(shape) :]
    return tuple(x if length > 1 else 0 for x, length in zip(trailing, shape, strict=True))


def written(b: Builder, x: Operand, place: Place, value: Any, wanted: Value) -> Operand:
    """`x` with one element replaced, where that is `wanted`."""
    index = places.as_value(b, places.flat_index(b, place, x.shape))
    write = ((b.select(wanted, index, b.constant(-1, index.dtype)), value),)
    if wanted.constant is None:
        b.program.optional_writes.add(write[0][0])
    if isinstance(x, np.ndarray):
        result = x.copy()
        spans = (
            range(n) if isinstance(i, Value) else [i] for i, n in zip(place, x.shape, strict=True)
        )
        for other in itertools.product(*spans):
            old = element_at(b, x, other)
            result[other] = _overlaid(b, old, *places.flattened(b, other, x.shape), write)
        return result
    if isinstance(x, Table):
        return replace(x, writes=x.writes + write)
    return Formula(
        x.shape,
        lambda b, at: _overlaid(b, element_at(b, x, at), *places.flattened(b, at, x.shape), write),
        x.depth + 1,
    )


def _overlaid(b: Builder, value: Any, start: Coordinate, offset: int, writes: Writes) -> Any:
    for index, new in writes:
        here = b.compare("eq", subtract(b, b.adopt(index), places.as_value(b, start)), offset)
        value = select(b, here, on_words(b.adopt, new), value)
    return value


def select_case(b: Builder, which: Operand, cases: Sequence[Operand]) -> Operand:
    if size(which) == 1 or (isinstance(which, Formula) and which.uniform):
        which = from_elements([element_at(b, which, (0,) * len(which.shape))], ())
    elif isinstance(which, np.ndarray) and len(set(which.flat)) == 1:
        which = from_elements(which.flat[:1], ())
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = elementwise(b, lambda b, value, n=number: b.compare("ge", value, n), which)
        tables = [x for x in (case, result) if isinstance(x, Table)]
        if not chosen.shape and len(tables) == 2 and tables[0].buffer is tables[1].buffer:
            result = _merged(b, element_at(b, chosen, ()), *(x.current() for x in tables))
        else:
            result = elementwise(b, select, chosen, case, result)
    return result


def _merged(b: Builder, condition: Value, x: Table, y: Table) -> Table:
    """Two versions of a table merge by their writes alone."""
    shared = 0
    while shared < len(x.writes) and x.writes[shared : shared + 1] == y.writes[shared : shared + 1]:
        shared += 1
    indices = dict.fromkeys(b.adopt(index) for index, _ in x.writes[shared:] + y.writes[shared:])
    flat = [replace(table, shape=(size(table),)) for table in (x, y)]
    merged = (
        (index, b.select(condition, *(t.element(b, (maximum(b, index, 0),)) for t in flat)))
        for index in indices
    )
    return replace(x, writes=(*x.writes[:shared], *merged))
