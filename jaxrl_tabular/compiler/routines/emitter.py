"""The instructions of one function of a routine."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrl_tabular.compiler.routines import LANES, runtime
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    BYTES,
    ELEMENTS,
    FLOAT,
    INT,
    MASK,
    ArrayType,
    Place,
    RecordType,
    Refused,
    Value,
    constant,
    described,
    element_of,
    fields_of,
    has_lanes,
    in_every_lane,
    kind_of,
    lanes_of,
    shaped_as,
)

_WIDENED = {"float": ("fpext", FLOAT), "i32": ("sext", INT), "i8": ("trunc", BOOL)}
_NARROWED = {"float": "fptrunc", "i32": "trunc", "i8": "zext"}
_CASTS = {(INT, FLOAT): "sitofp", (BOOL, FLOAT): "uitofp", (BOOL, INT): "zext"}
_FIELD = "field"

# A store into an array changes no record, and no array of another type.
_TAGS = {name: number for number, name in enumerate([*ELEMENTS.values(), _FIELD], 10)}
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


class Mode(NamedTuple):
    """What code must know of the lanes that run it."""

    is_batch: bool = False  # Whether each lane is a call of its own, so that all floats have lanes
    protects: bool = False  # Whether some lanes may be waiting, whose numbers must not change

    def has_mask(self) -> bool:
        return self.is_batch or self.protects


class Emitter:
    """Variables live on the stack, from where LLVM moves them into registers."""

    word_bytes = 8  # Room for any value but numbers in lanes

    def __init__(self) -> None:
        self._numbers, self._slots, self.lines = itertools.count(), list[str](), list[str]()
        self.may_fail = False
        self.is_reachable = True  # Whether any path leads to the next instruction
        self._reached: set[str] = set()  # The labels that a path leads to
        self.vectors = 0  # How many instructions have given one
        self.has_blocks = False  # Of an unordered loop, here or in a function that is inlined
        self.is_in_vectors = False  # Whether LLVM is asked to vectorise the innermost loop
        self.source = ""  # The file and line that are being translated
        self.mode = Mode()
        self._active: Place | None = None

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def emit(self, type: Any, instruction: str) -> Value:
        value = Value(type, f"%v{next(self._numbers)}")
        self.lines.append(f"{value.name} = {instruction}")
        if has_lanes(type):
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

    def active_slot(self, first: Value | None = None) -> Place:
        """It holds the mask of the lanes that are running, which at first are all, or these."""
        if self._active is None:
            self._active = self.slot(MASK)
            self._slots.append(f"store {first or in_every_lane(True)}, ptr {self._active.address}")
        return self._active

    def active(self) -> Value:
        return self.load(self.active_slot())

    def any_lane(self, mask: Value) -> Value:
        return self.emit(BOOL, f"call i1 @llvm.vector.reduce.or({mask})")

    def both(self, x: Value, y: Value) -> Value:
        return self.emit(x.type, f"and {x}, {y.name}")

    def either(self, x: Value, y: Value) -> Value:
        return self.emit(x.type, f"or {x}, {y.name}")

    def opposite(self, x: Value) -> Value:
        if x.constant is not None:
            return constant(not x.constant)
        return self.emit(x.type, f"xor {x}, {'splat (i1 true)' if x.type == MASK else 'true'}")

    def selected(self, mask: Value, x: Value, y: Value) -> Value:
        return self.emit(x.type, f"select {mask}, {x}, {y}")

    def truth(self, value: Value) -> Value:
        kind, result = kind_of(value.type), shaped_as(value.type, BOOL)
        if kind == BOOL:
            return value
        if kind == INT:
            return self.emit(result, f"icmp ne {value}, zeroinitializer")
        if kind == FLOAT:
            return self.emit(result, f"fcmp une {value}, zeroinitializer")
        raise Refused(f"{described(value.type)} is neither true nor false")

    def converted(self, value: Value, type: Any) -> Value:
        """The same number in a type that is at least as wide."""
        if value.type == type:
            return value
        if has_lanes(type) and value.type in (BOOL, INT, FLOAT):
            one = self.converted(value, kind_of(type))
            if one.constant is not None:
                return in_every_lane(one.constant)
            first = self.emit(type, f"insertelement {type} poison, {one}, i32 0")
            return self.emit(
                type, f"shufflevector {first}, {first}, <{LANES} x i32> zeroinitializer"
            )
        cast = _CASTS.get((kind_of(value.type), kind_of(type)))
        if cast is None or has_lanes(value.type) != has_lanes(type):
            raise Refused(f"expected {described(type)}, not {described(value.type)}")
        return self.emit(type, f"{cast} {value} to {type}")

    def integer(self, operation: str, x: Value, y: Value) -> Value:
        """`operation` is add, sub or mul."""
        return self.emit(INT, f"{operation} nsw {x}, {y.name}")

    def _read(self, place: Place, kind: str = "") -> Value:
        if not place.parts:
            return self.emit(place.type, f"load {kind}{place.type}, ptr {place.address}{place.tag}")
        found = Value(place.type, "zeroinitializer")
        for lane, part in enumerate(place.parts):
            found = self.emit(place.type, f"insertelement {found}, {self._read(part)}, i32 {lane}")
        return found

    def load(self, place: Place) -> Value:
        value = self._read(place)
        if kind_of(place.type) not in _WIDENED:
            return value
        cast, kind = _WIDENED[kind_of(place.type)]
        wide = shaped_as(place.type, kind)
        return self.emit(wide, f"{cast} {value} to {wide}")

    def store(self, place: Place, value: Value, mask: Value | None = None) -> None:
        """With a `mask`, the other lanes keep what they have."""
        if (kind := kind_of(place.type)) in _WIDENED:
            wide = self.converted(value, shaped_as(place.type, _WIDENED[kind][1]))
            value = self.emit(place.type, f"{_NARROWED[kind]} {wide} to {place.type}")
        value = self.converted(value, place.type)
        if mask is not None:
            # If LLVM made a masked store of this, a load that follows would have to wait for it.
            value = self.selected(mask, value, self._read(place, "volatile " if place.tag else ""))
        if not place.parts:
            self.lines.append(f"store {value}, ptr {place.address}{place.tag}")
        for lane, part in enumerate(place.parts):
            one = self.emit(kind, f"extractelement {value}, i32 {lane}")
            self.lines.append(f"store {one}, ptr {part.address}{part.tag}")

    def array(self, element: Any, address: Value, length: Value) -> Value:
        return Value(ArrayType(element), address.name)

    def read_only(self, array: Value) -> Value:
        return array

    def element(self, array: Value, index: Value) -> Place:
        type, index = element_of(array), self.converted(index, INT)
        address = self.emit("ptr", f"getelementptr inbounds {type}, {array}, {index}")
        return Place(address.name, type, f", !tbaa !{_TAGS.get(kind_of(type), _TAGS[_FIELD])}")

    def element_of_each(self, array: Value, indices: Value) -> Place:
        """Each lane has its own index. An idle one, whose index may be anything, takes 0."""
        type = lanes_of(element_of(array))
        indices = self.converted(indices, lanes_of(INT))
        indices = self.selected(self.active(), indices, in_every_lane(0))
        if has_lanes(element_of(array)):
            numbers = ", ".join(f"i64 {lane}" for lane in range(LANES))
            firsts = self.emit(indices.type, f"mul {indices}, {in_every_lane(LANES).name}")
            array, indices = self.flat(array), self.emit(firsts.type, f"or {firsts}, <{numbers}>")
        each = (self.emit(INT, f"extractelement {indices}, i32 {lane}") for lane in range(LANES))
        return Place("", type, parts=tuple(self.element(array, index) for index in each))

    def view(self, array: Value, start: Value) -> Value:
        """It may start beyond the end, as an empty slice does."""
        start = self.converted(start, INT)
        return self.emit(array.type, f"getelementptr {element_of(array)}, {array}, {start}")

    def flat(self, vectors: Value) -> Value:
        return Value(ArrayType(kind_of(element_of(vectors))), vectors.name)

    def floats_in(self, words: Value) -> Value:
        return Value(ArrayType(FLOAT), words.name)

    def _bytes_of_field(self, type: Any) -> int:
        return BYTES[lanes_of(FLOAT)] if has_lanes(type) and type != MASK else self.word_bytes

    def _at(self, address: str, offset: int, type: Any) -> Place:
        address = self.emit("ptr", f"getelementptr inbounds i8, ptr {address}, i64 {offset}").name
        return Place(address, type, f", !tbaa !{_TAGS[_FIELD]}")

    def word(self, address: str, number: int, type: Any) -> Place:
        if has_lanes(type):
            raise Refused("threads cannot be given lanes, except in an array or a record")
        return self._at(address, number * self.word_bytes, type)

    def field(self, record: Value, name: str) -> Place:
        """The widest fields come first, so that they are aligned."""
        if name not in (types := fields_of(record)):
            raise Refused(f"{record.type.cls.__name__} has no field {name}")
        order = sorted(types, key=lambda x: self._bytes_of_field(types[x]), reverse=True)
        offset = sum(self._bytes_of_field(types[x]) for x in order[: order.index(name)])
        return self._at(record.name, offset, types[name])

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
        size = sum(self._bytes_of_field(value.type) for value in fields.values())
        record = Value(type, self.allocated(constant(size)).name)
        for name, value in fields.items():
            self.store(self.field(record, name), value)
        return record

    def marks(self) -> str:
        """How much memory is in use, for `release` to go back to."""
        return ", ".join(str(self.context(*mark)) for mark in runtime.MARKS)

    def release(self, marks: str) -> None:
        self.lines.append(f"call void @release(ptr %context, {marks})")

    def spend(self, work: Value) -> None:
        if has_lanes(work.type):
            works = self.converted(work, lanes_of(INT))
            works = self.selected(self.active(), works, in_every_lane(0))
            work = self.emit(INT, f"call i64 @llvm.vector.reduce.smax({works})")
        self.lines.append(f"call void @spend(ptr %context, {self.converted(work, INT)})")
        self.unless_failed()

    def definition(self, name: str, parameters: Sequence[Any], result: str, hint: str = "") -> str:
        listed = ", ".join(map(str, ["ptr %context", *parameters]))
        nothing = "ret void" if result == "void" else f"ret {result} undef"
        header = f"define internal {result} @{name}({listed}) {hint} #1 {{"
        return "\n".join(
            [header, *self._slots, *self.lines, "br label %failed", f"failed: {nothing}", "}"]
        )
