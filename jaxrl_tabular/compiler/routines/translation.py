"""Translates one function of a routine to LLVM IR.

Whatever would not do what it does in Python is refused, by a `SyntaxError` with the file and line.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any

from jaxrl_tabular.compiler.routines.emitter import Mode
from jaxrl_tabular.compiler.routines.findings import Apart, Findings
from jaxrl_tabular.compiler.routines.loops import Loops
from jaxrl_tabular.compiler.routines.syntax import refusal, syntax_of
from jaxrl_tabular.compiler.routines.values import (
    MASK,
    Place,
    Refused,
    Value,
    as_value,
    described,
    has_lanes,
    lanes_of,
)

if TYPE_CHECKING:
    from jaxrl_tabular.compiler.routines.module import Module

_MOST_INLINED_LINES = 150  # Of IR. A longer function gains nothing, and compiles once.
_MOST_INLINED_IN_LANES = 400  # Masks take lines, and a call loses every vector register.


@dataclass(frozen=True)
class Compiled:
    name: str
    result: Any  # A type, a tuple of them, or None
    unread: frozenset[int]  # The numbers of such parameters
    may_fail: bool
    may_leave: bool  # Whether lanes can leave the batch in it
    brings_blocks: bool  # Whether it is inlined, with the blocks of an unordered loop


def returned_type(result: Any) -> str:
    if isinstance(result, tuple):
        return "{" + ", ".join(map(str, result)) + "}"
    return "void" if result is None else str(result)


class Function(Loops):
    """Adds the parameters and the result."""

    def __init__(
        self, module: "Module", function: FunctionType, mode: Mode, findings: Findings
    ) -> None:
        super().__init__(module, function, mode, findings)
        self._result: Any = None  # The first `return` decides.
        self._has_returned = False
        self._kept = list[Place]()  # The results of the lanes that have returned

    def compiled(self, arguments: dict[str, Any]) -> Compiled:
        code, syntax, parameters = self._code, syntax_of(self._function), list[Value]()
        for name, argument in arguments.items():
            if isinstance(argument, Value):
                parameters.append(Value(argument.type, f"%given.{name}"))
                self._assign(ast.Name(name), parameters[-1])
            else:
                self._variables[name] = argument
        if code.mode.has_mask():
            parameters.append(Value(MASK, "%active"))
            code.active_slot(parameters[-1])
        if Apart.RETURN in self._findings:
            code.mode = code.mode._replace(protects=True)
        self._block(syntax.body if ast.get_docstring(syntax) is None else syntax.body[1:])
        if code.is_reachable and self._result is not None and not self._masks.departures:
            reason = f"it can end without returning {described(self._result)}"
            raise refusal(self._function, syntax.body[-1].lineno, reason)
        if self._masks.departures:
            code.jump(self._end, then=self._end)
            if self._kept:
                self._leave([*map(code.load, self._kept)])
        name = f"{syntax.name}{next(self._module.numbers)}"
        most = _MOST_INLINED_IN_LANES if code.mode.is_batch else _MOST_INLINED_LINES
        if len(code.lines) - self._lines_of_blocks > most:
            hint = "noinline"
        elif code.has_blocks:  # LLVM would count them, and find the function too long.
            hint = "alwaysinline"
        else:
            hint = "inlinehint"
        result = returned_type(self._result)
        self._module.functions[name] = code.definition(name, parameters, result, hint)
        return Compiled(
            name=name,
            result=self._result,
            unread=frozenset(i for i, x in enumerate(arguments) if x not in self._read),
            may_fail=code.may_fail,
            may_leave=self._masks.may_leave,
            brings_blocks=hint == "alwaysinline",
        )

    def _Return(self, node: ast.Return) -> None:
        code, value = self._code, self._of(node.value) if node.value else None
        parts = [] if value is None else value if isinstance(value, tuple) else [value]
        parts = [*map(as_value, parts)]
        types = tuple(self._type_for((Apart.RETURN, i), x) for i, x in enumerate(parts))
        found = types if isinstance(value, tuple) else next(iter(types), None)
        if not self._has_returned:
            self._result, self._has_returned = found, True
        if _shape(found) != _shape(self._result):
            raise Refused(f"it returns {described(self._result)} above, not {described(found)}")
        if self._masks.depth() > 1:
            self._findings.note(Apart.RETURN)
        is_apart = self._masks.depth() > 1 or Apart.RETURN in self._findings
        types = self._result if isinstance(value, tuple) else (self._result,) * len(parts)
        narrow = [i for i, x in enumerate(types) if not has_lanes(x)]
        widened = [i for i in narrow if is_apart or has_lanes(parts[i].type)]
        for i in widened:
            lanes_of(types[i])  # It refuses what is no number.
            self._findings.note((Apart.RETURN, i))
        if widened:
            self._masks.depart()
        elif is_apart:
            self._kept = self._kept or [*map(code.slot, types)]
            for place, part in zip(self._kept, parts, strict=True):
                code.store(place, part, code.active())
            self._masks.depart()
        else:
            self._leave([*map(code.converted, parts, types)])

    def _leave(self, parts: Sequence[Value]) -> None:
        if not isinstance(self._result, tuple):
            return self._code.leave(next(iter(parts), None))
        whole = Value(returned_type(self._result), "undef")
        for i, part in enumerate(parts):
            whole = self._code.emit(whole.type, f"insertvalue {whole}, {part}, {i}")
        return self._code.leave(whole)


def _shape(result: Any) -> tuple[int, ...] | None:
    if result is None:
        return None
    return (len(result),) if isinstance(result, tuple) else ()
