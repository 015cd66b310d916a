"""What a policy is scored by, and the fallback that solves one run's chain for it.

A routine is compiled for one criterion, and so lacks the other's code.
"""

import math
from abc import abstractmethod

from jaxrl_tabular.compiler.routines import Floats, Record, copied, filled, floats
from jaxrl_tabular.native.chains.iteration import ROUNDING_FLOOR, Tolerance
from jaxrl_tabular.native.chains.long_run import gains, inflow, is_trusted, long_run
from jaxrl_tabular.native.chains.policies import Followed, closed_states, divergent_states
from jaxrl_tabular.native.chains.reading import Table
from jaxrl_tabular.native.chains.solver import (
    NEGLIGIBLE,
    analyse,
    no_experience,
    reach,
    solve,
    solver_of,
)
from jaxrl_tabular.native.scoring.runs import Runs, reached_by

_ACCURACY = 1e-6  # At discount 1, as a share of a state's scale
_ENDLESS = 1e100  # Only a loop that pays for ever gets so far before the faint leak ends it.


class Criterion(Record):
    @abstractmethod
    def discount(self, given: float) -> float:
        """That of the chains, for a model that has the `given` one."""

    @abstractmethod
    def score(self, total: float, discount: float) -> float:
        """From the total reward of a chain that has the faint leak of `elimination`."""

    @abstractmethod
    def evaluate(self, followed: Followed, discount: float, tolerance: float, x: Floats) -> bool:
        """Each state's score takes the place of the guess `x`. Gives whether it was found."""


class TotalReward(Criterion):
    def discount(self, given: float) -> float:
        return given

    def score(self, total: float, discount: float) -> float:
        return total * math.inf if discount == 1 and abs(total) > _ENDLESS else total

    def evaluate(self, followed: Followed, discount: float, tolerance: float, x: Floats) -> bool:
        chain, reward = followed.chain, followed.reward
        solver, size = solver_of(chain, no_experience()), chain.size
        if discount < 1:
            residual = filled(floats(size), size, (1 - discount) * tolerance / 2 + NEGLIGIBLE)
            allowed = Tolerance(absolute=residual, relative=ROUNDING_FLOOR, slack=1.0)
            return reach(solver, reward, x, allowed, False)
        parts = analyse(solver)
        diverges = divergent_states(followed, parts, closed_states(chain, parts))
        for i in range(size):
            reward[i] = 0.0 if diverges[i] else reward[i]
        is_solved = solve(solver, reward, x, False, _ACCURACY)
        for i in range(size):
            x[i] = -math.inf if diverges[i] else x[i]
        return is_solved


class AverageReward(Criterion):
    def discount(self, given: float) -> float:
        return 1.0

    def score(self, total: float, discount: float) -> float:
        return total * NEGLIGIBLE

    def evaluate(self, followed: Followed, discount: float, tolerance: float, x: Floats) -> bool:
        found = long_run(followed.chain, inflow(followed.chain), no_experience())
        copied(x, followed.chain.size, gains(found, followed.reward))
        return is_trusted(found)


def solve_alone(table: Table, start: Floats, criterion: Criterion, runs: Runs, run: int) -> float:
    """By the planners' solver. Gives the run's score, and updates its values."""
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
