"""The method that is asked for, and where it starts."""

import enum
from typing import Any

from jaxrl_tabular.compiler.routines import Record

MAX_ITERATIONS = 1_000_000
MOST_BACKUPS = 100_000  # Value iteration that needs more is crawling, and changes method.


class Method(enum.IntEnum):
    ADAPTIVE = enum.auto()  # Only asked for. A result names what it turned out to be.
    IN_PLACE = enum.auto()  # Likewise; it is value iteration.
    VALUE_ITERATION = enum.auto()
    MODIFIED_POLICY_ITERATION = enum.auto()
    POLICY_ITERATION = enum.auto()
    NEWTON = enum.auto()
    ELIMINATION = enum.auto()
    ITERATION = enum.auto()

    @property
    def label(self) -> str:
        return "Newton's method" if self is Method.NEWTON else self.name.lower().replace("_", " ")


class Request(Record):
    """An array that is not given is not read."""

    method: Method
    sweeps: int  # Of the policy after each greedy backup, in modified policy iteration
    has_values: bool
    values: Any
    has_policy: bool
    policy: Any
    order: Any  # Of the states, in place
    keeps_advantage: bool
