"""Compiled code cannot be interrupted, so long work goes in slices, with Python between them."""

import time
from collections.abc import Iterator

from jaxrl_tabular.core import machine

_SECONDS = 0.1
_MOST_GROWTH = 64  # The work so far may have been cheaper than what follows.
LARGEST_SLICE = 2**30


class Slices:
    """How many units of work fit in a moment, going by how long the last ones took."""

    def __init__(self, first: int) -> None:
        self.size = min(first, LARGEST_SLICE)

    def adapt(self, units: int, seconds: float) -> None:
        if units:
            fitting = min(int(units * _SECONDS / seconds), _MOST_GROWTH * self.size, LARGEST_SLICE)
            self.size = max(fitting, self.size // 2, 1)  # A slow slice may only have compiled.

    def of(self, total: int) -> Iterator[int]:
        """The sizes of slices that add up to `total`. Finish each before asking for the next."""
        while total > 0:
            machine.require_not_cancelled()
            units, started = min(self.size, total), time.perf_counter()
            yield units
            self.adapt(units, time.perf_counter() - started)
            total -= units
