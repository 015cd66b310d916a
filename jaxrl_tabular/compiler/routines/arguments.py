"""Wraps a routine in `@main`, which unpacks its arguments from a list of addresses."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxrl_tabular.compiler.loop import Loop
from jaxrl_tabular.compiler.routines import LANES, runtime
from jaxrl_tabular.compiler.routines.checked import CheckedEmitter, Site
from jaxrl_tabular.compiler.routines.emitter import Emitter, Mode
from jaxrl_tabular.compiler.routines.expressions import bound
from jaxrl_tabular.compiler.routines.module import Module
from jaxrl_tabular.compiler.routines.transposing import transposers
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    INT,
    MASK,
    Place,
    Value,
    constant,
    element_type,
    in_every_lane,
    kind_of,
    lanes_of,
)
from jaxrl_tabular.core.compiling import cached_on_disk

OUT_OF_MEMORY, LEFT_THE_BATCH = -1, -2


class Form(NamedTuple):
    """All that a routine's code depends on in one argument."""

    kind: Literal["number", "scalar", "array", "wanted", "record"]
    type: Any  # The class of a number or a record, or else a dtype
    names: tuple[str, ...] = ()  # Of a record's fields
    fields: tuple[Any, ...] = ()  # Their forms


@dataclass(frozen=True, kw_only=True)
class Main(Loop):
    """`@main` and all that it calls, which lack only a runtime.

    `%pointers` lists the integers, the given arrays, those to fill, and the status. The first
    integer is the least work of the call, or negative if the call is to do nothing. The integers
    end with each array's length, if it is checked or has lanes. If it is checked, a report precedes
    the status.
    """

    is_checked: bool
    sites: tuple[Site, ...] = field(repr=False, hash=False)


@cached_on_disk
def main_of(
    function: Any, forms: tuple[Form, ...], is_checked: bool, differ: tuple[bool, ...] | None = None
) -> Main:
    """For a batch, `differ` says of each given array whether the lanes have their own."""
    leaves = [leaf for form in forms for leaf in _leaves(form)]
    given = [leaf.type for leaf in leaves if leaf.kind in ("array", "scalar")]
    wanted = [leaf.type for leaf in leaves if leaf.kind == "wanted"]
    report = [np.int32] if is_checked else []
    dtypes = tuple(map(np.dtype, [np.int32, *given, *wanted, *report, np.int32]))
    module, numbers = Module(is_checked), len(leaves) - len(given) - len(wanted)

    def definition() -> str:
        code = module.emitter()
        code.source, code.mode = f"run({function.__qualname__})", Mode(is_batch=differ is not None)
        unpacking = _Unpacking(module, code, dtypes, len(given), numbers, differ)
        arguments = [
            unpacking.argument(form, is_read=(function, i) not in module.findings)
            for i, form in enumerate(forms)
        ]
        if differ is not None:
            for i in module.translated(function, bound(function, arguments, {}), code.mode).unread:
                module.findings.note((function, i))
        result, _ = module.call(code, function, arguments, {}, code.mode)
        if not (isinstance(result, Value) and kind_of(result.type) in (INT, BOOL)):
            raise TypeError(f"{function.__qualname__} must return a whole number to be run")
        unpacking.finish(result)
        return code.definition("main", ["ptr %pointers", "ptr %origins"], "void")

    if differ is not None:
        module.functions |= transposers()
    text, width = module.text(definition), 1 if differ is None else LANES
    sites = tuple(module.sites)
    return Main(text, width=width, dtypes=dtypes, scratch=(), is_checked=is_checked, sites=sites)


class _Unpacking:
    """Arrays go by their number in `%pointers`. In a batch, the routine gets copies with lanes."""

    def __init__(
        self,
        module: Module,
        code: Emitter,
        dtypes: Sequence[np.dtype],
        given: int,
        numbers: int,
        differ: Sequence[bool] | None,
    ) -> None:
        self._module, self._code, self._dtypes, self._differ = module, code, dtypes, differ
        self._inputs, self._outputs = itertools.count(1), itertools.count(1 + given)
        self._numbers, self._last_number, self._status = (
            itertools.count(1),
            numbers,
            len(dtypes) - 1,
        )
        self._filled: list[tuple[int, Value, Value]] = []  # With its number and its length
        if isinstance(code, CheckedEmitter):
            for lane in range(1 if differ is None else LANES):
                code.report_to(self._start(self._status - 1, lane))
        self._report_status(constant(OUT_OF_MEMORY if differ is None else LEFT_THE_BATCH))

    def _address(self, number: int) -> Value:
        place = self._code.emit("ptr", f"getelementptr ptr, ptr %pointers, i64 {number}")
        return self._code.emit("ptr", f"load ptr, {place}")

    def _origin(self, number: int, lane: int) -> Value:
        return self._code.emit(
            "ptr", f"getelementptr i32, ptr %origins, i64 {number * LANES + lane}"
        )

    def _start(self, number: int, lane: int) -> Value:
        code, address = self._code, self._address(number)
        if self._differ is None:
            return address
        origin = code.emit("i32", f"load i32, {self._origin(number, lane)}")
        return code.emit(
            "ptr", f"getelementptr {element_type(self._dtypes[number])}, {address}, {origin}"
        )

    def _integer(self, index: int) -> Value:
        array = self._code.array("i32", self._address(0), constant(index + 1))
        return self._code.load(self._code.element(array, constant(index)))

    def _length(self, number: int) -> Value:
        if self._differ is None and not isinstance(self._code, CheckedEmitter):
            return Value(INT, "undef")
        return self._integer(self._last_number + number)

    def _transpose(self, direction: str, number: int, room: Value, length: Value) -> None:
        size, origins = self._dtypes[number].itemsize, self._origin(number, 0)
        arguments = f"{self._address(number)}, {origins}, {room}, {length}"
        self._code.lines.append(f"call void @{direction}_lanes{size}({arguments})")

    def _given(self, length: Value | None, is_read: bool) -> Value:
        code, number = self._code, next(self._inputs)
        element, length = element_type(self._dtypes[number]), length or self._length(number)
        if self._differ is None or not self._differ[number - 1]:
            return code.read_only(code.array(element, self._address(number), length))
        room = code.allocated(code.bytes_of(lanes_of(element), length))
        if is_read:
            self._transpose("into", number, room, length)
        return code.read_only(code.array(lanes_of(element), room, length))

    def _wanted(self) -> Value:
        code, number = self._code, next(self._outputs)
        element, length = element_type(self._dtypes[number]), self._length(number)
        if self._differ is None:
            return code.unset_array(element, self._address(number), length)
        room = code.allocated(code.bytes_of(lanes_of(element), length))
        self._filled.append((number, room, length))
        return code.unset_array(lanes_of(element), room, length)

    def argument(self, form: Form, *, is_read: bool) -> Value:
        code = self._code
        if form.kind == "record":
            values = (self.argument(x, is_read=is_read) for x in form.fields)
            fields = zip(form.names, values, strict=True)
            return self._module.record(code, form.type, dict(fields))
        if form.kind == "number":
            number = self._integer(next(self._numbers))
            return code.truth(number) if form.type is bool else number
        if form.kind == "scalar":
            return code.load(code.element(self._given(constant(1), is_read), constant(0)))
        return self._given(None, is_read) if form.kind == "array" else self._wanted()

    def _report_status(self, status: Value) -> None:
        code = self._code
        if self._differ is None:
            return code.store(Place(self._address(self._status).name, "i32"), status)
        code.store(room := code.slot(lanes_of("i32")), status)
        return self._transpose("out_of", self._status, Value("ptr", room.address), constant(1))

    def finish(self, status: Value) -> None:
        code = self._code
        for number, room, length in self._filled:
            self._transpose("out_of", number, room, length)
        if self._differ is not None:
            left, status = code.context(runtime.LEFT, MASK), code.converted(status, lanes_of(INT))
            status = code.selected(left, in_every_lane(LEFT_THE_BATCH), status)
        self._report_status(status)


def _leaves(form: Form) -> Iterator[Form]:
    if form.kind == "record":
        for part in form.fields:
            yield from _leaves(part)
    else:
        yield form
