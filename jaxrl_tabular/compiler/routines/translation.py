"""Translates the statements of one function of a routine to LLVM IR.

Whatever would not do what it does in Python is refused, by a `SyntaxError` with the file and line.
"""

import ast
import contextlib
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any

from jaxrl_tabular.compiler import routines
from jaxrl_tabular.compiler.routines.emitter import IN_ONE_VECTOR, IN_VECTORS, ONCE, SELDOM, Mode
from jaxrl_tabular.compiler.routines.expressions import Expressions, refuse_sharing
from jaxrl_tabular.compiler.routines.findings import Findings
from jaxrl_tabular.compiler.routines.liveness import Liveness, liveness_of
from jaxrl_tabular.compiler.routines.operators import arithmetic, compared
from jaxrl_tabular.compiler.routines.reductions import Partials, reductions_in
from jaxrl_tabular.compiler.routines.syntax import refusal, syntax_of
from jaxrl_tabular.compiler.routines.values import (
    FLOAT,
    INT,
    MASK,
    Place,
    Refused,
    Value,
    as_value,
    constant,
    described,
    has_lanes,
    lanes_of,
    shaped_as,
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


class _Apart(enum.Enum):
    """What some lanes may do while others do not: a finding about a function or a loop."""

    RETURN = enum.auto()
    BREAK = enum.auto()  # Or find the loop's test false
    CONTINUE = enum.auto()


@dataclass(frozen=True)
class _Loop:
    node: ast.For | ast.While
    next_turn: str  # Where `continue` leads
    end: str  # And `break`
    depth: int  # Of the masks in its body
    rooms: dict[_Apart, Place]  # Where lanes wait for those two, if they part in it


class Function(Expressions):
    """Adds the statements. A variable's name among the `findings` means that it has lanes."""

    def __init__(
        self, module: "Module", function: FunctionType, mode: Mode, findings: Findings
    ) -> None:
        super().__init__(module, function, mode)
        self._findings, self._loops = findings, list[_Loop]()
        self._result: Any = None  # The first `return` decides.
        self._has_returned = False
        self._kept = list[Place]()  # The results of the lanes that have returned
        self._lines_of_blocks = 0  # They repeat a loop's body, and do not count against inlining.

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
        if _Apart.RETURN in self._findings:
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
        code, is_variable = self._code, isinstance(target, ast.Name)
        is_masked = self._masks.is_awaited(target.id) if is_variable else code.mode.protects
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

    def _loop(
        self,
        node: ast.For | ast.While,
        test: Callable[[], Value],
        begin_turn: Callable[[], None],
        end_turn: Callable[[], None],
        hint: str,
    ) -> None:
        code, masks, vectors = self._code, self._masks, self._code.vectors
        apart, departures = [x for x in _Apart if (node, x) in self._findings], masks.departures
        next_turn, end, top = code.label(), code.label(), code.label()
        exhausted, rooms, region = code.label() if node.orelse else end, {}, contextlib.ExitStack()
        if apart:
            if node.orelse:
                raise Refused("lanes cannot part in a loop that has an `else`")
            rooms = {x: masks.waiting_room() for x in (_Apart.BREAK, _Apart.CONTINUE)}
            live = {
                _Apart.BREAK: self._live.after[node],
                _Apart.CONTINUE: self._live.next_turn[node],
            }
            entered = code.active()
            region.enter_context(masks.region(next_turn, frozenset().union(*map(live.get, apart))))
        with region:
            code.jump(top, then=top)
            self._loops.append(_Loop(node, next_turn, end, masks.depth(), rooms))
            self._go_on_if(test(), exhausted)
            begin_turn()
            was_in_vectors, code.is_in_vectors = code.is_in_vectors, hint == IN_VECTORS
            self._block(node.body)
            code.is_in_vectors = was_in_vectors
            self._loops.pop()
        code.jump(next_turn, then=next_turn)
        if apart and masks.departures > departures:
            masks.activate(running := masks.rejoined(rooms[_Apart.CONTINUE]))
            code.branch(code.any_lane(running), end)
        end_turn()
        if code.vectors > vectors:  # It has lanes, so it is in vectors already.
            hint = ONCE
        code.jump(top, then=exhausted, hint=self._module.loop_hint(hint))
        if node.orelse:
            self._block(node.orelse)
            code.jump(end, then=end)
        if apart and masks.departures > departures:
            masks.go_on_with(masks.rejoined(rooms[_Apart.BREAK]))
        elif apart:
            masks.activate(entered)

    def _go_on_if(self, test: Value, exhausted: str) -> None:
        code, loop = self._code, self._loops[-1]
        if test.type == MASK:
            self._findings.note((loop.node, _Apart.BREAK))
            if loop.rooms:
                done = code.both(code.active(), code.opposite(test))
                self._masks.wait_in(loop.rooms[_Apart.BREAK], done)
            self._masks.activate(running := code.both(code.active(), test))
            test = code.any_lane(running)
        code.branch(test, exhausted)

    def _While(self, node: ast.While) -> None:
        self._loop(node, lambda: self._condition(node.test), lambda: None, lambda: None, ONCE)

    def _range(self, node: ast.expr) -> tuple[Value, Value, int, bool]:
        """The start, the end, the step, and whether the turns are unordered."""
        function = self._of(node.func) if isinstance(node, ast.Call) else None
        if not isinstance(node, ast.Call) or function not in (range, routines.unordered):
            raise Refused("a loop is over range or unordered")
        bounds = [
            self._code.converted(x, shaped_as(x.type, INT)) for x in map(self._value, node.args)
        ]
        if node.keywords or len(bounds) not in ((1, 2, 3) if function is range else (2,)):
            raise Refused("expected range([start,] end[, step]) or unordered(start, end)")
        start, end = (constant(0), bounds[0]) if len(bounds) == 1 else bounds[:2]
        step = bounds[2].constant if len(bounds) == 3 else 1
        if step is None or step == 0:
            raise Refused("the step of a range is a constant other than 0")
        return start, end, step, function is routines.unordered

    def _For(self, node: ast.For) -> None:
        start, end, step, is_unordered = self._range(node.iter)
        is_unordered = is_unordered and not (self._code.mode.has_mask() or has_lanes(end.type))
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

        def test() -> Value:
            return compared(code, ast.Lt() if step > 0 else ast.Gt(), code.load(counter), end)

        def end_turn() -> None:
            code.store(counter, code.integer("add", code.load(counter), constant(step)))

        self._loop(node, test, lambda: take_index(code.load(counter)), end_turn, hint)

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
        loop = self._loops[-1]
        if self._masks.depth() == loop.depth:
            self._code.jump(loop.next_turn)
        else:
            self._wait(loop, _Apart.CONTINUE)

    def _Break(self, _: ast.Break) -> None:
        loop = self._loops[-1]
        if self._masks.depth() == loop.depth and not loop.rooms:
            self._code.jump(loop.end)
        else:
            self._wait(loop, _Apart.BREAK)

    def _wait(self, loop: _Loop, reason: _Apart) -> None:
        self._findings.note((loop.node, reason))
        if loop.rooms:
            self._masks.wait_in(loop.rooms[reason], self._code.active())
        self._masks.depart()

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
        parts = [] if value is None else value if isinstance(value, tuple) else [value]
        parts = [*map(as_value, parts)]
        types = tuple(self._type_for((_Apart.RETURN, i), x) for i, x in enumerate(parts))
        found = types if isinstance(value, tuple) else next(iter(types), None)
        if not self._has_returned:
            self._result, self._has_returned = found, True
        if _shape(found) != _shape(self._result):
            raise Refused(f"it returns {described(self._result)} above, not {described(found)}")
        if self._masks.depth() > 1:
            self._findings.note(_Apart.RETURN)
        is_apart = self._masks.depth() > 1 or _Apart.RETURN in self._findings
        types = self._result if isinstance(value, tuple) else (self._result,) * len(parts)
        narrow = [i for i, x in enumerate(types) if not has_lanes(x)]
        widened = [i for i in narrow if is_apart or has_lanes(parts[i].type)]
        for i in widened:
            lanes_of(types[i])  # It refuses what is no number.
            self._findings.note((_Apart.RETURN, i))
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
