"""The best start value of a discounted MDP in which each pair has one outcome.

A policy then leads each state along a path into a cycle, so one walk evaluates it exactly. Games
ask this of thousands of small MDPs, for which the planner's bounds would cost ten times as much.
"""

import math

from jaxrl_tabular.compiler.routines import Floats, Ints, filled, floats, ints, spend
from jaxrl_tabular.native.chains.reading import Table

_MOST_IMPROVEMENTS = 64  # A model that needs more has long paths, which the planner is made for.
_LEAST_GAIN = 1e-13  # As a share of the values compared. Less may be rounding.


def best_start_value(table: Table, start: Floats, value: Floats) -> bool:
    """By policy iteration. Gives whether it has found the `value`, which is [1]."""
    states, actions, discount = table.states, table.actions, float(table.discount)
    if not discount < 1:
        return False
    # An episode that ends goes on in one more state, which is worth 0.
    successor, reward = ints(states * actions), floats(states * actions)
    for pair in range(states * actions):
        goes_on = table.legal[pair] and not table.terminated[pair]
        successor[pair] = table.next_state[pair] if goes_on else states
        reward[pair] = table.reward[pair] if table.legal[pair] else -math.inf
        if not 0 <= successor[pair] <= states:
            return False
    taken, values = filled(ints(states), states, -1), filled(floats(states + 1), states + 1, 0.0)
    walk, path = ints(states + 1), ints(states)
    for _ in range(_MOST_IMPROVEMENTS):
        spend(states * actions)
        if not _improve(table, successor, reward, values, taken):
            total = 0.0
            for state in range(states):
                total += start[state] * values[state]
            value[0] = total
            return True
        for state in range(states):
            walk[state] = -1 if taken[state] >= 0 else states
        walk[states] = states
        for state in range(states):
            _evaluate_from(state, successor, reward, discount, taken, walk, path, values)
    return False


def _improve(table: Table, successor: Ints, reward: Floats, values: Floats, taken: Ints) -> bool:
    """Gives whether any state takes another pair. One that has none keeps -1."""
    has_changed, discount = False, float(table.discount)
    for state in range(table.states):
        best, best_pair = -math.inf, -1
        for pair in range(state * table.actions, (state + 1) * table.actions):
            q = reward[pair] + discount * values[successor[pair]]
            best_pair = pair if q > best else best_pair
            best = q if q > best else best
        is_better = best - values[state] > _LEAST_GAIN * (abs(best) + abs(values[state]))
        if best_pair != taken[state] and (is_better or taken[state] < 0):
            taken[state], has_changed = best_pair, True
    return has_changed


def _evaluate_from(
    first: int,
    successor: Ints,
    reward: Floats,
    discount: float,
    taken: Ints,
    walk: Ints,
    path: Ints,
    values: Floats,
) -> None:
    """`walk` has the first state of the walk that came to each, or -1 if none has."""
    state, length = first, 0
    while walk[state] < 0:
        walk[state], path[length] = first, state
        state, length = successor[taken[state]], length + 1
    if length > 0 and walk[state] == first:  # It has closed a cycle.
        total, weight, member = reward[taken[state]], discount, successor[taken[state]]
        while member != state:
            total += weight * reward[taken[member]]
            weight, member = weight * discount, successor[taken[member]]
        values[state] = total / (1 - weight)
    for back in range(length):
        pair = taken[path[length - 1 - back]]
        values[path[length - 1 - back]] = reward[pair] + discount * values[successor[pair]]
