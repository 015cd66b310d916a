"""The soft policy of some states' Q. Its probabilities sum to 1, however large Q is."""

import math

from jaxrl_tabular.compiler.routines import Floats, Lanes, Record, like, unordered
from jaxrl_tabular.contract.rule import LOWEST_LOG
from jaxrl_tabular.native.chains.rows import Rows

QUICK_EXP_ROUNDINGS = 2**13  # Ten squarings of a polynomial that has a few
_UNDERFLOW = -700.0


class Softmax(Record):
    actions: int
    temperature: float
    is_quick: bool  # Whether exponentials and logs give up some digits to go in vectors
    probabilities: Floats  # Of each pair
    exponents: Floats  # Of each pair: room to work in
    top: Floats  # Of each state: its best Q,
    bonus: Floats  # and what entropy adds to that. Both are of no use if it has no action.

    def apply(self, q: Floats, start: int, end: int, logs: Floats) -> None:
        """To these states. `logs` gets those of the probabilities, even where they underflow."""
        actions, probabilities, exponents = self.actions, self.probabilities, self.exponents
        for state in range(start, end):
            top = -math.inf
            for pair in range(state * actions, (state + 1) * actions):
                own = q[pair]
                top = own if own > top else top
            for pair in range(state * actions, (state + 1) * actions):
                exponents[pair] = q[pair] - top
            self.top[state] = top
        if self.is_quick:
            coldness = 1 / self.temperature
            for pair in unordered(start * actions, end * actions):
                exponents[pair] *= coldness
                probabilities[pair] = _quick_exp(exponents[pair])
        else:
            for pair in range(start * actions, end * actions):
                exponents[pair] /= self.temperature
                probabilities[pair] = math.exp(exponents[pair])
        for state in range(start, end):
            total = 0.0
            for pair in range(state * actions, (state + 1) * actions):
                total += probabilities[pair]
            share, self.bonus[state] = 1 / total, total
            for pair in range(state * actions, (state + 1) * actions):
                probabilities[pair] *= share
        self._take_logs(self.bonus, start, end)
        for state in range(start, end):
            log_total = self.bonus[state]
            for pair in range(state * actions, (state + 1) * actions):
                log, is_available = exponents[pair] - log_total, q[pair] > -math.inf
                logs[pair] = LOWEST_LOG if log < LOWEST_LOG and is_available else log
            self.bonus[state] = self.temperature * log_total

    def _take_logs(self, totals: Floats, start: int, end: int) -> None:
        if self.is_quick:
            for state in unordered(start, end):
                totals[state] = _quick_log(totals[state])
        else:
            for state in range(start, end):
                totals[state] = math.log(totals[state])


def softmax_for(
    states: int, actions: int, temperature: float, is_quick: bool, example: Lanes = 0.0
) -> Softmax:
    """If the `example` has lanes, so has each state."""
    return Softmax(
        actions=actions,
        temperature=temperature,
        is_quick=is_quick,
        probabilities=like(example, states * actions),
        exponents=like(example, states * actions),
        top=like(example, states),
        bonus=like(example, states),
    )


def uniform_logs(rows: Rows, state: int, logs: Floats) -> None:
    """Where no action is better than another: over those that have outcomes, or else over all."""
    first, count = state * rows.actions, 0
    for action in range(rows.actions):
        if rows.has_outcomes(first + action):
            count += 1
    for action in range(rows.actions):
        if count == 0:
            logs[action] = -math.log(rows.actions)
        else:
            logs[action] = -math.log(count) if rows.has_outcomes(first + action) else -math.inf


def _quick_exp(x: float) -> float:
    """For x up to 0, in arithmetic that goes in vectors."""
    y = (x if x > _UNDERFLOW else _UNDERFLOW) * (1 / 1024)
    tail = 1 / 120 + y * (1 / 720 + y * (1 / 5040 + y * (1 / 40320)))
    y = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * tail))))
    power = _fourth(_fourth(_fourth(_fourth(_fourth(y)))))
    return power if x > _UNDERFLOW else 0.0


def _fourth(x: float) -> float:
    return (x * x) * (x * x)


def _quick_log(x: float) -> float:
    """For x from 1 to the number of actions. It is off by some hundred roundings of 1."""
    root = _fourth_root(_fourth_root(_fourth_root(x)))
    s = (root - 1) / (root + 1)  # log(root) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
    y = s * s
    tail = 1 / 9 + y * (1 / 11 + y * (1 / 13 + y * (1 / 15)))
    return 128 * s * (1 + y * (1 / 3 + y * (1 / 5 + y * (1 / 7 + y * tail))))


def _fourth_root(x: float) -> float:
    return math.sqrt(math.sqrt(x))
