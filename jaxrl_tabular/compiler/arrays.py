"""The two forms of an array: unrolled into scalars, or left in memory as a table."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrl_tabular.compiler import memory
from jaxrl_tabular.compiler.ir import INDEX, Builder, Unsupported, Value
from jaxrl_tabular.compiler.scalars import subtract

UNROLL_LIMIT = 128


@dataclass(frozen=True)
class Key:
    """An element of an array of random keys."""

    words: tuple[Value, ...]


@dataclass(frozen=True)
class Table:
    """A buffer as it was when the iteration began, and the writes that this version adds.

    Memory changes only when the iteration ends. So every version of a table stays readable, as
    the jaxpr assumes, though nothing is copied.
    """

    buffer: memory.Buffer
    shape: tuple[int, ...]
    writes: tuple[tuple[Value, Value], ...] = ()  # Flat index and value, the oldest first

    def read(self, b: Builder, start: Value, offsets: Sequence[int]) -> list[Value]:
        values = memory.load(b, self.buffer, start, offsets)
        for index, written in self.writes:
            distance = subtract(b, index, start)
            values = [
                b.select(b.compare("eq", distance, offset), written, value)
                for offset, value in zip(offsets, values, strict=True)
            ]
        return values

    def write(self, writes: Iterable[tuple[Value, Value]]) -> "Table":
        table = replace(self, writes=(*self.writes, *writes))
        if len(table.writes) > UNROLL_LIMIT:
            raise Unsupported(f"more than {UNROLL_LIMIT} writes to one array in a step")
        return table


Operand = np.ndarray | Table


def require_small(shape: Sequence[int]) -> None:
    if math.prod(shape) > UNROLL_LIMIT:
        raise Unsupported(
            f"a whole array of shape {list(shape)}; the limit is {UNROLL_LIMIT} elements"
        )


def from_elements(elements: Iterable[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(elements, object).reshape(shape)


def constants(b: Builder, numbers: Any, dtype: np.dtype) -> Operand:
    numbers = np.asarray(numbers, dtype)
    if numbers.size > UNROLL_LIMIT:
        return Table(memory.embedded(b, numbers), numbers.shape)
    return from_elements((b.constant(number, dtype) for number in numbers.flat), numbers.shape)


def unrolled(b: Builder, operand: Operand) -> np.ndarray:
    require_small(operand.shape)
    if isinstance(operand, np.ndarray):
        return operand
    elements = operand.read(b, b.constant(0, INDEX), range(math.prod(operand.shape)))
    return from_elements(elements, operand.shape)


def elementwise(b: Builder, function: Callable[..., Any], *operands: Operand) -> np.ndarray:
    zipped = np.broadcast(*(unrolled(b, operand) for operand in operands))
    require_small(zipped.shape)
    return from_elements((function(*elements) for elements in zipped), zipped.shape)


def select_element(b: Builder, condition: Value, x: Any, y: Any) -> Any:
    if isinstance(x, Key):
        return Key(
            tuple(b.select(condition, *words) for words in zip(x.words, y.words, strict=True))
        )
    return b.select(condition, x, y)


def select(b: Builder, condition: np.ndarray, x: Operand, y: Operand) -> Operand:
    """`x` where the condition holds. Two versions of a table merge by their writes alone."""
    if (
        condition.size == 1
        and isinstance(x, Table)
        and isinstance(y, Table)
        and x.buffer == y.buffer
    ):
        shared = 0
        while (
            shared < len(x.writes)
            and x.writes[shared : shared + 1] == y.writes[shared : shared + 1]
        ):
            shared += 1
        indices = dict.fromkeys(index for index, _ in x.writes[shared:] + y.writes[shared:])
        return replace(x, writes=x.writes[:shared]).write(
            (index, b.select(condition.item(), *x.read(b, index, [0]), *y.read(b, index, [0])))
            for index in indices
        )
    return elementwise(b, lambda *elements: select_element(b, *elements), condition, x, y)


def select_case(b: Builder, which: Operand, cases: Sequence[Operand]) -> Operand:
    if isinstance(which, np.ndarray) and which.size > 1 and not any(which.strides):
        which = from_elements(which.flat[:1], ())  # One scalar, broadcast
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = elementwise(b, lambda value, n=number: b.compare("ge", value, n), which)
        result = select(b, chosen, case, result)
    return result
