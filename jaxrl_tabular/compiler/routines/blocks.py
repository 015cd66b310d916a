"""Arrays of one type, which may lie anywhere in memory. `launch.blocks` makes this of them."""

from typing import Any

from jaxrl_tabular.compiler.routines import Ints, Record

PAGE = 2**30  # A distance between two arrays may not fit in one of the routines' 32-bit entries.


class Blocks(Record):
    numbers: Any
    pages: Ints
    places: Ints

    def start(self, block: int) -> int:
        return self.pages[block] * PAGE + self.places[block]

    def at(self, block: int) -> Any:
        return self.numbers[self.start(block) :]
