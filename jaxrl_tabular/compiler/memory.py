"""Loads and stores at an address of each lane's own.

A gather fetches one element, slowly. So a lane's neighbouring elements, such as a row of a table,
come in one ordinary load, and a few shuffles turn the rows into vectors of lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxrl_tabular.compiler.ir import BOOL, INDEX, Builder, Value, scalar_type
from jaxrl_tabular.compiler.scalars import add, convert

_ROW_BYTES = 16  # Shuffles within 128 bits are the cheap ones.


@dataclass(frozen=True)
class Buffer:
    """An argument of the kernel. Each lane has an array in it, which starts at its `origin`."""

    dtype: np.dtype
    pointer: Value
    origin: Value
    writable: bool

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.dtype == BOOL else self.dtype


def argument(b: Builder, position: int, dtype: np.dtype, *, writable: bool) -> Buffer:
    """Entry `position` of the kernel's lists `%pointers` and `%origins`."""
    slot = b.emit(INDEX, f"getelementptr ptr, ptr %pointers, i64 {position}", type="ptr")
    pointer = b.emit(INDEX, f"load ptr, {slot}", type="ptr")
    slot = b.emit(INDEX, f"getelementptr i32, ptr %origins, i64 {position * b.width}", type="ptr")
    origin = b.emit(INDEX, f"load {b.vector_type(INDEX)}, {slot}, align 4")
    return Buffer(dtype, pointer, origin, writable)


def embedded(b: Builder, array: np.ndarray) -> Buffer:
    """A constant that is stored in the machine code, and shared by all lanes."""
    name, content = f"@constant{len(b.globals)}", array.tobytes()
    escaped = "\\" + content.hex("\\")
    b.globals.append(f'{name} = private constant [{len(content)} x i8] c"{escaped}", align 8')
    return Buffer(array.dtype, Value(INDEX, "ptr", name, True), b.constant(0, INDEX), False)


def load(b: Builder, buffer: Buffer, start: Value, offsets: Sequence[int]) -> list[Value]:
    """The elements at `start` plus each of the increasing `offsets`."""
    stored, values = buffer.stored_dtype, list[Value]()
    while len(values) < len(offsets):
        first, count = len(values), min(_ROW_BYTES // stored.itemsize, b.width)
        while list(offsets[first : first + count]) != [offsets[first] + i for i in range(count)]:
            count //= 2
        values += _load_rows(b, buffer, start, offsets[first], count)
    return [convert(b, value, buffer.dtype) for value in values]


def load_initial(b: Builder, buffer: Buffer, offset: int) -> Value:
    """An element as it is before the loop."""
    unchanged = replace(buffer, writable=False)
    return load(b, unchanged, b.constant(0, INDEX), [offset])[0]


def store(b: Builder, buffer: Buffer, index: Value, value: Value) -> str:
    """An instruction that must follow every load, since the builder takes loads to be pure."""
    value, addresses = convert(b, value, buffer.stored_dtype), _addresses(b, buffer, index)
    return f"call void @llvm.masked.scatter({value}, {addresses}, {b.constant(True, BOOL)})"


def _addresses(b: Builder, buffer: Buffer, index: Value) -> Value:
    element, index = scalar_type(buffer.stored_dtype), add(b, buffer.origin, index)
    instruction = f"getelementptr {element}, {buffer.pointer}, {index}"
    return b.emit(INDEX, instruction, index, type=f"<{b.width} x ptr>")


def _gather(b: Builder, buffer: Buffer, index: Value) -> Value:
    addresses, type = _addresses(b, buffer, index), b.vector_type(buffer.stored_dtype)
    call = f"call {type} @llvm.masked.gather({addresses}, {b.constant(True, BOOL)}, {type} poison)"
    return b.emit(buffer.stored_dtype, call, addresses, varying=buffer.writable)


def _load_rows(b: Builder, buffer: Buffer, start: Value, offset: int, count: int) -> list[Value]:
    """`count` neighbouring elements, a power of two, for each lane."""
    if count == 1:
        return [_gather(b, buffer, add(b, start, offset))]
    dtype, starts = buffer.stored_dtype, add(b, buffer.origin, start)
    element, rows = scalar_type(dtype), []
    row_type = f"<{count} x {element}>"
    for number in range(b.width):
        index = b.emit(INDEX, f"extractelement {starts}, i32 {number}", starts, type="i32")
        index = b.emit(INDEX, f"zext {index} to i64", index, type="i64")
        place = f"getelementptr [1 x {element}], {buffer.pointer}, {index}, i64 {offset}"
        address = b.emit(INDEX, place, index, type="ptr")
        instruction = f"load {row_type}, {address}, align {dtype.itemsize}"
        rows.append(b.emit(dtype, instruction, address, type=row_type, varying=buffer.writable))

    # Each group of `count` lanes now forms a square, which log2(count) zips transpose.
    vectors = [_concatenate(b, rows[i::count], count) for i in range(count)]
    lane, half = np.arange(b.width), count // 2
    zipped = lane // count * count + lane % count // 2 + lane % 2 * b.width
    for _ in range(count.bit_length() - 1):
        vectors = [
            _shuffle(b, vectors[i], vectors[i + half], zipped + part)
            for i in range(half)
            for part in (0, half)
        ]
    return vectors


def _concatenate(b: Builder, parts: list[Value], length: int) -> Value:
    while len(parts) > 1:
        length *= 2
        pairs = zip(parts[0::2], parts[1::2], strict=True)
        parts = [_shuffle(b, x, y, np.arange(length)) for x, y in pairs]
    return parts[0]


def _shuffle(b: Builder, x: Value, y: Value, picks: np.ndarray) -> Value:
    mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
    type = f"<{len(picks)} x {scalar_type(x.dtype)}>"
    return b.emit(x.dtype, f"shufflevector {x}, {y}, {mask}", x, y, type=type)
