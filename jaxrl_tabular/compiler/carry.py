"""What a loop carries from one turn to the next."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from jaxrl_tabular.compiler import tables
from jaxrl_tabular.compiler.arrays import (
    FEW,
    Key,
    Operand,
    Table,
    dtype_of,
    from_elements,
    on_words,
    size,
    unrolled,
)
from jaxrl_tabular.compiler.ir import Builder, Value
from jaxrl_tabular.compiler.memory import Buffer
from jaxrl_tabular.compiler.places import Shape


def words_of(b: Builder, arrays: Iterable[Operand]) -> list[Value]:
    elements = (element for x in arrays for element in unrolled(b, x).flat)
    return [word for x in elements for word in (x.words if isinstance(x, Key) else [x])]


def filled(like: np.ndarray, words: Iterator[Value]) -> np.ndarray:
    return from_elements((on_words(lambda _: next(words), x) for x in like.flat), like.shape)


class Carry:
    """The small arrays as values, and the others in buffers that the loop owns."""

    def __init__(
        self,
        b: Builder,
        shapes: Sequence[Shape],
        small: dict[int, np.ndarray],
        buffers: dict[int, Buffer],
    ) -> None:
        self._outer, self._shapes, self._small, self._buffers = b, shapes, small, buffers
        self.initial = words_of(b, small.values())

    @classmethod
    def of(cls, b: Builder, operands: Sequence[Operand]) -> Self:
        """For an inner loop, which may change a table in place."""
        large = [i for i, x in enumerate(operands) if size(x) > FEW or tables.may_overwrite(b, x)]
        small = {i: unrolled(b, x) for i, x in enumerate(operands) if i not in large}
        types = {i: dtype_of(b, operands[i]) for i in large}
        large.sort(key=lambda i: tables.may_overwrite(b, operands[i]))  # Copies come first.
        buffers = {i: tables.claimed(b, operands[i], types[i]) for i in large}
        return cls(b, [x.shape for x in operands], small, buffers)

    def arrays(self, values: Iterable[Value]) -> list[Operand]:
        words = iter(values)
        return [
            filled(self._small[i], words) if i in self._small else Table.of(self._buffers[i], shape)
            for i, shape in enumerate(self._shapes)
        ]

    def enter(self, block: Builder) -> list[Value]:
        block.loop = block
        for buffer in self._buffers.values():
            buffer.owner = block
        return [block.declare(value.dtype) for value in self.initial]

    def leave(self, block: Builder, arrays: Sequence[Operand]) -> list[Value]:
        updated = words_of(block, (arrays[i] for i in self._small))
        tables.assign(block, [(arrays[i], buffer) for i, buffer in self._buffers.items()])
        for buffer in self._buffers.values():
            buffer.owner = self._outer.loop
        return updated
