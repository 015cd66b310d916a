"""Translates the expressions of one function of a routine.

An expression gives a `Value`, or a tuple of them, or else something that is known while translating
and takes no instruction: a module, a class, a function, or None.
"""

import ast
import builtins
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from jaxrl_tabular.compiler import routines
from jaxrl_tabular.compiler.routines.built_ins import BUILT_INS
from jaxrl_tabular.compiler.routines.operators import alike, arithmetic, compared, negated
from jaxrl_tabular.compiler.routines.syntax import refusal
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    INT,
    Place,
    Refused,
    Value,
    as_value,
    constant,
    described,
    fields_of,
    with_constants,
)

if TYPE_CHECKING:
    from jaxrl_tabular.compiler.routines.translation import Module


@dataclass(frozen=True)
class _Method:
    function: FunctionType
    record: Value


@functools.cache
def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=False)


def bound(function: Any, arguments: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """The argument of each parameter, in order."""
    try:
        found = _signature(function).bind(*arguments, **named)
    except TypeError as error:
        raise Refused(f"the arguments do not fit: {error}") from None
    found.apply_defaults()
    return {name: with_constants(x) for name, x in found.arguments.items()}


class Expressions:
    """A method `_Name` translates the nodes of the class `ast.Name`. All others are refused."""

    def __init__(self, module: "Module", function: FunctionType) -> None:
        self._module, self._function, self._code = module, function, module.emitter()
        self._variables: dict[str, Any] = {}  # A `Place`, or a function that was passed in

    def _of(self, node: ast.expr | ast.stmt) -> Any:
        code, outer, kind = self._code, self._code.source, type(node).__name__
        code.source = f"{self._function.__code__.co_filename}:{node.lineno}"
        try:
            if not hasattr(self, f"_{kind}"):
                raise Refused(f"a routine cannot use {kind}")
            return with_constants(getattr(self, f"_{kind}")(node))
        except Refused as reason:
            raise refusal(self._function, node.lineno, reason) from None
        finally:
            code.source = outer

    def _value(self, node: ast.expr) -> Value:
        return as_value(self._of(node))

    def _index(self, node: ast.expr) -> Value:
        index = self._code.converted(self._value(node), INT)
        if index.constant is not None and index.constant < 0:
            raise Refused("an array does not know its length, so no index counts from its end")
        return index

    def _Constant(self, node: ast.Constant) -> Any:
        if not isinstance(node.value, int | float | None):
            raise Refused(f"a routine cannot use {type(node.value).__name__}")
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        if node.id in self._variables:
            found = self._variables[node.id]
            return self._code.load(found) if isinstance(found, Place) else found
        if node.id in self._function.__code__.co_varnames:
            raise Refused(f"{node.id} is read before it is set")
        for names in self._function.__globals__, vars(builtins):
            if node.id in names:
                return names[node.id]
        raise Refused(f"{node.id} is not defined")

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self._of(node.value)
        if isinstance(owner, ModuleType | type):
            if not hasattr(owner, node.attr):
                raise Refused(f"{owner.__name__} has no {node.attr}")
            return getattr(owner, node.attr)
        if node.attr in fields_of(as_value(owner)):
            return self._code.load(self._code.field(owner, node.attr))
        member = inspect.getattr_static(owner.type.cls, node.attr, None)
        if not isinstance(member, FunctionType):
            raise Refused(f"{owner.type.cls.__name__} has no field or plain method {node.attr}")
        return _Method(member, owner)

    def _Subscript(self, node: ast.Subscript) -> Any:
        code, whole, part = self._code, self._of(node.value), node.slice
        if isinstance(whole, tuple):
            index = code.converted(self._value(part), INT).constant
            if index is None or not -len(whole) <= index < len(whole):
                raise Refused("the index of a tuple must be a constant within it")
            return whole[index]
        if not isinstance(part, ast.Slice):
            return code.load(code.element(as_value(whole), self._index(part)))
        if part.lower is None or part.upper or part.step:
            raise Refused("the only slice is array[start:]")
        return code.view(as_value(whole), self._index(part.lower))

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(map(self._of, node.elts))

    def _BinOp(self, node: ast.BinOp) -> Value:
        return arithmetic(self._code, node.op, self._value(node.left), self._value(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self._code.emit(BOOL, f"xor {self._condition(node.operand)}, true")
        if isinstance(node.op, ast.USub):
            return negated(self._code, self._value(node.operand))
        if isinstance(node.op, ast.UAdd):
            return alike(self._code, self._value(node.operand))[0]
        raise Refused(f"a routine cannot use {type(node.op).__name__}")

    def _chosen(
        self, test: Value, first: Callable[[], Value], second: Callable[[], Value]
    ) -> Value:
        """Only one of the two is evaluated. The first decides the type."""
        code = self._code
        otherwise, end = code.label(), code.label()
        code.branch(test, otherwise)
        value = first()
        code.store(result := code.slot(value.type), value)
        code.jump(end, then=otherwise)
        code.store(result, second())
        code.jump(end, then=end)
        return code.load(result)

    def _IfExp(self, node: ast.IfExp) -> Value:
        test = self._condition(node.test)
        return self._chosen(test, lambda: self._value(node.body), lambda: self._value(node.orelse))

    def _Compare(self, node: ast.Compare) -> Value:
        def from_link(number: int, left: Value) -> Value:
            right = self._value(node.comparators[number])
            holds = compared(self._code, node.ops[number], left, right)
            if len(node.ops) > 1 and holds.type != BOOL:
                raise Refused("comparisons of lanes cannot be chained")
            if number + 1 == len(node.ops):
                return holds
            return self._chosen(
                holds, lambda: from_link(number + 1, right), lambda: constant(False)
            )

        return from_link(0, self._value(node.left))

    def _short_circuit(self, node: ast.BoolOp, truth: Callable[[ast.expr], Value]) -> Value:
        def from_operand(number: int) -> Value:
            holds = truth(node.values[number])
            if number + 1 == len(node.values):
                return holds
            if isinstance(node.op, ast.And):
                return self._chosen(
                    holds, lambda: from_operand(number + 1), lambda: constant(False)
                )
            return self._chosen(holds, lambda: constant(True), lambda: from_operand(number + 1))

        return from_operand(0)

    def _condition(self, node: ast.expr) -> Value:
        """Where only the truth of `and` and `or` matters, their operands may be any numbers."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, self._condition)
        return self._code.truth(self._value(node))

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        def boolean(operand: ast.expr) -> Value:
            if (value := self._value(operand)).type != BOOL:
                kind = described(value.type)
                raise Refused(f"outside a condition, `and` and `or` take bools, not {kind}")
            return value

        return self._short_circuit(node, boolean)

    def _Call(self, node: ast.Call) -> Any:
        code, function, arguments = self._code, self._of(node.func), [*map(self._of, node.args)]
        named = {x.arg: self._of(x.value) for x in node.keywords if x.arg}
        if len(named) < len(node.keywords):
            raise Refused("a routine cannot unpack keywords")
        if isinstance(function, _Method):
            arguments, function = [function.record, *arguments], function.function
        if function is routines.in_parallel:
            return self._module.in_parallel(code, *bound(function, arguments, named).values())
        if callable(function) and function in BUILT_INS:
            bound(BUILT_INS[function], [code, *arguments], named)
            values = {name: as_value(x) for name, x in named.items()}
            return BUILT_INS[function](code, *map(as_value, arguments), **values)
        if isinstance(function, type) and issubclass(function, routines.Record):
            fields = bound(function, arguments, named)
            return code.record(function, {name: as_value(x) for name, x in fields.items()})
        try:
            return self._module.call(code, function, arguments, named)
        except SyntaxError as error:
            error.add_note(f"called from {code.source}")
            raise
