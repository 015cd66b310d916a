"""How a state chooses among its actions."""

import enum
from typing import Any

from jaxrl_tabular.compiler.routines import Record

LOWEST_LOG = -1e38  # Of a soft policy, for an action whose Q is finite


class Choice(enum.IntEnum):
    GREEDY = enum.auto()
    SOFT = enum.auto()
    EXPLORING = enum.auto()  # Greedy, but uniform with some chance
    ACTIONS = enum.auto()  # Given
    PROBABILITIES = enum.auto()


class Rule(Record):
    """Every field is filled, so that one compiled routine serves every choice."""

    choice: Choice
    per_step: bool  # Whether a given policy has an axis of steps in front
    actions: Any
    probabilities: Any
    temperature: Any  # Or 0
    epsilon: Any  # Or 0

    def is_soft(self) -> bool:
        return self.choice == Choice.SOFT

    def is_given(self) -> bool:
        return self.choice == Choice.ACTIONS or self.choice == Choice.PROBABILITIES

    def policy(self) -> Any:
        """The one that is given."""
        return self.actions if self.choice == Choice.ACTIONS else self.probabilities
