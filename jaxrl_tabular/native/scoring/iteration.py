"""Backups of a policy in each lane. Chains with much fill-in mostly mix fast, so few serve."""

import math

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    anywhere,
    filled,
    flat,
    like,
    scratch,
    spend,
)
from jaxrl_tabular.native.chains.policies import all_states
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.scoring.runs import Runs, greedy_weights
from jaxrl_tabular.native.scoring.widths import Width

_FAST_MIXING = 0.85  # The most that a backup may leave of the range of the changes


def can_iterate(discount: float, actions: int) -> bool:
    return discount < 1 and actions <= LANES


def iterate(
    rows: Rows, shares: Floats, start: Floats, runs: Runs, which: Ints, count: int, width: Width
) -> int:
    """Gives how many of these runs are left for the fallback. They move to the front of `which`."""
    if not (can_iterate(rows.discount, rows.actions) and rows.valid):
        return count
    states, left = rows.states, 0
    members, weights = all_states(states), width.room(states * rows.actions)
    x = filled(width.room(states + 1), states + 1, 0.0)
    tolerance, is_met, at_once = width.room(1), width.room(1), width.count()
    for group in range((count + at_once - 1) // at_once):
        to_go = count - group * at_once
        lane_runs = width.lane_runs(which[group * at_once :], to_go)
        greedy_weights(rows, members, states, runs.q, lane_runs, weights)
        for lane in range(at_once):
            flat(tolerance)[lane] = runs.tolerance[lane_runs[lane]]
            for state in range(states):
                flat(x)[state * at_once + lane] = runs.first_guess(states, lane_runs[lane], state)
        with scratch():
            is_met[0] = 1.0 if _back_up(rows, shares, weights, x, tolerance[0]) else 0.0
        for lane in range(min(at_once, to_go)):
            run, total = lane_runs[lane], 0.0
            for state in range(states):
                runs.values[run * states + state] = value = flat(x)[state * at_once + lane]
                total += start[state] * value
            runs.value[run] = total
            if flat(is_met)[lane] == 0:
                which[left], left = run, left + 1
    return left


def _back_up(rows: Rows, shares: Floats, weights: Lanes, values: Lanes, tolerance: Lanes) -> Lanes:
    """Improves a guess of [S + 1] `values`. Gives whether each lane came within `tolerance`.

    The range of a backup's changes bounds all that are to come (MacQueen, 1966). A lane stops when
    that is small or shrinks slowly, so what it finds does not depend on the others.
    """
    change, horizon = like(tolerance, rows.states), rows.discount / (1 - rows.discount)
    is_met, is_going, before = False, True, math.inf
    while anywhere(is_going):
        low = high = 0.0
        for state in range(rows.states):
            total = 0.0
            for pair in range(state * rows.actions, (state + 1) * rows.actions):
                if anywhere(weights[pair] > 0):
                    total += weights[pair] * _action_value(rows, shares, pair, values)
            change[state] = total - values[state]
            if state == 0 and not rows.can_end:
                low = high = change[0]
            low, high = min(low, change[state]), max(high, change[state])
        if is_going:
            is_met = (high - low) * horizon <= tolerance
            to_come = horizon * (low + high) / 2 if is_met else 0.0
            for state in range(rows.states):
                values[state] += change[state] + to_come
            is_going = not is_met and high - low < _FAST_MIXING * before
        before = high - low
        spend(rows.work)
    return is_met


def _action_value(rows: Rows, shares: Floats, pair: int, values: Lanes) -> Lanes:
    successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
    ahead = probability[0] * values[successor[0]]
    for k in range(1, rows.end[pair] - rows.begin[pair]):
        ahead += probability[k] * values[successor[k]]
    return rows.reward[pair] + shares[pair] * ahead
