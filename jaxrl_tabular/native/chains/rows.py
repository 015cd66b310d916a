"""A model as routines read it, whatever its storage: a row of outcomes for each pair.

Pair `state * actions + action` has its probabilities where the model keeps them. They are divided
by their sum wherever they are used, so a row that rounding keeps from 1 is still a distribution. An
ending leads to state `states`, one past the last, whose value is 0.
"""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Ints,
    Record,
    in_batch,
    unordered,
)

ROUNDOFF = 2.0**-53  # Of the arithmetic
TINY = 1e-150  # In float64 the errors need room below them too.
LONG_ROW = 16  # With fewer outcomes, a sum is quicker without vectors.


class Rounding(Record):
    """How far the numbers of `Rows` can be from those of the model that was meant."""

    stored: float  # One rounding to the model's floats, as a share
    probability: float  # As a share of each
    reward: float  # Of a mean, as a share of `size`
    discount: float
    absolute: float  # Of a mean reward besides


class Outline(Record):
    """What is known of any model that has been read, however its outcomes are kept."""

    states: int
    actions: int
    dead_end: Flags  # Whether it has legal actions, and each pays -inf
    has_dead_end: bool
    discount: float
    rounding: Rounding
    tiny: float  # What underflow can do to a number
    largest: float  # Of the model's floats
    least: float  # The smallest magnitude above 0 of any reward, or of any mean of magnitudes
    valid: bool  # A traced model has not been checked.


class Rows(Outline):
    outcomes: int  # The length of `successor`
    begin: Ints
    end: Ints
    probability: Floats
    successor: Ints  # Like `probability`, or one row that all pairs share
    is_shared: bool
    contiguous: bool  # Whether outcome k leads to state k
    is_certain: bool  # Whether each pair has one outcome, which has the pair's own number
    reward: Floats  # The mean; -inf if the action is not available
    size: Floats  # The mean magnitude of the reward
    ending: Floats  # The chance that the episode ends
    stop: Floats  # A state's reward for stopping, or -inf if it cannot
    work: int  # Of a pass over all pairs
    can_end: bool
    has_terminal: bool  # A state with no legal action

    def successors(self, pair: int) -> Ints:
        return self.successor[0 if self.is_shared else self.begin[pair] :]

    def goes_on(self, outcome: int) -> bool:
        """Whether it is possible, and no ending. The successors must not be shared."""
        return self.probability[outcome] > 0 and self.successor[outcome] < self.states

    def count_available(self, state: int) -> int:
        count = 0
        for pair in range(state * self.actions, (state + 1) * self.actions):
            if self.reward[pair] > -math.inf:
                count += 1
        return count

    def has_outcomes(self, pair: int) -> bool:
        """Whether it was available when it was read, before any risk was ruled out."""
        if in_batch():  # The lanes share their `end`, and none rules out a risk.
            return self.reward[pair] > -math.inf
        return self.end[pair] > self.begin[pair]

    def first_with_outcomes(self, state: int) -> int:
        """An action that a policy may name where nothing is better than another."""
        for action in range(self.actions):
            if self.has_outcomes(state * self.actions + action):
                return action
        return 0

    def change(self, pair: int, values: Floats, own: float) -> tuple[float, float]:
        """The means of V(next) - `own` and of its magnitude. Nothing large cancels in these."""
        count, probability = self.end[pair] - self.begin[pair], self.probability[self.begin[pair] :]
        successor = self.successors(pair)
        if count == 1:
            return values[successor[0]] - own, abs(values[successor[0]] - own)
        if self.contiguous:
            return _contiguous_change(count, probability, values, own)
        return _listed_change(count, probability, successor, values, own)

    def advantage(self, pair: int, values: Floats, own: float) -> float:
        """Q - V, where V is `own`."""
        change = self.change(pair, values, own)[0]
        return self.reward[pair] + self.discount * change - (1 - self.discount) * own

    def best_certain(self, first: int, last: int, values: Floats, own: float) -> float:
        """The best advantage of these pairs, in vectors, if the model `is_certain`."""
        best = -math.inf
        for pair in unordered(first, last):
            best = max(best, self.certain_advantage(pair, values, own))
        return best

    def certain_advantage(self, pair: int, values: Floats, own: float) -> float:
        change = values[self.successor[pair]] - own
        return self.reward[pair] + self.discount * change - (1 - self.discount) * own

    def total(self, pair: int) -> float:
        total = 0.0
        if self.contiguous:
            for k in unordered(self.begin[pair], self.end[pair]):
                total += self.probability[k]
            return total
        for k in range(self.begin[pair], self.end[pair]):
            total += self.probability[k]
        return total

    def weighted_sum(self, pair: int, values: Floats) -> float:
        """The mean of V(next), but for the division by the total."""
        count, probability = self.end[pair] - self.begin[pair], self.probability[self.begin[pair] :]
        successor, total = self.successors(pair), 0.0
        if self.contiguous:
            for k in unordered(0, count):
                total += probability[k] * values[k]
            return total
        for k in range(count):
            total += probability[k] * values[successor[k]]
        return total

    def push(self, pair: int, share: float, into: Floats) -> None:
        """The transpose of `weighted_sum`."""
        successor, probability = self.successors(pair), self.probability[self.begin[pair] :]
        for k in range(self.end[pair] - self.begin[pair]):
            into[successor[k]] += share * probability[k]

    def chance(self, pair: int, marked: Flags) -> float:
        """That of the next state being marked, but for the division by the total."""
        successor, probability = self.successors(pair), self.probability[self.begin[pair] :]
        chance = 0.0
        for k in range(self.end[pair] - self.begin[pair]):
            term = probability[k]
            chance += term if marked[successor[k]] else 0.0
        return chance


def _listed_change(
    count: int, probability: Floats, successor: Ints, values: Floats, own: float
) -> tuple[float, float]:
    total = change = spread = 0.0
    for k in range(count):
        term = probability[k] * (values[successor[k]] - own)
        total += probability[k]
        change += term
        spread += abs(term)
    return change / total, spread / total


def _contiguous_change(
    count: int, probability: Floats, values: Floats, own: float
) -> tuple[float, float]:
    total = change = spread = 0.0
    for k in unordered(0, count):
        term = probability[k] * (values[k] - own)
        total += probability[k]
        change += term
        spread += abs(term)
    return change / total, spread / total
