"""Control flow where lanes part: each way is taken in turn, while the other lanes wait.

A way that no lane takes is skipped, so whatever it reads or calls is what some lane would.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jaxrl_tabular.compiler.routines import runtime
from jaxrl_tabular.compiler.routines.emitter import Emitter
from jaxrl_tabular.compiler.routines.liveness import Names
from jaxrl_tabular.compiler.routines.values import MASK, Place, Value, in_every_lane


@dataclass(frozen=True)
class _Region:
    end: str  # Where to go once none of its lanes is running
    awaited: Names  # The variables that the waiting lanes will read


class Masks:
    """Those of one function."""

    def __init__(self, code: Emitter, end: str) -> None:
        self._code, self._regions = code, [_Region(end, frozenset())]
        self.departures = 0  # How many statements so far can take lanes out of their region
        self.may_leave = False  # Whether lanes can leave the batch

    def depth(self) -> int:
        return len(self._regions)

    def is_awaited(self, variable: str) -> bool:
        return any(variable in region.awaited for region in self._regions)

    @contextlib.contextmanager
    def region(self, end: str, awaited: Names) -> Iterator[None]:
        code, outer = self._code, self._code.mode
        self._regions.append(_Region(end, awaited))
        code.mode = outer._replace(protects=True)
        yield
        code.mode = outer
        self._regions.pop()

    def activate(self, mask: Value) -> None:
        self._code.store(self._code.active_slot(), mask)

    def go_on_with(self, mask: Value) -> None:
        self.activate(mask)
        self._code.branch(self._code.any_lane(mask), self._regions[-1].end)

    def both_ways(self, test: Value, *ways: tuple[Callable[[], None], Names] | None) -> None:
        """The first where `test` holds and the second where not, each with what is awaited."""
        code, departures = self._code, self.departures
        before = code.active()
        masks = code.both(before, test), code.both(before, code.opposite(test))
        remaining = list(masks)
        for number, way in enumerate(ways):
            if way is not None:
                translate, awaited = way
                with self.region(end := code.label(), awaited):
                    self.go_on_with(masks[number])
                    translate()
                code.jump(end, then=end)
                remaining[number] = code.active()
        if self.departures == departures:
            self.activate(before)
        else:
            self.go_on_with(code.either(*remaining))

    def waiting_room(self) -> Place:
        room = self._code.slot(MASK)
        self._code.store(room, in_every_lane(False))
        return room

    def wait_in(self, room: Place, mask: Value) -> None:
        self._code.store(room, self._code.either(self._code.load(room), mask))

    def rejoined(self, room: Place) -> Value:
        """The running lanes and those of the room, which is emptied."""
        mask = self._code.either(self._code.active(), self._code.load(room))
        self._code.store(room, in_every_lane(False))
        return mask

    def depart(self) -> None:
        """All running lanes have returned, or wait for a loop's next turn or its end."""
        self.departures += 1
        self.activate(in_every_lane(False))
        self._code.jump(self._regions[-1].end)

    def _left(self) -> Place:
        return Place(self._code.emit("ptr", runtime.field(runtime.LEFT)).name, MASK)

    def leave_batch(self, mask: Value) -> None:
        self.wait_in(self._left(), self._code.both(mask, self._code.active()))
        self.without_those_that_left()

    def without_those_that_left(self) -> None:
        code, self.may_leave = self._code, True
        self.departures += 1
        self.go_on_with(code.both(code.active(), code.opposite(code.load(self._left()))))
