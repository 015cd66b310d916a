"""LLVM IR as text, for straight-line code in which every scalar is a vector of lanes."""

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
_NAME = re.compile(r"%v\d+")


class Unsupported(NotImplementedError, ValueError):
    """The compiler cannot lower this; the message names what."""


@dataclass(frozen=True)
class Value:
    """One scalar of the jaxpr, in every lane."""

    dtype: np.dtype
    type: str
    name: str
    invariant: bool  # The same in every iteration of the loop
    constant: Any = None

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def scalar_type(dtype: np.dtype) -> str:
    if dtype == BOOL:
        return "i1"
    if dtype.kind in "iu":
        return f"i{8 * dtype.itemsize}"
    if dtype in (np.float32, np.float64):
        return "float" if dtype == np.float32 else "double"
    raise Unsupported(f"values of type {dtype}")


class Builder:
    """Collects pure instructions. Each is kept once, and goes before the loop if it can."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.globals: list[str] = []
        self._known: dict[str, Value] = {}

    def definitions(self, uses: Iterable[str]) -> tuple[list[str], list[str]]:
        """The instructions that `uses` depend on: those before the loop, and those in it."""
        needed = {name for use in uses for name in _NAME.findall(use)}
        before, body = list[str](), list[str]()
        for instruction, value in reversed(self._known.items()):
            if value.name in needed:
                needed.update(_NAME.findall(instruction))
                (before if value.invariant else body).append(f"{value.name} = {instruction}")
        return before[::-1], body[::-1]

    def vector_type(self, dtype: np.dtype) -> str:
        return f"<{self.width} x {scalar_type(dtype)}>"

    def emit(
        self,
        dtype: np.dtype,
        instruction: str,
        *operands: Value,
        type: str | None = None,
        varying: bool = False,
    ) -> Value:
        """The result of a pure instruction, which is a vector of `dtype` unless `type` is given."""
        if instruction not in self._known:
            invariant = not varying and all(operand.invariant for operand in operands)
            name = f"%v{len(self._known)}"
            self._known[instruction] = Value(
                dtype, type or self.vector_type(dtype), name, invariant
            )
        return self._known[instruction]

    def constant(self, number: Any, dtype: np.dtype) -> Value:
        type, number = self.vector_type(dtype), np.asarray(number).astype(dtype)[()]
        if dtype.kind == "f":
            text = "0x" + struct.pack(">d", float(number)).hex()
        else:
            text = str(number).lower()
        return Value(dtype, type, f"splat ({scalar_type(dtype)} {text})", True, number)

    def binary(self, operation: str, x: Value, y: Any) -> Value:
        y = self._like(x, y)
        return self.emit(x.dtype, f"{operation} {x}, {y.name}", x, y)

    def compare(self, relation: str, x: Value, y: Any) -> Value:
        """`relation` is eq, ne, lt, le, gt or ge. As in JAX, only ne holds for a NaN."""
        y = self._like(x, y)
        if x.dtype.kind == "f":
            test = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        elif relation in ("eq", "ne"):
            test = f"icmp {relation}"
        else:
            test = f"icmp {'s' if x.dtype.kind == 'i' else 'u'}{relation}"
        return self.emit(BOOL, f"{test} {x}, {y.name}", x, y)

    def select(self, condition: Value, if_true: Any, if_false: Value) -> Value:
        if_true = self._like(if_false, if_true)
        if if_true == if_false:
            return if_false
        if condition.constant is not None:
            return if_true if condition.constant else if_false
        instruction = f"select {condition}, {if_true}, {if_false}"
        return self.emit(if_false.dtype, instruction, condition, if_true, if_false)

    def cast(self, operation: str, x: Value, dtype: np.dtype) -> Value:
        return self.emit(dtype, f"{operation} {x} to {self.vector_type(dtype)}", x)

    def intrinsic(self, name: str, x: Value, *others: Any, flags: str = "") -> Value:
        operands = [x, *(self._like(x, other) for other in others)]
        arguments = ", ".join(map(str, operands)) + flags
        return self.emit(x.dtype, f"call {x.type} @llvm.{name}({arguments})", *operands)

    def _like(self, x: Value, other: Any) -> Value:
        return other if isinstance(other, Value) else self.constant(other, x.dtype)
