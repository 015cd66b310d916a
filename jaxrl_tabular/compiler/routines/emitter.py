"""The types of a routine's values, and the instructions of one of its functions."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl_tabular.compiler.routines import LANES, runtime

INT, FLOAT, BOOL = "i64", "double", "i1"
VECTOR = f"<{LANES} x double>"
_ELEMENTS = {"float64": "double", "float32": "float", "int32": "i32", "bool": "i8"}
_WIDENED = {"float": ("fpext", FLOAT), "i32": ("sext", INT), "i8": ("trunc", BOOL)}
_NARROWED = {"float": "fptrunc", "i32": "trunc", "i8": "zext"}
_FIELD = "field"

# A store into an array changes no record, and no array of another type.
_TAGS = {name: number for number, name in enumerate([*_ELEMENTS.values(), _FIELD], 10)}
_TAGS_OF = _TAGS | {VECTOR: _TAGS[FLOAT]}
ONCE, IN_VECTORS = "!1", "!1, !2, !3"  # Hints for loops. Unrolling would only slow the compiler.


def metadata(*, has_vectors: bool) -> str:
    return f"""
!0 = !{{!"memory"}}
!1 = !{{!"llvm.loop.unroll.disable"}}
!2 = !{{!"llvm.loop.vectorize.enable", i1 {has_vectors:d}}}
!3 = !{{!"llvm.loop.interleave.count", i32 {1 + has_vectors}}}
""" + "".join(
        f'!{n + 10} = !{{!"{name}", !0, i64 0}}\n!{n} = !{{!{n + 10}, !{n + 10}, i64 0}}\n'
        for name, n in _TAGS.items()
    )


@dataclass(frozen=True)
class ArrayType:
    element: Any

    @classmethod
    def of(cls, dtype: Any) -> "ArrayType":
        return cls(_ELEMENTS[np.dtype(dtype).name])

    def __str__(self) -> str:
        return "ptr"


@dataclass(frozen=True)
class RecordType:
    """Each field takes one word. Its types are those that it was made with."""

    cls: type
    fields: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        return "ptr"


@dataclass(frozen=True)
class Value:
    type: Any
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass(frozen=True)
class Place:
    """What can be assigned to: a variable, a field or an element."""

    address: str
    type: Any  # In memory
    tag: str = ""


def constant(number: Any) -> Value:
    if isinstance(number, bool):
        return Value(BOOL, str(number).lower())
    if isinstance(number, int):
        return Value(INT, str(number))
    return Value(FLOAT, "0x" + struct.pack(">d", number).hex())


class Emitter:
    """Variables live on the stack, from where LLVM moves them into registers."""

    def __init__(self) -> None:
        self._numbers, self._slots, self.lines = itertools.count(), list[str](), list[str]()
        self.may_fail = False
        self.vectors = 0  # How many instructions have given one

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def emit(self, type: Any, instruction: str) -> Value:
        value = Value(type, f"%v{next(self._numbers)}")
        self.lines.append(f"{value.name} = {instruction}")
        self.vectors += type == VECTOR
        return value

    def jump(self, label: str, *, then: str | None = None, hint: str = "") -> None:
        """What follows is the block `then`, or else one that nothing reaches."""
        self.lines += [f"br label %{label}{hint}", f"{then or self.label()}:"]

    def branch(self, condition: Value, otherwise: str) -> None:
        label = self.label()
        self.lines += [f"br {self.converted(condition, BOOL)}, label %{label}, label %{otherwise}"]
        self.lines += [f"{label}:"]

    def unless_failed(self) -> None:
        """Leave the function if memory ran out, or the user interrupted."""
        self.may_fail = True
        self.branch(self.emit(BOOL, f"icmp eq {self.context(runtime.FAILED, INT)}, 0"), "failed")

    def context(self, number: int, type: Any) -> Value:
        return self.load(Place(self.emit("ptr", runtime.field(number)).name, type))

    def slot(self, type: Any, count: int = 1) -> Place:
        address = f"%v{next(self._numbers)}"
        self._slots.append(f"{address} = alloca {type}, i32 {count}")
        return Place(address, type)

    def converted(self, value: Value, type: Any) -> Value:
        if value.type == type:
            return value
        if type == VECTOR:
            first = self.emit(
                type, f"insertelement {type} poison, {self.converted(value, FLOAT)}, i32 0"
            )
            return self.emit(
                type, f"shufflevector {first}, {first}, <{LANES} x i32> zeroinitializer"
            )
        if (value.type, type) == (VECTOR, BOOL):
            marks = self.emit(f"<{LANES} x i1>", f"fcmp une {value}, zeroinitializer")
            return self.emit(BOOL, f"call i1 @llvm.vector.reduce.or({marks})")
        if cast := {(INT, FLOAT): "sitofp", (BOOL, FLOAT): "uitofp", (BOOL, INT): "zext"}.get(
            (value.type, type)
        ):
            return self.emit(type, f"{cast} {value} to {type}")
        raise TypeError(f"expected {type!r}, not {value.type!r}")

    def load(self, place: Place) -> Value:
        value = self.emit(place.type, f"load {place.type}, ptr {place.address}{place.tag}")
        if place.type not in _WIDENED:
            return value
        cast, wide = _WIDENED[place.type]
        return self.emit(wide, f"{cast} {value} to {wide}")

    def store(self, place: Place, value: Value) -> None:
        if place.type in _WIDENED:
            wide = self.converted(value, _WIDENED[place.type][1])
            value = self.emit(place.type, f"{_NARROWED[place.type]} {wide} to {place.type}")
        self.lines += [f"store {self.converted(value, place.type)}, ptr {place.address}{place.tag}"]

    def element(self, array: Value, index: Value) -> Place:
        type, index = array.type.element, self.converted(index, INT)
        address = self.emit("ptr", f"getelementptr inbounds {type}, {array}, {index}")
        return Place(address.name, type, f", !tbaa !{_TAGS_OF.get(type, _TAGS[_FIELD])}")

    def column(self, type: Any, array: Value, rows: Value, length: Value) -> Value:
        found = self.converted(constant(0.0), type)
        for lane in range(LANES if type == VECTOR else 1):
            row = self.load(self.element(rows, constant(lane)))
            item = self.load(self.element(array, self.emit(INT, f"mul {row}, {length.name}")))
            found = (
                self.emit(type, f"insertelement {found}, {item}, i32 {lane}")
                if type == VECTOR
                else item
            )
        return found

    def word(self, address: str, number: int, type: Any) -> Place:
        address = self.emit("ptr", f"getelementptr inbounds i64, ptr {address}, i64 {number}").name
        return Place(address, type, f", !tbaa !{_TAGS[_FIELD]}")

    def field(self, record: Value, name: str) -> Place:
        types = dict(record.type.fields)
        return self.word(record.name, list(types).index(name), types[name])

    def allocated(self, type: Any, size: Value) -> Value:
        address = self.emit(type, f"call ptr @allocate(ptr %context, {size})")
        self.unless_failed()
        return address

    def record(self, cls: type, fields: dict[str, Value]) -> Value:
        type = RecordType(cls, tuple((name, value.type) for name, value in fields.items()))
        record = self.allocated(type, constant(8 * len(fields)))
        for name, value in fields.items():
            self.store(self.field(record, name), value)
        return record

    def definition(self, name: str, parameters: Sequence[Any], result: str, hint: str = "") -> str:
        listed = ", ".join(map(str, ["ptr %context", *parameters]))
        nothing = "ret void" if result == "void" else f"ret {result} undef"
        header = f"define internal {result} @{name}({listed}) {hint} #1 {{"
        return "\n".join(
            [header, *self._slots, *self.lines, "br label %failed", f"failed: {nothing}", "}"]
        )
