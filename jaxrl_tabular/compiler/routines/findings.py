"""What differs among lanes may show only after its code is made, so translation is repeated."""

import enum
from collections.abc import Callable, Hashable
from typing import TypeVar

Result = TypeVar("Result")


class Apart(enum.Enum):
    """What some lanes may do while others do not: a finding about a function or a loop."""

    RETURN = enum.auto()
    BREAK = enum.auto()  # Or find the loop's test false
    CONTINUE = enum.auto()


class Findings:
    """The variables, fields, results and loops that earlier passes have found to differ."""

    def __init__(self) -> None:
        self._known, self._new = set[Hashable](), set[Hashable]()

    def __contains__(self, thing: Hashable) -> bool:
        return thing in self._known

    def note(self, thing: Hashable) -> None:
        if thing not in self._known:
            self._new.add(thing)

    def settled(self, translate: Callable[[], Result]) -> Result:
        """That of the first pass that finds nothing new. An earlier one's refusal may be false."""
        while True:
            self._known, self._new = self._known | self._new, set()
            try:
                result = translate()
            except SyntaxError:
                if not self._new:
                    raise
            else:
                if not self._new:
                    return result
