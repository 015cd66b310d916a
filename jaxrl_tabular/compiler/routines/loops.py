"""Translates loops, which lanes may leave at different turns."""

import ast
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING

from jaxrl_tabular.compiler import routines
from jaxrl_tabular.compiler.routines.emitter import IN_ONE_VECTOR, IN_VECTORS, ONCE, SELDOM, Mode
from jaxrl_tabular.compiler.routines.findings import Apart, Findings
from jaxrl_tabular.compiler.routines.operators import compared
from jaxrl_tabular.compiler.routines.reductions import Partials, reductions_in
from jaxrl_tabular.compiler.routines.statements import Statements
from jaxrl_tabular.compiler.routines.values import (
    FLOAT,
    INT,
    MASK,
    Place,
    Refused,
    Value,
    constant,
    has_lanes,
    shaped_as,
)

if TYPE_CHECKING:
    from jaxrl_tabular.compiler.routines.module import Module


@dataclass(frozen=True)
class _Loop:
    node: ast.For | ast.While
    next_turn: str  # Where `continue` leads
    end: str  # And `break`
    depth: int  # Of the masks in its body
    rooms: dict[Apart, Place]  # Where lanes wait for those two, if they part in it


class Loops(Statements):
    def __init__(
        self, module: "Module", function: FunctionType, mode: Mode, findings: Findings
    ) -> None:
        super().__init__(module, function, mode, findings)
        self._loops = list[_Loop]()
        self._lines_of_blocks = 0  # They repeat a loop's body, and do not count against inlining.

    def _loop(
        self,
        node: ast.For | ast.While,
        test: Callable[[], Value],
        begin_turn: Callable[[], None],
        end_turn: Callable[[], None],
        hint: str,
    ) -> None:
        code, masks, vectors = self._code, self._masks, self._code.vectors
        apart, departures = [x for x in Apart if (node, x) in self._findings], masks.departures
        next_turn, end, top = code.label(), code.label(), code.label()
        exhausted, rooms, region = code.label() if node.orelse else end, {}, contextlib.ExitStack()
        if apart:
            if node.orelse:
                raise Refused("lanes cannot part in a loop that has an `else`")
            rooms = {x: masks.waiting_room() for x in (Apart.BREAK, Apart.CONTINUE)}
            live = {
                Apart.BREAK: self._live.after[node],
                Apart.CONTINUE: self._live.next_turn[node],
            }
            entered = code.active()
            region.enter_context(
                masks.region(next_turn, frozenset().union(*(live[x] for x in apart)))
            )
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
            masks.activate(running := masks.rejoined(rooms[Apart.CONTINUE]))
            code.branch(code.any_lane(running), end)
        end_turn()
        if code.vectors > vectors:  # It has lanes, so it is in vectors already.
            hint = ONCE
        code.jump(top, then=exhausted, hint=self._module.loop_hint(hint))
        if node.orelse:
            self._block(node.orelse)
            code.jump(end, then=end)
        if apart and masks.departures > departures:
            masks.go_on_with(masks.rejoined(rooms[Apart.BREAK]))
        elif apart:
            masks.activate(entered)

    def _go_on_if(self, test: Value, exhausted: str) -> None:
        code, loop = self._code, self._loops[-1]
        if test.type == MASK:
            self._findings.note((loop.node, Apart.BREAK))
            if loop.rooms:
                done = code.both(code.active(), code.opposite(test))
                self._masks.wait_in(loop.rooms[Apart.BREAK], done)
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
            self._wait(loop, Apart.CONTINUE)

    def _Break(self, _: ast.Break) -> None:
        loop = self._loops[-1]
        if self._masks.depth() == loop.depth and not loop.rooms:
            self._code.jump(loop.end)
        else:
            self._wait(loop, Apart.BREAK)

    def _wait(self, loop: _Loop, reason: Apart) -> None:
        self._findings.note((loop.node, reason))
        if loop.rooms:
            self._masks.wait_in(loop.rooms[reason], self._code.active())
        self._masks.depart()
