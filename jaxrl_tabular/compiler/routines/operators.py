"""Arithmetic and comparisons on numbers, which widen from bool to int and float, and to lanes."""

import ast
import operator

from jaxrl_tabular.compiler.routines.emitter import Emitter
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    FLOAT,
    INT,
    NUMBERS,
    Refused,
    Value,
    constant,
    described,
    has_lanes,
    kind_of,
    lanes_of,
    shaped_as,
)

_ON_INTEGERS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_ON_FLOATS = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_COMPARISONS = {  # For integers, and for floats
    ast.Eq: ("eq", "oeq"),
    ast.NotEq: ("ne", "une"),
    ast.Lt: ("slt", "olt"),
    ast.LtE: ("sle", "ole"),
    ast.Gt: ("sgt", "ogt"),
    ast.GtE: ("sge", "oge"),
}


def alike(code: Emitter, *numbers: Value, at_least: str = INT) -> list[Value]:
    """All in the widest of their types."""
    for x in numbers:
        if kind_of(x.type) not in NUMBERS:
            raise Refused(f"expected a number, not {described(x.type)}")
    widest = max(at_least, *(kind_of(x.type) for x in numbers), key=NUMBERS.index)
    if any(has_lanes(x.type) for x in numbers):
        widest = lanes_of(widest)
    return [code.converted(x, widest) for x in numbers]


def arithmetic(code: Emitter, operation: ast.operator, x: Value, y: Value) -> Value:
    kind = type(operation)
    x, y = alike(code, x, y, at_least=FLOAT if kind is ast.Div else INT)
    if x.type == INT and kind in _ON_INTEGERS:
        if x.constant is None or y.constant is None:
            return code.integer(_ON_INTEGERS[kind], x, y)
        return constant(getattr(operator, _ON_INTEGERS[kind])(x.constant, y.constant))
    if kind_of(x.type) == INT and kind in _ON_INTEGERS:  # Idle lanes may overflow.
        return code.emit(x.type, f"{_ON_INTEGERS[kind]} {x}, {y.name}")
    if kind_of(x.type) == INT and kind in (ast.FloorDiv, ast.Mod):
        quotient = _floor_quotient(code, x, y)
        if kind is ast.FloorDiv:
            return quotient
        return code.emit(x.type, f"sub {x}, {code.emit(x.type, f'mul {quotient}, {y.name}').name}")
    if kind_of(x.type) == FLOAT and kind in _ON_FLOATS:
        return code.emit(x.type, f"{_ON_FLOATS[kind]} {x}, {y.name}")
    raise Refused(f"a routine cannot use {kind.__name__} on {described(x.type)}")


def _floor_quotient(code: Emitter, x: Value, y: Value) -> Value:
    """Python rounds down: for y > 0 > x, x // y is ~(~x // y). Known signs cost no instruction."""
    if y.constant == 0:
        raise Refused("division by 0")
    type = x.type
    one, sign_bit = (code.converted(constant(n), type) for n in (1, 63))
    if has_lanes(type):  # An idle lane must not trap.
        y = code.selected(code.active(), y, one)
    else:
        code.require(f"icmp ne {y}, 0", ZeroDivisionError, "{} is divided by 0", x)
    if y.constant is None or y.constant < 0:
        sign = code.either(code.emit(type, f"ashr {y}, {sign_bit.name}"), one)
        x, y = (arithmetic(code, ast.Mult(), z, sign) for z in (x, y))
    ones_if_negative = code.emit(type, f"ashr {x}, {sign_bit.name}")
    natural = code.emit(type, f"xor {x}, {ones_if_negative.name}")
    quotient = code.emit(type, f"udiv {natural}, {y.name}")
    return code.emit(type, f"xor {quotient}, {ones_if_negative.name}")


def negated(code: Emitter, x: Value) -> Value:
    (x,) = alike(code, x)
    if x.constant is not None:
        return constant(-x.constant)
    if kind_of(x.type) == INT:
        return arithmetic(code, ast.Sub(), constant(0), x)
    return code.emit(x.type, f"fneg {x}")


def compared(code: Emitter, relation: ast.cmpop, x: Value, y: Value) -> Value:
    if type(relation) not in _COMPARISONS:
        raise Refused(f"a routine cannot use {type(relation).__name__}")
    on_integers, on_floats = _COMPARISONS[type(relation)]
    x, y = alike(code, x, y)
    test = f"icmp {on_integers}" if kind_of(x.type) == INT else f"fcmp {on_floats}"
    return code.emit(shaped_as(x.type, BOOL), f"{test} {x}, {y.name}")
