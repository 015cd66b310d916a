"""The log of one state's soft policy. Its probabilities sum to 1, however large Q is."""

import math

from jaxrl_tabular.compiler.routines import Floats
from jaxrl_tabular.contract.rule import LOWEST_LOG
from jaxrl_tabular.native.chains.rows import Rows


def log_softmax(actions: int, q: Floats, temperature: float, logs: Floats) -> None:
    top, total = -math.inf, 0.0
    for action in range(actions):
        top = max(top, q[action])
    for action in range(actions):
        total += math.exp((q[action] - top) / temperature)
    added = math.log(total)
    for action in range(actions):
        logged = max((q[action] - top) / temperature - added, LOWEST_LOG)
        logs[action] = -math.inf if q[action] == -math.inf else logged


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
