"""The functions that a routine may call, and that become instructions rather than be translated.

Each takes the emitter, and then exactly the arguments that a routine may give it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from jaxrl_tabular.compiler import routines
from jaxrl_tabular.compiler.routines import LANES, runtime
from jaxrl_tabular.compiler.routines.emitter import Emitter
from jaxrl_tabular.compiler.routines.operators import alike, negated
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    FLOAT,
    INT,
    MASK,
    VECTOR,
    Refused,
    Value,
    constant,
    described,
    element_of,
    kind_of,
    lanes_of,
    shaped_as,
)

_BEATS = {"minimum": "olt", "maximum": "ogt"}


def _first_extreme(code: Emitter, beats: str, x: Value, y: Value) -> Value:
    """Of two zeros it gives the first. Telling them apart would take longer than all the rest."""
    marks = shaped_as(x.type, BOOL)
    wins = code.emit(marks, f"fcmp {beats} {y}, {x.name}")
    found = code.emit(x.type, f"select {wins}, {y}, {x}")
    is_nan = code.emit(marks, f"fcmp uno {y}, {y.name}")
    return code.emit(x.type, f"select {is_nan}, {y}, {found}")


def _extreme(
    on_integers: str, on_floats: str, code: Emitter, x: Value, y: Value, /, *more: Value
) -> Value:
    found, *others = alike(code, x, y, *more)
    for other in others:
        if kind_of(found.type) == INT:
            found = code.emit(
                found.type, f"call {found.type} @llvm.{on_integers}({found}, {other})"
            )
        elif code.is_in_vectors and found.type == FLOAT:
            # LLVM may reorder these, since they tell the zeros apart.
            found = code.emit(found.type, f"call {found.type} @llvm.{on_floats}({found}, {other})")
        else:
            found = _first_extreme(code, _BEATS[on_floats], found, other)
    return found


def _elementary(name: str, code: Emitter, x: Value, /) -> Value:
    (x,) = alike(code, x, at_least=FLOAT)
    return code.emit(x.type, f"call {x.type} @llvm.{name}({x})")


def _abs(code: Emitter, x: Value, /) -> Value:
    if kind_of(x.type) in (BOOL, INT):
        return _extreme("smax", "maximum", code, x, negated(code, x))
    return _elementary("fabs", code, x)


def _float(code: Emitter, x: Value, /) -> Value:
    return code.converted(x, shaped_as(x.type, FLOAT))


def _int(code: Emitter, x: Value, /) -> Value:
    whole = shaped_as(x.type, INT)
    if kind_of(x.type) != FLOAT:
        return code.converted(x, whole)
    if x.type == FLOAT:
        test = f"fcmp olt {_abs(code, x)}, {constant(2.0**63).name}"
        code.require(test, OverflowError, "the float is NaN, or too large for an int")
    return code.emit(whole, f"call {whole} @llvm.fptosi.sat({x})")


def _bool(code: Emitter, x: Value, /) -> Value:
    return code.truth(x)


def _array(element: Any, code: Emitter, /, count: Value) -> Value:
    return code.new_array(element, code.converted(count, INT))


def _own_array(element: str, code: Emitter, /, count: Value) -> Value:
    """In a batch, each lane has its own."""
    return _array(lanes_of(element) if code.mode.is_batch else element, code, count)


def _like(code: Emitter, /, example: Value, count: Value) -> Value:
    if kind_of(example.type) == INT:
        return _array(shaped_as(example.type, "i32"), code, count)
    if example.type == FLOAT:
        return _own_array(FLOAT, code, count)
    return _array(example.type, code, count)


def _anywhere(code: Emitter, /, condition: Value) -> Value:
    holds = code.truth(condition)
    return code.any_lane(code.both(holds, code.active())) if holds.type == MASK else holds


def _in_batch(code: Emitter, /) -> Value:
    return constant(code.mode.is_batch)


def _flat(code: Emitter, /, array: Value) -> Value:
    if element_of(array) not in (FLOAT, VECTOR):
        raise Refused(f"expected an array of lanes or of float64s, not {described(array.type)}")
    return code.flat(array) if element_of(array) == VECTOR else array


def _floats_in(code: Emitter, /, words: Value) -> Value:
    if element_of(words) != "i32":
        raise Refused(f"expected an array of int32s, not {described(words.type)}")
    return code.floats_in(words)


def _column(code: Emitter, /, example: Value, array: Value, rows: Value, length: Value) -> Value:
    def item(lane: int) -> Value:
        row = code.converted(code.load(code.element(rows, constant(lane))), INT)
        index = code.integer("mul", row, code.converted(length, INT))
        return code.converted(code.load(code.element(array, index)), FLOAT)

    if example.type == FLOAT:
        return item(0)
    if example.type != VECTOR:
        raise Refused(f"expected a float or lanes, not {described(example.type)}")
    found = code.converted(constant(0.0), VECTOR)
    for lane in range(LANES):
        found = code.emit(VECTOR, f"insertelement {found}, {item(lane)}, i32 {lane}")
    return found


def _spend(code: Emitter, /, work: Value) -> None:
    code.spend(work)


def _spent(code: Emitter, /) -> Value:
    return code.context(runtime.WORK, INT)


BUILT_INS: dict[Any, Callable[..., Value | None]] = {
    min: functools.partial(_extreme, "smin", "minimum"),
    max: functools.partial(_extreme, "smax", "maximum"),
    abs: _abs,
    float: _float,
    int: _int,
    bool: _bool,
    math.exp: functools.partial(_elementary, "exp"),
    math.log: functools.partial(_elementary, "log"),
    math.sqrt: functools.partial(_elementary, "sqrt"),
    routines.floats: functools.partial(_own_array, FLOAT),
    routines.ints: functools.partial(_array, "i32"),
    routines.flags: functools.partial(_own_array, "i8"),
    routines.own_ints: functools.partial(_own_array, "i32"),
    routines.lanes: functools.partial(_array, VECTOR),
    routines.like: _like,
    routines.flat: _flat,
    routines.floats_in: _floats_in,
    routines.column: _column,
    routines.anywhere: _anywhere,
    routines.in_batch: _in_batch,
    routines.spend: _spend,
    routines.spent: _spent,
}
