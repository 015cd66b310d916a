"""Translates the expressions of one function of a routine.

An expression gives a `Value`, or a tuple of them, or else something that is known while translating
and takes no instruction: a module, a class, a function, or None.
"""

import ast
import builtins
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from jaxrl_tabular.compiler import routines
from jaxrl_tabular.compiler.routines.built_ins import BUILT_INS
from jaxrl_tabular.compiler.routines.emitter import Mode
from jaxrl_tabular.compiler.routines.masks import Masks
from jaxrl_tabular.compiler.routines.operators import alike, arithmetic, compared, negated
from jaxrl_tabular.compiler.routines.syntax import refusal
from jaxrl_tabular.compiler.routines.values import (
    BOOL,
    INT,
    MASK,
    Place,
    Refused,
    Value,
    as_value,
    constant,
    described,
    element_of,
    fields_of,
    has_lanes,
    kind_of,
    lanes_of,
    with_constants,
)

if TYPE_CHECKING:
    from jaxrl_tabular.compiler.routines.module import Module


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


def refuse_sharing() -> None:
    raise Refused("the lanes share this array, so they cannot set it each in its own way")


def _is_harmless(*nodes: ast.expr) -> bool:
    """Whether evaluating it for nothing can do no harm, and costs less than a branch."""
    risky = ast.Subscript | ast.Call | ast.FloorDiv | ast.Mod
    return not any(isinstance(x, risky) for node in nodes for x in ast.walk(node))


class Expressions:
    """A method `_Name` translates the nodes of the class `ast.Name`. All others are refused."""

    def __init__(self, module: "Module", function: FunctionType, mode: Mode) -> None:
        self._module, self._function, self._code = module, function, module.emitter()
        self._code.mode, self._end = mode, self._code.label()
        self._masks = Masks(self._code, self._end)
        self._read = set[str]()  # The variables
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

    def _natural(self, index: Value) -> Value:
        index = self._code.converted(index, INT)
        if index.constant is not None and index.constant < 0:
            raise Refused("an array does not know its length, so no index counts from its end")
        return index

    def _element(self, array: Value, node: ast.expr, *, to_set: bool = False) -> Place:
        index = self._value(node)
        if has_lanes(index.type):
            if to_set and not has_lanes(element_of(array)):
                refuse_sharing()
            return self._code.element_of_each(array, index)
        return self._code.element(array, self._natural(index))

    def _Constant(self, node: ast.Constant) -> Any:
        if not isinstance(node.value, int | float | None):
            raise Refused(f"a routine cannot use {type(node.value).__name__}")
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        if node.id in self._variables:
            found = self._variables[node.id]
            self._read.add(node.id)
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
            return code.load(self._element(as_value(whole), part))
        if part.lower is None or part.upper or part.step:
            raise Refused("the only slice is array[start:]")
        return code.view(as_value(whole), self._natural(self._value(part.lower)))

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(map(self._of, node.elts))

    def _BinOp(self, node: ast.BinOp) -> Value:
        return arithmetic(self._code, node.op, self._value(node.left), self._value(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self._code.opposite(self._condition(node.operand))
        if isinstance(node.op, ast.USub):
            return negated(self._code, self._value(node.operand))
        if isinstance(node.op, ast.UAdd):
            return alike(self._code, self._value(node.operand))[0]
        raise Refused(f"a routine cannot use {type(node.op).__name__}")

    def _chosen(
        self,
        test: Value,
        first: Callable[[], Value],
        second: Callable[[], Value],
        is_harmless: bool,
    ) -> Value:
        """Only one of the two is evaluated. The first decides the kind of number."""
        if test.constant is not None:
            return first() if test.constant else second()
        if test.type == MASK:
            return self._chosen_by_lane(test, first, second, is_harmless)
        code = self._code
        otherwise, end = code.label(), code.label()
        code.branch(test, otherwise)
        one = first()
        code.store(result := code.slot(one.type), one)
        code.jump(end, then=otherwise)
        other = second()
        if has_lanes(other.type) and not has_lanes(one.type):
            narrow, result, widened = result, code.slot(lanes_of(one.type)), code.label()
            code.store(result, other)
            code.jump(widened, then=end)
            other, end = code.load(narrow), widened
        code.store(result, other)
        code.jump(end, then=end)
        return code.load(result)

    def _chosen_by_lane(
        self,
        test: Value,
        first: Callable[[], Value],
        second: Callable[[], Value],
        is_harmless: bool,
    ) -> Value:
        code, results = self._code, list[Place]()

        def keep(way: Callable[[], Value]) -> None:
            value = way()
            results.append(code.slot(results[0].type if results else lanes_of(value.type)))
            code.store(results[-1], value)

        if is_harmless:
            keep(first)
            keep(second)
        else:
            ways = ((functools.partial(keep, way), frozenset[str]()) for way in (first, second))
            self._masks.both_ways(test, *ways)
        return code.selected(test, *map(code.load, results))

    def _IfExp(self, node: ast.IfExp) -> Value:
        ways = (functools.partial(self._value, x) for x in (node.body, node.orelse))
        test, is_harmless = self._condition(node.test), _is_harmless(node.body, node.orelse)
        return self._chosen(test, next(ways), next(ways), is_harmless)

    def _Compare(self, node: ast.Compare) -> Value:
        def from_link(number: int, left: Value) -> Value:
            right = self._value(node.comparators[number])
            holds = compared(self._code, node.ops[number], left, right)
            if number + 1 == len(node.ops):
                return holds
            return self._chosen(
                holds,
                lambda: from_link(number + 1, right),
                lambda: constant(False),
                _is_harmless(*node.comparators[number + 1 :]),
            )

        return from_link(0, self._value(node.left))

    def _short_circuit(self, node: ast.BoolOp, truth: Callable[[ast.expr], Value]) -> Value:
        def from_operand(number: int) -> Value:
            holds = truth(node.values[number])
            if number + 1 == len(node.values):
                return holds
            rest = functools.partial(from_operand, number + 1)
            is_harmless = _is_harmless(*node.values[number + 1 :])
            if isinstance(node.op, ast.And):
                return self._chosen(holds, rest, lambda: constant(False), is_harmless)
            return self._chosen(holds, lambda: constant(True), rest, is_harmless)

        return from_operand(0)

    def _condition(self, node: ast.expr) -> Value:
        """Where only the truth of `and` and `or` matters, their operands may be any numbers."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, self._condition)
        return self._code.truth(self._value(node))

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        def boolean(operand: ast.expr) -> Value:
            if kind_of((value := self._value(operand)).type) != BOOL:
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
            return self._in_parallel(*bound(function, arguments, named).values())
        if function is routines.together:
            shared, given = bound(function, arguments, named).values()
            return self._called(shared, given, {}, Mode())
        if function is routines.usual or function is routines.unusual:
            (condition,) = bound(function, arguments, named).values()
            return self._expected(code.truth(as_value(condition)), function is routines.usual)
        if function is dataclasses.replace:
            return self._replaced(*bound(function, arguments, named).values())
        if callable(function) and function in BUILT_INS:
            bound(BUILT_INS[function], [code, *arguments], named)
            values = {name: as_value(x) for name, x in named.items()}
            return BUILT_INS[function](code, *map(as_value, arguments), **values)
        if isinstance(function, type) and issubclass(function, routines.Record):
            return self._module.record(code, function, bound(function, arguments, named))
        return self._called(function, arguments, named, code.mode)

    def _called(
        self, function: Any, arguments: Sequence[Any], named: dict[str, Any], mode: Mode
    ) -> Any:
        try:
            result, may_leave = self._module.call(self._code, function, arguments, named, mode)
        except SyntaxError as error:
            error.add_note(f"called from {self._code.source}")
            raise
        if may_leave:
            self._masks.without_those_that_left()
        return result

    def _in_parallel(self, function: Any, count: Any, work: Any, arguments: Sequence[Any]) -> Any:
        code = self._code
        if not code.mode.has_mask():
            return self._module.in_parallel(code, function, count, work, arguments)
        code.spend(as_value(work))  # The threads have lanes of their own.
        return self._called(function, [*arguments, constant(0), count], {}, code.mode)

    def _expected(self, holds: Value, expected: bool) -> Value:
        code = self._code
        if not code.mode.is_batch:
            return holds
        holds = code.converted(holds, MASK)
        self._masks.leave_batch(code.opposite(holds) if expected else holds)
        return constant(expected)

    def _replaced(self, record: Any, changes: dict[str, Any]) -> Value:
        code, names = self._code, fields_of(as_value(record))
        if unknown := changes.keys() - names:
            raise Refused(f"{record.type.cls.__name__} has no field {min(unknown)}")
        kept = {name: code.load(code.field(record, name)) for name in names}
        return self._module.record(code, record.type.cls, kept | changes)
