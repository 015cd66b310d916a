"""What every method keeps, and what the proof of its answer asks of it."""

import math
from abc import abstractmethod
from typing import Any

from jaxrl_tabular.compiler.routines import Floats, Record, filled, floats
from jaxrl_tabular.contract.goal import UNDISCOUNTED_LEAK
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows


class Progress(Record):
    values: Floats  # [S + 1]
    allowed: Floats  # A state's residual may be this, and `relative` times its value.
    relative: float
    iterations: int
    limit: int
    ceiling: float  # A value above it would be of no use, so the method may give up.
    attempts: int  # To reach the goal
    iterated: bool  # Whether a policy was evaluated by sweeps
    stuck: bool  # At discount 1, whether an improvement led into a loop
    culprit: int  # A state of that loop that can gain reward, or -1


def no_progress(states: int, limit: int) -> Progress:
    return Progress(
        values=filled(floats(states + 1), states + 1, 0.0),
        allowed=floats(states),
        relative=ROUNDOFF,
        iterations=0,
        limit=limit,
        ceiling=math.inf,
        attempts=0,
        iterated=False,
        stuck=False,
        culprit=-1,
    )


class Planner(Record):
    """A rule for choosing among actions, and the policy that it has chosen so far.

    The rule is convex and monotone in Q, and a constant added to Q comes out as it went in.
    """

    progress: Progress
    share: float  # Applying the rule is as if each advantage were off by this share of itself,
    noise: float  # and by this much besides.

    def owner(self, state: int) -> int:
        """The state that chooses among this one's actions."""
        return state

    def is_greedy(self) -> bool:
        """Whether only the best action counts."""
        return False

    @abstractmethod
    def converge(self, rows: Rows) -> None:
        """Go on until the residuals are allowed, or are mere rounding."""

    @abstractmethod
    def best(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        """What the rule makes of these numbers for the actions, and of this one for stopping."""

    def of_policy(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        """The same for the policy that is to be returned."""
        return self.best(rows, state, per_pair, stop)

    @abstractmethod
    def reward_size(self, rows: Rows, state: int) -> float:
        """The mean magnitude of that policy's next reward."""

    @abstractmethod
    def fresh(self, rows: Rows) -> Any:
        """A planner of the same kind for other rewards, from this policy and from values of 0."""

    @abstractmethod
    def magnitudes(self, rows: Rows) -> tuple[Rows, Any]:
        """The problem of evaluating this policy for the magnitudes of the rewards."""


def leak_of(rows: Rows) -> float:
    return 1 - rows.discount if rows.discount < 1 else UNDISCOUNTED_LEAK
