"""The checked mode, for tests: a routine stops at its first fault, and reports where that was.

A fault is an index or a length out of range, a store into a given array, an integer that overflows
or is divided by 0, or a variable or record that was never set. Memory that is fresh, or was freed
by `scratch`, holds NaN and negative numbers; only a block beyond the arena is freed as it is.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxrl_tabular.compiler.routines import LANES, runtime
from jaxrl_tabular.compiler.routines.emitter import Emitter
from jaxrl_tabular.compiler.routines.runtime import BLOCKS, FAILED, REPORT, USED, field
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    FLOAT,
    INT,
    ArrayType,
    Place,
    Value,
    constant,
    element_of,
    kind_of,
)

VARIABLE = "JAXRL_TABULAR_CHECKED"
_MOST_CALLS = 32  # That a report lists
_REPORT = np.dtype(
    [("numbers", np.int64, 2), ("depth", np.int32), ("sites", np.int32, _MOST_CALLS)]
)
REPORT_LENGTH = _REPORT.itemsize // 4  # In int32s, since JAX may lack wider integers
_POISON = 0xFF  # As every byte of a float it is NaN, and of an address or a length -1.
_INT_POISON = 0x80  # Far below the -1 that routines use as a mark

# One thread takes the ranges of `in_parallel` in turn, so the first fault is always the same one.
# There are two even for little work, so that small tests reach a range that starts above 0.
MODULE = f"""
%Report = type <{{i64, i64, i32, [{_MOST_CALLS} x i32]}}>

define internal void @fault(ptr %context, i32 %site, i64 %first, i64 %second) cold noinline {{
%report.at = {field(REPORT)}
%report = load ptr, ptr %report.at
%one = insertvalue %Report zeroinitializer, i64 %first, 0
%two = insertvalue %Report %one, i64 %second, 1
%three = insertvalue %Report %two, i32 1, 2
%whole = insertvalue %Report %three, i32 %site, 3, 0
store %Report %whole, ptr %report
%failed.at = {field(FAILED)}
store i64 1, ptr %failed.at
ret void
}}

define internal void @unwind(ptr %context, i32 %site) cold noinline {{
%report.at = {field(REPORT)}
%report = load ptr, ptr %report.at
%depth.at = getelementptr %Report, ptr %report, i32 0, i32 2
%depth = load i32, ptr %depth.at
%is.fault = icmp sgt i32 %depth, 0
%has.room = icmp slt i32 %depth, {_MOST_CALLS}
%is.listed = and i1 %is.fault, %has.room
br i1 %is.listed, label %list, label %end
list:
%site.at = getelementptr %Report, ptr %report, i32 0, i32 3, i32 %depth
store i32 %site, ptr %site.at
%deeper = add i32 %depth, 1
store i32 %deeper, ptr %depth.at
br label %end
end: ret void
}}

define internal void @poison_freed(ptr %context, ptr %free, ptr %kept, i64 %used) noinline {{
%top = load i64, ptr %context
%bottom = ptrtoint ptr %free to i64
%distance = sub i64 %top, %bottom
%last.at = {field(BLOCKS)}
%last = load ptr, ptr %last.at
%is.same.block = icmp eq ptr %last, %kept
%on.stack = select i1 %is.same.block, i64 %distance, i64 0
call void @llvm.memset(ptr %free, i8 {_POISON}, i64 %on.stack, i1 true)
%used.at = {field(USED)}
%used.now = load i64, ptr %used.at
%in.arena = sub i64 %used.now, %used
%start = call ptr @in_arena(ptr %context, i64 %used)
call void @llvm.memset(ptr %start, i8 {_POISON}, i64 %in.arena, i1 true)
ret void
}}

define internal double @share(ptr %context, ptr %function, ptr %arguments, i64 %count, i64 %work) {{
%half = sdiv i64 %count, 2
%middle = sub i64 %count, %half
%first = call double %function(ptr %context, ptr %arguments, i64 0, i64 %middle)
%failed.at = {field(FAILED)}
%failed = load i64, ptr %failed.at
%is.sound = icmp eq i64 %failed, 0
%has.more = icmp sgt i64 %half, 0
%goes.on = and i1 %is.sound, %has.more
br i1 %goes.on, label %rest, label %end
rest:
%second = call double %function(ptr %context, ptr %arguments, i64 %middle, i64 %count)
%largest = call double @llvm.maximum(double %first, double %second)
ret double %largest
end: ret double %first
}}

define internal void @dismiss(ptr %team) {{ ret void }}
"""


def is_on() -> bool:
    """A function that `jax.jit` has traced keeps the mode that it was traced in."""
    return os.environ.get(VARIABLE, "") not in ("", "0")


class Site(NamedTuple):
    """Where a routine can meet a fault, or else calls a function that can."""

    source: str
    error: type[Exception] = Exception
    message: str = ""  # With a {} for each of the report's numbers that it needs


def raise_first_fault(sites: Sequence[Site], reports: Any) -> None:
    """`reports` is [..., REPORT_LENGTH], with a row for each call of a batch."""
    for report in np.ascontiguousarray(reports).view(_REPORT).flat:
        if report["depth"] > 0:
            fault, *calls = (sites[number] for number in report["sites"][: report["depth"]])
            first = f"{fault.source}: {fault.message.format(*report['numbers'])}"
            raise fault.error("\n".join([first, *(f"  called from {x.source}" for x in calls)]))


@dataclass(frozen=True)
class _BoundedArrayType(ArrayType):
    def __str__(self) -> str:
        return "{ptr, i64, i1}"


class CheckedEmitter(Emitter):
    """An array carries its length and whether it is writable; a variable, whether it is set."""

    word_bytes = 24

    def __init__(self, sites: list[Site]) -> None:
        super().__init__()
        self._sites = sites  # Of the whole routine
        self._flags: dict[Place, tuple[str, Place]] = {}  # With the name of each variable
        self._arrays: dict[Place, Value] = {}  # That of each element

    def report_to(self, address: Value) -> None:
        self.lines.append(f"store %Report zeroinitializer, {address}")
        self.store(Place(self.emit("ptr", runtime.field(REPORT)).name, "ptr"), address)

    def _unless(self, test: str, handler: str, site: Site, *numbers: Value) -> None:
        passes, good, bad = self.emit(BOOL, test), self.label(), self.label()
        arguments = ", ".join(["ptr %context", f"i32 {len(self._sites)}", *map(str, numbers)])
        self._sites.append(site)
        self.lines += [f"br {passes}, label %{good}, label %{bad}", f"{bad}:"]
        self.lines += [f"call void @{handler}({arguments})", "br label %failed", f"{good}:"]

    def require(self, test: str, error: type[Exception], message: str, *numbers: Value) -> None:
        first, second, *_ = *numbers, constant(0), constant(0)
        self._unless(test, "fault", Site(self.source, error, message), first, second)

    def after_call(self, *, may_fail: bool) -> None:
        self.may_fail = self.may_fail or may_fail
        self._unless(f"icmp eq {self.context(FAILED, INT)}, 0", "unwind", Site(self.source))

    def variable(self, name: str, type: Any) -> Place:
        place, flag = self.slot(type), self.slot(BOOL)
        self._slots.append(f"store i1 false, ptr {flag.address}")
        self._flags[place] = name, flag
        return place

    def load(self, place: Place) -> Value:
        if place in self._flags:
            name, flag = self._flags[place]
            self.require(f"load i1, ptr {flag.address}", UnboundLocalError, f"{name} is not set")
        return super().load(place)

    def store(self, place: Place, value: Value, mask: Value | None = None) -> None:
        if place in self._flags:
            super().store(self._flags[place][1], constant(True))
        if place in self._arrays:
            test = f"extractvalue {self._arrays[place]}, 2"
            self.require(test, ValueError, "an array that was given to the routine is read-only")
        if place.type == "i32" and value.type == INT:
            shifted = self.emit(INT, f"add {value}, {2**31}")
            message = "{} does not fit in an int32"
            self.require(f"icmp ult {shifted}, {2**32}", OverflowError, message, value)
        super().store(place, value, mask)

    def converted(self, value: Value, type: Any) -> Value:
        if (value.type, type) == (INT, FLOAT) and value.constant is None:
            shifted = self.emit(INT, f"add {value}, {2**53}")
            message = "{} is too large to be exact as a float"
            self.require(f"icmp ule {shifted}, {2**54}", OverflowError, message, value)
        return super().converted(value, type)

    def integer(self, operation: str, x: Value, y: Value) -> Value:
        pair = "{i64, i1}"
        both = self.emit(pair, f"call {pair} @llvm.s{operation}.with.overflow({x}, {y})")
        overflows = self.emit(BOOL, f"extractvalue {both}, 1")
        message = "arithmetic on {} and {} overflows"
        self.require(f"xor {overflows}, true", OverflowError, message, x, y)
        return self.emit(INT, f"extractvalue {both}, 0")

    def array(self, element: Any, address: Value, length: Value) -> Value:
        type = _BoundedArrayType(element)
        started = self.emit(type, f"insertvalue {type} {{ptr null, i64 0, i1 true}}, {address}, 0")
        return self.emit(type, f"insertvalue {started}, {length}, 1")

    def read_only(self, array: Value) -> Value:
        return self.emit(array.type, f"insertvalue {array}, i1 false, 2")

    def _bare(self, array: Value) -> Value:
        return self.emit(ArrayType(element_of(array)), f"extractvalue {array}, 0")

    def _length(self, array: Value) -> Value:
        """It is negative in a view that starts beyond the end, and in poisoned memory."""
        length = self.emit(INT, f"extractvalue {array}, 1")
        return self.emit(INT, f"call i64 @llvm.smax({length}, i64 0)")

    def element(self, array: Value, index: Value) -> Place:
        index, length = self.converted(index, INT), self._length(array)
        message = "index {} is outside an array of length {}"
        self.require(f"icmp ult {index}, {length.name}", IndexError, message, index, length)
        place = super().element(self._bare(array), index)
        self._arrays[place] = array
        return place

    def view(self, array: Value, start: Value) -> Value:
        start = self.converted(start, INT)
        self.require(f"icmp sge {start}, 0", IndexError, "a view starts at {}", start)
        rest = self.emit(INT, f"sub {self._length(array)}, {start.name}")
        address = super().view(self._bare(array), start)
        moved = self.emit(array.type, f"insertvalue {array}, {address}, 0")
        return self.emit(array.type, f"insertvalue {moved}, {rest}, 1")

    def flat(self, vectors: Value) -> Value:
        length = self.emit(INT, f"mul {self._length(vectors)}, {LANES}")
        return self.array(kind_of(element_of(vectors)), self._bare(vectors), length)

    def floats_in(self, words: Value) -> Value:
        length = self.emit(INT, f"lshr {self._length(words)}, 1")
        return self.array(FLOAT, self._bare(words), length)

    def field(self, record: Value, name: str) -> Place:
        test = f"icmp ne {record}, inttoptr (i64 -1 to ptr)"
        self.require(test, IndexError, f"the record with the field {name} is not set, or was freed")
        return super().field(record, name)

    def new_array(self, element: Any, count: Value) -> Value:
        # With more elements, the count of bytes could overflow.
        test = f"icmp ule {count}, {2**56}"
        self.require(test, IndexError, "an array cannot have length {}", count)
        return super().new_array(element, count)

    def unset_array(self, element: Any, address: Value, length: Value) -> Value:
        poison = _INT_POISON if kind_of(element) == "i32" else _POISON
        size = self.bytes_of(element, length)
        self.lines.append(f"call void @llvm.memset({address}, i8 {poison}, {size}, i1 false)")
        return self.array(element, address, length)

    def release(self, marks: str) -> None:
        self.lines.append(f"call void @poison_freed(ptr %context, {marks})")
        super().release(marks)
