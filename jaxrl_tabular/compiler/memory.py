"""Loads and stores at an address of each lane's own.

Hardware gathers are slow, and fetch one element. A lane's neighbouring elements, such as a row of
a table, come in one ordinary load instead, and a few shuffles turn the rows into vectors of lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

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


def store(b: Builder, buffer: Buffer, index: Value, value: Value) -> list[str]:
    """Instructions that must follow every load, since the builder takes loads to be pure."""
    elements = _lanes(b, convert(b, value, buffer.stored_dtype))
    addresses = _addresses(b, buffer, index)
    return [f"store {x}, {address}" for x, address in zip(elements, addresses, strict=True)]


def load_before_loop(b: Builder, buffer: Buffer, offset: int) -> Value:
    addresses, stored = _address_vector(b, buffer, offset), buffer.stored_dtype
    everywhere, type = b.constant(True, BOOL), b.vector_type(stored)
    gather = f"call {type} @llvm.masked.gather({addresses}, {everywhere}, {type} poison)"
    return convert(b, b.emit(stored, gather), buffer.dtype)


def store_after_loop(b: Builder, buffer: Buffer, offset: int, value: Value) -> str:
    value, addresses = convert(b, value, buffer.stored_dtype), _address_vector(b, buffer, offset)
    return f"call void @llvm.masked.scatter({value}, {addresses}, {b.constant(True, BOOL)})"


def _address_vector(b: Builder, buffer: Buffer, offset: int) -> Value:
    element, index = scalar_type(buffer.stored_dtype), add(b, buffer.origin, offset)
    instruction = f"getelementptr {element}, {buffer.pointer}, {index}"
    return b.emit(INDEX, instruction, type=f"<{b.width} x ptr>")


def _lanes(b: Builder, vector: Value) -> list[Value]:
    """Each lane as a scalar, by way of the stack, which beats extracting them from a register."""
    element = scalar_type(vector.dtype)
    if b.width == 1:
        return [b.emit(vector.dtype, f"extractelement {vector}, i32 0", vector, type=element)]
    slot = b.emit(INDEX, f"alloca {vector.type}, align 64 ; for {vector.name}", type="ptr")
    spill = f"getelementptr i8, {slot}, i64 0\nstore volatile {vector}, {slot}"
    filled = b.emit(INDEX, spill, vector, type="ptr")
    places = (
        b.emit(INDEX, f"getelementptr {element}, {filled}, i64 {lane}", filled, type="ptr")
        for lane in range(b.width)
    )
    return [
        b.emit(vector.dtype, f"load volatile {element}, {place}", vector, type=element)
        for place in places
    ]


def _addresses(b: Builder, buffer: Buffer, index: Value) -> list[Value]:
    element, addresses = scalar_type(buffer.stored_dtype), []
    for lane in _lanes(b, add(b, buffer.origin, index)):
        wide = b.emit(INDEX, f"zext {lane} to i64", lane, type="i64")
        instruction = f"getelementptr {element}, {buffer.pointer}, {wide}"
        addresses.append(b.emit(INDEX, instruction, wide, type="ptr"))
    return addresses


def _load_rows(b: Builder, buffer: Buffer, start: Value, offset: int, count: int) -> list[Value]:
    """`count` neighbouring elements, a power of two, for each lane."""
    dtype = buffer.stored_dtype
    element, rows = scalar_type(dtype), []
    row_type = f"<{count} x {element}>"
    for address in _addresses(b, buffer, start):
        place = b.emit(
            INDEX, f"getelementptr {element}, {address}, i64 {offset}", address, type="ptr"
        )
        instruction = f"load {row_type}, {place}, align {dtype.itemsize}"
        rows.append(b.emit(dtype, instruction, place, type=row_type, varying=buffer.writable))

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
