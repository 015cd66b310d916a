"""Arithmetic and comparisons on numbers, which widen from bool to int, float and lanes."""

import ast
import operator

from jaxrl_tabular.compiler.routines import LANES
from jaxrl_tabular.compiler.routines.emitter import Emitter
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    FLOAT,
    INT,
    VECTOR,
    Refused,
    Value,
    constant,
    described,
)

_NUMBERS = BOOL, INT, FLOAT, VECTOR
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
        if x.type not in _NUMBERS:
            raise Refused(f"expected a number, not {described(x.type)}")
    widest = max(at_least, *(x.type for x in numbers), key=_NUMBERS.index)
    return [code.converted(x, widest) for x in numbers]


def arithmetic(code: Emitter, operation: ast.operator, x: Value, y: Value) -> Value:
    kind = type(operation)
    x, y = alike(code, x, y, at_least=FLOAT if kind is ast.Div else INT)
    if x.type == INT and kind in _ON_INTEGERS:
        if x.constant is None or y.constant is None:
            return code.integer(_ON_INTEGERS[kind], x, y)
        return constant(getattr(operator, _ON_INTEGERS[kind])(x.constant, y.constant))
    if x.type == INT and kind in (ast.FloorDiv, ast.Mod):
        quotient = _floor_quotient(code, x, y)
        if kind is ast.FloorDiv:
            return quotient
        return code.emit(INT, f"sub {x}, {code.emit(INT, f'mul {quotient}, {y.name}').name}")
    if x.type != INT and kind in _ON_FLOATS:
        return code.emit(x.type, f"{_ON_FLOATS[kind]} {x}, {y.name}")
    raise Refused(f"a routine cannot use {kind.__name__} on {described(x.type)}")


def _floor_quotient(code: Emitter, x: Value, y: Value) -> Value:
    """Python rounds down: for y > 0 > x, x // y is ~(~x // y). Known signs cost no instruction."""
    if y.constant == 0:
        raise Refused("division by 0")
    code.require(f"icmp ne {y}, 0", ZeroDivisionError, "{} is divided by 0", x)
    if y.constant is None or y.constant < 0:
        sign = code.emit(INT, f"or {code.emit(INT, f'ashr {y}, 63')}, 1")
        x, y = code.integer("mul", x, sign), code.integer("mul", y, sign)
    ones_if_negative = code.emit(INT, f"ashr {x}, 63")
    natural = code.emit(INT, f"xor {x}, {ones_if_negative.name}")
    quotient = code.emit(INT, f"udiv {natural}, {y.name}")
    return code.emit(INT, f"xor {quotient}, {ones_if_negative.name}")


def negated(code: Emitter, x: Value) -> Value:
    (x,) = alike(code, x)
    if x.constant is not None:
        return constant(-x.constant)
    if x.type == INT:
        return code.integer("sub", constant(0), x)
    return code.emit(x.type, f"fneg {x}")


def compared(code: Emitter, relation: ast.cmpop, x: Value, y: Value) -> Value:
    if type(relation) not in _COMPARISONS:
        raise Refused(f"a routine cannot use {type(relation).__name__}")
    on_integers, on_floats = _COMPARISONS[type(relation)]
    x, y = alike(code, x, y)
    if x.type == INT:
        return code.emit(BOOL, f"icmp {on_integers} {x}, {y.name}")
    if x.type == FLOAT:
        return code.emit(BOOL, f"fcmp {on_floats} {x}, {y.name}")
    holds = code.emit(f"<{LANES} x i1>", f"fcmp {on_floats} {x}, {y.name}")
    return code.emit(VECTOR, f"uitofp {holds} to {VECTOR}")
