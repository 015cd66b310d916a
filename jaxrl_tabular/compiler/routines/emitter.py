"""The instructions of one function of a routine."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxrl_tabular.compiler.routines import LANES, runtime
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    BYTES,
    ELEMENTS,
    FLOAT,
    INT,
    VECTOR,
    ArrayType,
    Place,
    RecordType,
    Refused,
    Value,
    constant,
    described,
    element_of,
    fields_of,
)

_WIDENED = {"float": ("fpext", FLOAT), "i32": ("sext", INT), "i8": ("trunc", BOOL)}
_NARROWED = {"float": "fptrunc", "i32": "trunc", "i8": "zext"}
_CASTS = {(INT, FLOAT): "sitofp", (BOOL, FLOAT): "uitofp", (BOOL, INT): "zext"}
_FIELD = "field"

# A store into an array changes no record, and no array of another type.
_TAGS = {name: number for number, name in enumerate([*ELEMENTS.values(), _FIELD], 10)}
_TAGS_OF = _TAGS | {VECTOR: _TAGS[FLOAT]}
ONCE, IN_VECTORS = "!1", "!1, !2, !3"  # Hints for loops. Unrolling would only slow the compiler.
IN_ONE_VECTOR = {16: "!1, !2, !4, !5", 4: "!1, !2, !4, !6"}  # For loops with so many turns
SELDOM = ", !prof !7"  # A hint for a branch


def metadata(*, has_vectors: bool) -> str:
    return f"""
!0 = !{{!"memory"}}
!1 = !{{!"llvm.loop.unroll.disable"}}
!2 = !{{!"llvm.loop.vectorize.enable", i1 {str(has_vectors).lower()}}}
!3 = !{{!"llvm.loop.interleave.count", i32 {2 if has_vectors else 1}}}
!4 = !{{!"llvm.loop.interleave.count", i32 1}}
!5 = !{{!"llvm.loop.vectorize.width", i32 {16 if has_vectors else 1}}}
!6 = !{{!"llvm.loop.vectorize.width", i32 {4 if has_vectors else 1}}}
!7 = !{{!"branch_weights", i32 1, i32 100}}
""" + "".join(
        f'!{n + 10} = !{{!"{name}", !0, i64 0}}\n!{n} = !{{!{n + 10}, !{n + 10}, i64 0}}\n'
        for name, n in _TAGS.items()
    )


class Emitter:
    """Variables live on the stack, from where LLVM moves them into registers."""

    word_bytes = 8  # Room for any value but lanes

    def __init__(self) -> None:
        self._numbers, self._slots, self.lines = itertools.count(), list[str](), list[str]()
        self.may_fail = False
        self.is_reachable = True  # Whether any path leads to the next instruction
        self._reached: set[str] = set()  # The labels that a path leads to
        self.vectors = 0  # How many instructions have given one
        self.has_blocks = False  # Of an unordered loop, here or in a function that is inlined
        self.is_in_vectors = False  # Whether LLVM is asked to vectorise the innermost loop
        self.source = ""  # The file and line that are being translated

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def emit(self, type: Any, instruction: str) -> Value:
        value = Value(type, f"%v{next(self._numbers)}")
        self.lines.append(f"{value.name} = {instruction}")
        if type == VECTOR:
            self.vectors += 1
        return value

    def jump(self, label: str, *, then: str | None = None, hint: str = "") -> None:
        """What follows is the block `then`, or else one that nothing reaches."""
        self.lines += [f"br label %{label}{hint}", f"{then or self.label()}:"]
        if self.is_reachable:
            self._reached.add(label)
        self.is_reachable = then in self._reached

    def branch(self, condition: Value, otherwise: str, hint: str = "") -> None:
        label = self.label()
        self.lines += [f"br {condition}, label %{label}, label %{otherwise}{hint}", f"{label}:"]
        if self.is_reachable and condition.constant is not True:
            self._reached.add(otherwise)

    def leave(self, result: Value | None) -> None:
        self.lines += [f"ret {result or 'void'}", f"{self.label()}:"]
        self.is_reachable = False

    def unless_failed(self) -> None:
        """Leave the function if memory ran out, or the user interrupted."""
        self.may_fail = True
        self.branch(self.emit(BOOL, f"icmp eq {self.context(runtime.FAILED, INT)}, 0"), "failed")

    def after_call(self, *, may_fail: bool) -> None:
        if may_fail:
            self.unless_failed()

    def require(self, test: str, error: type[Exception], message: str, *numbers: Value) -> None:
        """The instruction `test` must give true. Only a `CheckedEmitter` sees to that."""

    def context(self, number: int, type: Any) -> Value:
        return self.load(Place(self.emit("ptr", runtime.field(number)).name, type))

    def slot(self, type: Any, count: int = 1) -> Place:
        address = f"%v{next(self._numbers)}"
        self._slots.append(f"{address} = alloca {type}, i32 {count}")
        return Place(address, type)

    def words(self, count: int) -> str:
        """The address of room on the stack."""
        return self.slot(INT, count * self.word_bytes // 8).address

    def variable(self, name: str, type: Any) -> Place:
        return self.slot(type)

    def truth(self, value: Value) -> Value:
        if value.type == BOOL:
            return value
        if value.type == INT:
            return self.emit(BOOL, f"icmp ne {value}, 0")
        if value.type == FLOAT:
            return self.emit(BOOL, f"fcmp une {value}, 0.0")
        if value.type == VECTOR:
            marks = self.emit(f"<{LANES} x i1>", f"fcmp une {value}, zeroinitializer")
            return self.emit(BOOL, f"call i1 @llvm.vector.reduce.or({marks})")
        raise Refused(f"{described(value.type)} is neither true nor false")

    def converted(self, value: Value, type: Any) -> Value:
        """The same number in a type that is at least as wide."""
        if value.type == type:
            return value
        if type == VECTOR and value.type in (BOOL, INT, FLOAT):
            first = self.emit(
                type, f"insertelement {type} poison, {self.converted(value, FLOAT)}, i32 0"
            )
            return self.emit(
                type, f"shufflevector {first}, {first}, <{LANES} x i32> zeroinitializer"
            )
        if (value.type, type) not in _CASTS:
            raise Refused(f"expected {described(type)}, not {described(value.type)}")
        return self.emit(type, f"{_CASTS[value.type, type]} {value} to {type}")

    def integer(self, operation: str, x: Value, y: Value) -> Value:
        """`operation` is add, sub or mul."""
        return self.emit(INT, f"{operation} nsw {x}, {y.name}")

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

    def array(self, element: Any, address: Value, length: Value) -> Value:
        return Value(ArrayType(element), address.name)

    def read_only(self, array: Value) -> Value:
        return array

    def element(self, array: Value, index: Value) -> Place:
        type, index = element_of(array), self.converted(index, INT)
        address = self.emit("ptr", f"getelementptr inbounds {type}, {array}, {index}")
        return Place(address.name, type, f", !tbaa !{_TAGS_OF.get(type, _TAGS[_FIELD])}")

    def view(self, array: Value, start: Value) -> Value:
        """It may start beyond the end, as an empty slice does."""
        start = self.converted(start, INT)
        return self.emit(array.type, f"getelementptr {element_of(array)}, {array}, {start}")

    def flat(self, vectors: Value) -> Value:
        return Value(ArrayType(FLOAT), vectors.name)

    def floats_in(self, words: Value) -> Value:
        return Value(ArrayType(FLOAT), words.name)

    def word(self, address: str, number: int, type: Any) -> Place:
        if type == VECTOR:
            raise Refused("lanes do not fit in a field, but an array of them does")
        offset = number * self.word_bytes
        address = self.emit("ptr", f"getelementptr inbounds i8, ptr {address}, i64 {offset}").name
        return Place(address, type, f", !tbaa !{_TAGS[_FIELD]}")

    def field(self, record: Value, name: str) -> Place:
        if name not in (types := fields_of(record)):
            raise Refused(f"{record.type.cls.__name__} has no field {name}")
        return self.word(record.name, list(types).index(name), types[name])

    def bytes_of(self, element: Any, count: Value) -> Value:
        return self.emit(INT, f"mul {count}, {BYTES.get(element, self.word_bytes)}")

    def allocated(self, size: Value) -> Value:
        address = self.emit("ptr", f"call ptr @allocate(ptr %context, {size})")
        self.unless_failed()
        return address

    def new_array(self, element: Any, count: Value) -> Value:
        return self.unset_array(element, self.allocated(self.bytes_of(element, count)), count)

    def unset_array(self, element: Any, address: Value, length: Value) -> Value:
        return self.array(element, address, length)

    def record(self, cls: type, fields: dict[str, Value]) -> Value:
        type = RecordType(cls, tuple((name, value.type) for name, value in fields.items()))
        record = Value(type, self.allocated(constant(self.word_bytes * len(fields))).name)
        for name, value in fields.items():
            self.store(self.field(record, name), value)
        return record

    def marks(self) -> str:
        """How much memory is in use, for `release` to go back to."""
        return ", ".join(str(self.context(*mark)) for mark in runtime.MARKS)

    def release(self, marks: str) -> None:
        self.lines.append(f"call void @release(ptr %context, {marks})")

    def spend(self, work: Value) -> None:
        self.lines.append(f"call void @spend(ptr %context, {self.converted(work, INT)})")
        self.unless_failed()

    def definition(self, name: str, parameters: Sequence[Any], result: str, hint: str = "") -> str:
        listed = ", ".join(map(str, ["ptr %context", *parameters]))
        nothing = "ret void" if result == "void" else f"ret {result} undef"
        header = f"define internal {result} @{name}({listed}) {hint} #1 {{"
        return "\n".join(
            [header, *self._slots, *self.lines, "br label %failed", f"failed: {nothing}", "}"]
        )
