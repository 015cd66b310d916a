"""The accuracy that a planner is asked for, and the one test of whether a result has it."""

from typing import Any

from jaxrl_tabular.compiler.routines import Record

# As shares of a state's scale. The policy may lose twice the bound, so that gets half the aim.
AIM, ACCEPTED = 0.5e-5, 1e-3
# How many times the aim is allowed: while iteration can still help, and once only rounding is left
STRICT, LENIENT = 1.0, ACCEPTED / AIM
SLACK = 1.001  # For products of roundings, and for the few in putting a bound together
UNDISCOUNTED_LEAK = 1e-4  # A first guess, at one over the length of an episode
# Gains may near 0 over hundreds of orders of magnitude, which a proof would have to follow. So they
# are all raised by this share of the least scale, which no round number cancels.
GAIN_OFFSET = 0.618
LEAST_ENTROPY = 2.0**-30  # In temperatures for each step to come: the least scale of a soft value


class Goal(Record):
    """Its methods are plain arithmetic, so they serve routines and arrays alike."""

    tolerance: Any  # Or 0
    aim: Any  # `AIM`, or 0 if there is a tolerance
    relative: Any  # The share of a scale that iteration may leave, if there is no tolerance
    limit: int  # Of iterations

    def wanted(self, scale: Any) -> Any:
        return self.tolerance + self.aim * scale

    def is_met(self, error: Any, scale: Any, leniency: Any) -> Any:
        """As a difference it is false for an infinite error, even on an infinite scale."""
        return error - self.wanted(leniency * scale) <= 0
