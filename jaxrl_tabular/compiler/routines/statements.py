"""Translates assignments, branches and `with`."""

import ast
import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from jaxrl_tabular.compiler import routines
from jaxrl_tabular.compiler.routines.emitter import Mode
from jaxrl_tabular.compiler.routines.expressions import Expressions, refuse_sharing
from jaxrl_tabular.compiler.routines.findings import Findings
from jaxrl_tabular.compiler.routines.liveness import Liveness, liveness_of
from jaxrl_tabular.compiler.routines.operators import arithmetic
from jaxrl_tabular.compiler.routines.syntax import syntax_of
from jaxrl_tabular.compiler.routines.values import (
    FLOAT,
    MASK,
    Place,
    Refused,
    Value,
    as_value,
    has_lanes,
    lanes_of,
)

if TYPE_CHECKING:
    from jaxrl_tabular.compiler.routines.module import Module


class Statements(Expressions):
    """A variable's name among the `findings` means that it has lanes."""

    def __init__(
        self, module: "Module", function: FunctionType, mode: Mode, findings: Findings
    ) -> None:
        super().__init__(module, function, mode)
        self._findings = findings

    @property
    def _live(self) -> Liveness:
        return liveness_of(syntax_of(self._function))

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self._code.is_reachable:
                self._of(statement)

    def _place(self, node: ast.expr) -> tuple[Place, Callable[[], None]]:
        """With the way to give it lanes in the next pass."""
        if isinstance(node, ast.Attribute):
            record = self._value(node.value)
            place = self._code.field(record, node.attr)
            return place, functools.partial(
                self._module.findings.note, (record.type.cls, node.attr)
            )
        if isinstance(node, ast.Subscript):
            return self._element(self._value(node.value), node.slice, to_set=True), refuse_sharing
        if not isinstance(node, ast.Name):
            raise Refused(f"a routine cannot assign to {type(node).__name__}")
        if node.id not in self._variables:
            raise Refused(f"{node.id} is read before it is set")
        if not isinstance(place := self._variables[node.id], Place):
            raise Refused(f"{node.id} is a function, which cannot be replaced")
        return place, functools.partial(self._findings.note, node.id)

    def _store(
        self, target: ast.expr, place: Place, widen: Callable[[], None], value: Value
    ) -> None:
        code, is_masked = self._code, self._code.mode.protects
        if isinstance(target, ast.Name):
            is_masked = self._masks.is_awaited(target.id)
        if has_lanes(place.type):
            code.store(place, value, code.active() if is_masked else None)
        elif is_masked or has_lanes(value.type):
            lanes_of(place.type)  # It refuses what is no number.
            widen()
        else:
            code.store(place, value)

    def _type_for(self, finding: Any, first: Value) -> Any:
        """Of a variable or a result."""
        if finding in self._findings or (self._code.mode.is_batch and first.type == FLOAT):
            return lanes_of(first.type)
        return first.type

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            if not isinstance(value, tuple) or len(value) != len(target.elts):
                raise Refused(f"expected a tuple of {len(target.elts)}")
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)
            return
        if isinstance(target, ast.Name):
            if target.id == "_":  # It is never set, so it may take values of several types.
                return
            if target.id not in self._variables:
                type = self._type_for(target.id, as_value(value))
                self._variables[target.id] = self._code.variable(target.id, type)
        self._store(target, *self._place(target), as_value(value))

    def _Assign(self, node: ast.Assign) -> None:
        value = self._of(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        place, widen = self._place(node.target)
        before, change = self._code.load(place), self._value(node.value)
        self._store(node.target, place, widen, arithmetic(self._code, node.op, before, change))

    def _Expr(self, node: ast.Expr) -> None:
        self._of(node.value)

    def _Pass(self, _: ast.Pass) -> None:
        pass

    def _If(self, node: ast.If) -> None:
        test = self._condition(node.test)
        if test.constant is not None:
            self._block(node.body if test.constant else node.orelse)
        elif test.type == MASK:
            first = functools.partial(self._block, node.body), self._live.otherwise[node]
            second = functools.partial(self._block, node.orelse), self._live.after[node]
            self._masks.both_ways(test, first, second if node.orelse else None)
        else:
            otherwise, end = self._code.label(), self._code.label()
            self._code.branch(test, otherwise)
            self._block(node.body)
            self._code.jump(end, then=otherwise)
            self._block(node.orelse)
            self._code.jump(end, then=end)

    def _With(self, node: ast.With) -> None:
        """What a jump out of it leaves is freed by the next `scratch` around it."""
        match node.items:
            case [ast.withitem(ast.Call(function, args=[], keywords=[]), optional_vars=None)] if (
                self._of(function) is routines.scratch
            ):
                marks = self._code.marks()
                self._block(node.body)
                self._code.release(marks)
            case _:
                raise Refused("the only context is `with scratch():`")
