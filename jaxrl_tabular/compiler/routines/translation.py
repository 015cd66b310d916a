"""Translates a routine's functions to LLVM IR, once for each list of their arguments' types.

Whatever would not do what it does in Python is refused, by a `SyntaxError` with the file and line.
"""

import ast
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from jaxrl_tabular.compiler import routines
from jaxrl_tabular.compiler.routines.checked import CheckedEmitter, Site
from jaxrl_tabular.compiler.routines.emitter import IN_ONE_VECTOR, IN_VECTORS, ONCE, SELDOM, Emitter
from jaxrl_tabular.compiler.routines.expressions import Expressions, bound
from jaxrl_tabular.compiler.routines.operators import arithmetic, compared
from jaxrl_tabular.compiler.routines.reductions import Partials, reductions_in
from jaxrl_tabular.compiler.routines.syntax import refusal, syntax_of
from jaxrl_tabular.compiler.routines.values import (
    FLOAT,
    INT,
    Place,
    Refused,
    Value,
    as_value,
    constant,
    described,
)

_MOST_INLINED_LINES = 150  # Of IR. A longer function gains nothing, and compiles once.


@dataclass(frozen=True)
class _Compiled:
    name: str
    result: Any  # A type, a tuple of them, or None
    may_fail: bool
    brings_blocks: bool  # Whether it is inlined, with the blocks of an unordered loop


def _returned(result: Any) -> str:
    if isinstance(result, tuple):
        return "{" + ", ".join(map(str, result)) + "}"
    return "void" if result is None else str(result)


class Module:
    """The functions that a routine has needed so far."""

    def __init__(self, is_checked: bool) -> None:
        self.definitions, self.sites = list[str](), list[Site]()
        self.numbers = itertools.count(100)  # Of functions and of LLVM's metadata
        self._is_checked = is_checked
        self._compiled: dict[Any, _Compiled | None] = {}  # None until it is translated whole

    def emitter(self) -> Emitter:
        return CheckedEmitter(self.sites) if self._is_checked else Emitter()

    def loop_hint(self, hint: str) -> str:
        """What follows the jump back to a loop's top."""
        number = next(self.numbers)
        self.definitions.append(f"!{number} = distinct !{{!{number}, {hint}}}")
        return f", !llvm.loop !{number}"

    def call(
        self, code: Emitter, function: Any, arguments: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """An argument that is a function is compiled in."""
        if not isinstance(function, FunctionType):
            raise Refused(f"a routine cannot call {getattr(function, '__name__', 'that')}")
        syntax_of(function)  # Its own faults are clearer than those that they cause in the call.
        given = bound(function, arguments, named)
        key = function, *(x if callable(x) else as_value(x).type for x in given.values())
        if key not in self._compiled:
            self._compiled[key] = None
            self._compiled[key] = _Function(self, function).compiled(given)
        if (callee := self._compiled[key]) is None:
            raise Refused("a routine cannot use recursion")
        passed = "".join(f", {x}" for x in given.values() if isinstance(x, Value))
        returned, result = _returned(callee.result), None
        instruction = f"call {returned} @{callee.name}(ptr %context{passed})"
        if callee.result is None:
            code.lines.append(instruction)
        else:
            result = code.emit(callee.result, instruction)
        code.after_call(may_fail=callee.may_fail)
        code.has_blocks = code.has_blocks or callee.brings_blocks
        if result is None or not isinstance(callee.result, tuple):
            return result
        whole = f"extractvalue {returned} {result.name}"
        return tuple(code.emit(type, f"{whole}, {i}") for i, type in enumerate(callee.result))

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
        result = inner.converted(
            as_value(self.call(inner, function, [*unpacked, *ends], {})), FLOAT
        )
        if inner.may_fail:
            raise Refused(f"{function.__name__} allocates or spends, so threads cannot share it")
        inner.require(
            f"fcmp uge {result}, 0.0", ValueError, f"{function.__name__} gave less than 0"
        )
        inner.leave(result)
        name = f"range{next(self.numbers)}"
        self.definitions.append(inner.definition(name, ["ptr %arguments", *ends], FLOAT))
        code.spend(work)
        largest = code.emit(
            FLOAT, f"call double @share(ptr %context, ptr @{name}, ptr {packed}, {count}, {work})"
        )
        code.after_call(may_fail=False)
        return largest


@dataclass(frozen=True)
class _Loop:
    next_turn: str  # Where `continue` leads
    end: str  # And `break`


class _Function(Expressions):
    """Adds the statements."""

    def __init__(self, module: Module, function: FunctionType) -> None:
        super().__init__(module, function)
        self._loops: list[_Loop] = []
        self._result: Any = None  # The first `return` decides.
        self._has_returned = False
        self._lines_of_blocks = 0  # They repeat a loop's body, and do not count against inlining.

    def compiled(self, arguments: dict[str, Any]) -> _Compiled:
        code, syntax, parameters = self._code, syntax_of(self._function), list[Value]()
        for name, argument in arguments.items():
            if isinstance(argument, Value):
                parameters.append(Value(argument.type, f"%given.{name}"))
                self._assign(ast.Name(name), parameters[-1])
            else:
                self._variables[name] = argument
        self._block(syntax.body if ast.get_docstring(syntax) is None else syntax.body[1:])
        if code.is_reachable and self._result is not None:
            reason = f"it can end without returning {described(self._result)}"
            raise refusal(self._function, syntax.body[-1].lineno, reason)
        name = f"{syntax.name}{next(self._module.numbers)}"
        if len(code.lines) - self._lines_of_blocks > _MOST_INLINED_LINES:
            hint = "noinline"
        elif code.has_blocks:  # LLVM would count them, and find the function too long.
            hint = "alwaysinline"
        else:
            hint = "inlinehint"
        definition = code.definition(name, parameters, _returned(self._result), hint)
        self._module.definitions.append(definition)
        return _Compiled(name, self._result, code.may_fail, brings_blocks=hint == "alwaysinline")

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._of(statement)

    def _place(self, node: ast.expr) -> Place:
        if isinstance(node, ast.Attribute):
            return self._code.field(self._value(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            return self._code.element(self._value(node.value), self._index(node.slice))
        if not isinstance(node, ast.Name):
            raise Refused(f"a routine cannot assign to {type(node).__name__}")
        if node.id not in self._variables:
            raise Refused(f"{node.id} is read before it is set")
        if not isinstance(place := self._variables[node.id], Place):
            raise Refused(f"{node.id} is a function, which cannot be replaced")
        return place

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
                self._variables[target.id] = self._code.variable(target.id, as_value(value).type)
        self._code.store(self._place(target), as_value(value))

    def _Assign(self, node: ast.Assign) -> None:
        value = self._of(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        code, place = self._code, self._place(node.target)
        before, change = code.load(place), self._value(node.value)
        code.store(place, arithmetic(code, node.op, before, change))

    def _Expr(self, node: ast.Expr) -> None:
        self._of(node.value)

    def _Pass(self, _: ast.Pass) -> None:
        pass

    def _If(self, node: ast.If) -> None:
        otherwise, end = self._code.label(), self._code.label()
        self._code.branch(self._condition(node.test), otherwise)
        self._block(node.body)
        self._code.jump(end, then=otherwise)
        self._block(node.orelse)
        self._code.jump(end, then=end)

    def _loop(
        self,
        node: ast.For | ast.While,
        begin_turn: Callable[[str], None],
        end_turn: Callable[[], None],
        hint: str,
    ) -> None:
        """`begin_turn` is given the label to go to when there is no other turn."""
        code, vectors = self._code, self._code.vectors
        loop = _Loop(next_turn=code.label(), end=code.label())
        top, exhausted = code.label(), code.label() if node.orelse else loop.end
        code.jump(top, then=top)
        begin_turn(exhausted)
        self._loops.append(loop)
        was_in_vectors, code.is_in_vectors = code.is_in_vectors, hint == IN_VECTORS
        self._block(node.body)
        code.is_in_vectors = was_in_vectors
        self._loops.pop()
        code.jump(loop.next_turn, then=loop.next_turn)
        end_turn()
        if code.vectors > vectors:  # It has lanes, so it is in vectors already.
            hint = ONCE
        code.jump(top, then=exhausted, hint=self._module.loop_hint(hint))
        if node.orelse:
            self._block(node.orelse)
            code.jump(loop.end, then=loop.end)

    def _While(self, node: ast.While) -> None:
        def begin_turn(exhausted: str) -> None:
            self._code.branch(self._condition(node.test), exhausted)

        self._loop(node, begin_turn, lambda: None, ONCE)

    def _range(self, node: ast.expr) -> tuple[Value, Value, int, bool]:
        """The start, the end, the step, and whether the turns are unordered."""
        function = self._of(node.func) if isinstance(node, ast.Call) else None
        if not isinstance(node, ast.Call) or function not in (range, routines.unordered):
            raise Refused("a loop is over range or unordered")
        bounds = [self._code.converted(self._value(x), INT) for x in node.args]
        if node.keywords or len(bounds) not in ((1, 2, 3) if function is range else (2,)):
            raise Refused("expected range([start,] end[, step]) or unordered(start, end)")
        start, end = (constant(0), bounds[0]) if len(bounds) == 1 else bounds[:2]
        step = bounds[2].constant if len(bounds) == 3 else 1
        if step is None or step == 0:
            raise Refused("the step of a range is a constant other than 0")
        return start, end, step, function is routines.unordered

    def _For(self, node: ast.For) -> None:
        start, end, step, is_unordered = self._range(node.iter)
        if is_unordered and (reductions := self._reductions(node)):
            lines_before = len(self._code.lines)
            for width in IN_ONE_VECTOR:
                start = self._blocks(node, start, end, width, reductions)
            self._lines_of_blocks += len(self._code.lines) - lines_before
            hint = ONCE
        else:
            hint = IN_VECTORS if is_unordered else ONCE
        self._counted(node, start, end, step, hint, lambda i: self._assign(node.target, i))

    def _counted(
        self,
        node: ast.For,
        start: Value,
        end: Value,
        step: int,
        hint: str,
        take_index: Callable[[Value], None],
    ) -> None:
        code, counter = self._code, self._code.slot(INT)
        code.store(counter, start)

        def begin_turn(exhausted: str) -> None:
            index = code.load(counter)
            code.branch(compared(code, ast.Lt() if step > 0 else ast.Gt(), index, end), exhausted)
            take_index(index)

        def end_turn() -> None:
            code.store(counter, code.integer("add", code.load(counter), constant(step)))

        self._loop(node, begin_turn, end_turn, hint)

    def _reductions(self, node: ast.For) -> dict[str, str]:
        """Those of an unordered loop, unless no order could change a result."""
        found = reductions_in([ast.Expr(node.target), *node.body])
        types = {name: getattr(self._variables.get(name), "type", None) for name in found}
        if node.orelse or not any(
            types[name] == FLOAT and kind in ("sum", "product") for name, kind in found.items()
        ):
            return {}
        return {name: kind for name, kind in found.items() if types[name] in (INT, FLOAT)}

    def _blocks(
        self, node: ast.For, start: Value, end: Value, width: int, reductions: dict[str, str]
    ) -> Value:
        """Take all the whole blocks of `width` turns. Gives the first index that is left."""
        code, counter = self._code, self._code.slot(INT)
        variables = {name: self._variables[name] for name in reductions}
        top, combine, done = code.label(), code.label(), code.label()

        def fits(first: Value) -> Value:
            return compared(code, ast.GtE(), code.integer("sub", end, first), constant(width))

        code.has_blocks = True
        code.store(counter, start)
        code.branch(fits(start), done, SELDOM)  # Or else short loops nearby lose their registers.
        partials = {x: Partials(code, variables[x], kind, width) for x, kind in reductions.items()}
        code.jump(top, then=top)
        first = code.load(counter)

        def take_index(place: Value) -> None:
            self._assign(node.target, code.integer("add", first, place))
            self._variables |= {name: x.at(place) for name, x in partials.items()}

        self._counted(node, constant(0), constant(width), 1, IN_ONE_VECTOR[width], take_index)
        self._variables |= variables
        code.store(counter, following := code.integer("add", first, constant(width)))
        code.branch(fits(following), combine)
        code.jump(top, then=combine, hint=self._module.loop_hint(ONCE))
        for partial in partials.values():
            partial.add_to_variable()
        code.jump(done, then=done)
        return code.load(counter)

    def _Continue(self, _: ast.Continue) -> None:
        self._code.jump(self._loops[-1].next_turn)

    def _Break(self, _: ast.Break) -> None:
        self._code.jump(self._loops[-1].end)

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

    def _Return(self, node: ast.Return) -> None:
        code, value = self._code, self._of(node.value) if node.value else None
        if isinstance(value, tuple):
            found: Any = tuple(as_value(x).type for x in value)
        else:
            found = None if value is None else as_value(value).type
        if not self._has_returned:
            self._result, self._has_returned = found, True
        if _shape(found) != _shape(self._result):
            raise Refused(f"it returns {described(self._result)} above, not {described(found)}")
        if isinstance(value, tuple):
            whole = Value(_returned(self._result), "undef")
            for i, (part, type) in enumerate(zip(value, self._result, strict=True)):
                whole = code.emit(
                    whole.type, f"insertvalue {whole}, {code.converted(part, type)}, {i}"
                )
            code.leave(whole)
        else:
            code.leave(None if value is None else code.converted(value, self._result))


def _shape(result: Any) -> tuple[int, ...] | None:
    if result is None:
        return None
    return (len(result),) if isinstance(result, tuple) else ()
