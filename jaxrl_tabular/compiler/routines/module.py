"""The functions that a routine needs, each translated once for each list of arguments' types."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from jaxrl_tabular.compiler.routines.checked import CheckedEmitter, Site
from jaxrl_tabular.compiler.routines.emitter import Emitter, Mode
from jaxrl_tabular.compiler.routines.expressions import bound
from jaxrl_tabular.compiler.routines.findings import Findings
from jaxrl_tabular.compiler.routines.syntax import syntax_of
from jaxrl_tabular.compiler.routines.translation import Compiled, Function, returned_type
from jaxrl_tabular.compiler.routines.values import (
    FLOAT,
    INT,
    RecordType,
    Refused,
    Value,
    as_value,
    lanes_of,
)

_FUNCTION = re.compile(r"@(\w+)")


class Module:
    def __init__(self, is_checked: bool) -> None:
        self.functions, self.sites, self._hints = dict[str, str](), list[Site](), list[str]()
        self.numbers = itertools.count(100)  # Of functions and of LLVM's metadata
        self.findings = Findings()  # Fields that have lanes, and a batch's unread arguments
        self._is_checked = is_checked
        self._compiled: dict[Any, Compiled | None] = {}  # None until it is translated whole
        self._of_functions = defaultdict[Any, Findings](Findings)

    def text(self, main: Callable[[], str]) -> str:
        """The definition that `main` gives, and those of all that it calls."""

        def anew() -> str:
            self._compiled.clear()
            return main()

        texts = [self.findings.settled(anew)]
        for text in texts:
            names = (x for x in _FUNCTION.findall(text) if x in self.functions)
            texts.extend(map(self.functions.pop, names))
        return "\n".join([*reversed(texts), *self._hints])

    def emitter(self) -> Emitter:
        return CheckedEmitter(self.sites) if self._is_checked else Emitter()

    def loop_hint(self, hint: str) -> str:
        """What follows the jump back to a loop's top."""
        number = next(self.numbers)
        self._hints.append(f"!{number} = distinct !{{!{number}, {hint}}}")
        return f", !llvm.loop !{number}"

    def record(self, code: Emitter, cls: type, fields: dict[str, Any]) -> Value:
        def widened(name: str, value: Value) -> Value:
            if (cls, name) in self.findings or (code.mode.is_batch and value.type == FLOAT):
                return code.converted(value, lanes_of(value.type))
            return value

        return code.record(cls, {name: widened(name, as_value(x)) for name, x in fields.items()})

    def translated(self, function: FunctionType, given: dict[str, Any], mode: Mode) -> Compiled:
        types = [x if callable(x) else as_value(x).type for x in given.values()]
        key = function, mode, *types
        if key not in self._compiled:
            # What was found holds for the next pass too, in which more fields have lanes.
            classes = (x.cls if isinstance(x, RecordType) else x for x in types)
            findings, self._compiled[key] = self._of_functions[function, mode, *classes], None
            try:
                self._compiled[key] = findings.settled(
                    lambda: Function(self, function, mode, findings).compiled(given)
                )
            except SyntaxError:
                del self._compiled[key]
                raise
        if (callee := self._compiled[key]) is None:
            raise Refused("a routine cannot use recursion")
        return callee

    def call(
        self,
        code: Emitter,
        function: Any,
        arguments: Sequence[Any],
        named: dict[str, Any],
        mode: Mode,
    ) -> tuple[Any, bool]:
        """The result, and whether lanes may have left. A function's argument is compiled in."""
        if not isinstance(function, FunctionType):
            raise Refused(f"a routine cannot call {getattr(function, '__name__', 'that')}")
        syntax_of(function)  # Its own faults are clearer than those that they cause in the call.
        given = bound(function, arguments, named)
        callee = self.translated(function, given, mode)
        values = [x for x in given.values() if isinstance(x, Value)]
        if mode.has_mask():
            values.append(code.active())
        returned, result = returned_type(callee.result), None
        instruction = (
            f"call {returned} @{callee.name}({', '.join(['ptr %context', *map(str, values)])})"
        )
        if callee.result is None:
            code.lines.append(instruction)
        else:
            result = code.emit(callee.result, instruction)
        code.after_call(may_fail=callee.may_fail)
        code.has_blocks = code.has_blocks or callee.brings_blocks
        if result is None or not isinstance(callee.result, tuple):
            return result, callee.may_leave
        whole = f"extractvalue {returned} {result.name}"
        parts = (code.emit(type, f"{whole}, {i}") for i, type in enumerate(callee.result))
        return tuple(parts), callee.may_leave

    def in_parallel(
        self, code: Emitter, function: Any, count: Any, work: Any, arguments: Sequence[Any]
    ) -> Value:
        count, work = (code.converted(as_value(x), INT) for x in (count, work))
        packed, inner = code.words(len(arguments)), self.emitter()
        inner.source, unpacked = code.source, []
        for i, value in enumerate(map(as_value, arguments)):
            code.store(code.word(packed, i, value.type), value)
            unpacked.append(inner.load(inner.word("%arguments", i, value.type)))
        ends = Value(INT, "%start"), Value(INT, "%end")
        found, _ = self.call(inner, function, [*unpacked, *ends], {}, Mode())
        result = inner.converted(as_value(found), FLOAT)
        if inner.may_fail:
            raise Refused(f"{function.__name__} allocates or spends, so threads cannot share it")
        inner.require(
            f"fcmp uge {result}, 0.0", ValueError, f"{function.__name__} gave less than 0"
        )
        inner.leave(result)
        name = f"{function.__name__}{next(self.numbers)}"
        self.functions[name] = inner.definition(name, ["ptr %arguments", *ends], FLOAT)
        code.spend(work)
        largest = code.emit(
            FLOAT, f"call double @share(ptr %context, ptr @{name}, ptr {packed}, {count}, {work})"
        )
        code.after_call(may_fail=False)
        return largest
