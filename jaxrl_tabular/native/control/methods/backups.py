"""Value iteration: Bellman backups of all states at once, below discount 1."""

import math

from jaxrl_tabular.compiler.routines import Floats, copied, filled, floats, in_parallel, unordered
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.contract.request import MOST_BACKUPS
from jaxrl_tabular.native.chains.reading import inverse_totals
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.control.methods.planner import Progress

_QUICK = 0.25  # A backup that leaves no more of the range does better than elimination would.


def back_up(rows: Rows, goal: Goal, progress: Progress, enough: int = MOST_BACKUPS) -> bool:
    """Until the range of the changes is small (MacQueen, 1966). Gives whether it became so.

    After `enough` backups, it goes on only while they converge quickly.
    """
    states, inverse, before = rows.states, inverse_totals(rows), math.inf
    values, later = progress.values, filled(floats(rows.states + 1), rows.states + 1, 0.0)
    for _ in range(min(goal.limit, MOST_BACKUPS)):
        in_parallel(_back_up_states, states, rows.work, rows, inverse, values, later)
        values, later = later, values
        progress.iterations += 1
        # Where episodes end, the end is one more state, whose change is 0.
        ends = rows.can_end or rows.has_terminal or rows.has_dead_end
        low = high = 0.0 if ends else values[0] - later[0]
        largest = 0.0
        for state in unordered(0, states):
            change = values[state] - later[state]
            low, high = min(low, change), max(high, change)
            largest = max(largest, abs(values[state]))
        wanted = goal.tolerance if goal.tolerance > 0 else 2 * goal.relative * largest
        if not (1 - rows.discount) * wanted < high - low < before:
            to_come = 0.0 if ends else (low + high) / 2 * rows.discount / (1 - rows.discount)
            for state in range(states):
                progress.values[state] = values[state] + to_come
            return True
        if progress.iterations >= enough and high - low > _QUICK * before:
            copied(progress.values, states, values)
            return False
        before = high - low
    copied(progress.values, states, values)
    return False


def _back_up_states(
    rows: Rows, inverse: Floats, values: Floats, result: Floats, start: int, end: int
) -> float:
    for state in range(start, end):
        best = rows.stop[state]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            q = rows.reward[pair]
            if q > -math.inf:
                q += rows.discount * inverse[pair] * rows.weighted_sum(pair, values)
            best = q if q > best else best
        result[state] = best
    return 0.0
