"""One run's own chain, on the states that it reaches, goes to the planners' solver."""

import math

from jaxrl_tabular.compiler.routines import Floats, floats
from jaxrl_tabular.native.chains.rows import Table
from jaxrl_tabular.native.scoring.criteria import Criterion
from jaxrl_tabular.native.scoring.runs import Runs, reached_by


def solve_alone(table: Table, start: Floats, criterion: Criterion, runs: Runs, run: int) -> float:
    """Gives its score, and updates its values."""
    reached = reached_by(table, start, runs.q_of(table, run))
    if not reached.rows.valid:
        return math.nan
    size, members = reached.followed.chain.size, reached.members
    x, total = floats(size), 0.0
    for i in range(size):
        x[i] = runs.first_guess(table.states, run, members[i])
    is_solved = criterion.evaluate(reached.followed, table.discount, runs.tolerance[run], x)
    for i in range(size):
        runs.values[run * table.states + members[i]] = x[i]
        if start[members[i]] > 0:
            total += start[members[i]] * x[i]
    return total if is_solved else math.nan
