"""The largest and the root-mean-square error of a table.

It is a routine because XLA takes seven passes over the table for them, which outlast a short run.
"""

import math

from jaxrl_tabular.compiler.routines import Flags, Floats, Record, unordered

_SAFE_TO_SQUARE, _RESCALING = 1e100, 1e200  # And their inverses


class Tables(Record):
    size: int
    table: Floats
    exact: Floats
    counted: Flags

    def sums(self, level: float, scale: float) -> tuple[float, float, float, int]:
        """Of the counted differences from `level`: largest, sum, sum of scaled squares, count."""
        largest = total = squares = 0.0
        count, table, exact, counted = 0, self.table, self.exact, self.counted
        for i in unordered(0, self.size):
            difference = table[i] - exact[i] - level
            difference = difference if counted[i] else 0.0
            largest = max(largest, abs(difference))
            total += difference
            squares += (scale * difference) * (scale * difference)
            count += 1 if counted[i] else 0
        return largest, total, squares, count


def measure_errors(tables: Tables, centred: bool, errors: Floats) -> int:
    level, scale = 0.0, 1.0
    if centred:
        _, total, _, count = tables.sums(0.0, 1.0)
        level = total / count
    largest, _, squares, count = tables.sums(level, 1.0)
    if 0 < largest < 1 / _SAFE_TO_SQUARE or _SAFE_TO_SQUARE < largest < math.inf:
        scale = 1 / _RESCALING if largest > 1 else _RESCALING
        _, _, squares, _ = tables.sums(level, scale)
    errors[0], errors[1] = largest, math.sqrt(squares / count) / scale
    return 1
