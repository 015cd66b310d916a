"""Backups of a policy in each lane. Chains with much fill-in mostly mix fast, so few serve."""

import math

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    filled,
    flat,
    like,
    scratch,
    spend,
)
from jaxrl_tabular.native.chains.policies import all_states
from jaxrl_tabular.native.chains.rows import Rows, Table, read
from jaxrl_tabular.native.scoring.runs import Runs, greedy_weights
from jaxrl_tabular.native.scoring.widths import Width

_FAST_MIXING = 0.85  # The most that a backup may leave of the range of the changes


def iterate(table: Table, start: Floats, runs: Runs, which: Ints, count: int, width: Width) -> int:
    """Gives how many of these runs are left for the fallback. They move to the front of `which`."""
    if table.discount == 1 or table.actions > LANES:
        return count
    rows, states, left = read(table), table.states, 0
    if not rows.valid:
        return count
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
            is_met[0] = _back_up(rows, weights, x, tolerance[0])
        for lane in range(min(at_once, to_go)):
            run, total = lane_runs[lane], 0.0
            for state in range(states):
                runs.values[run * states + state] = value = flat(x)[state * at_once + lane]
                total += start[state] * value
            runs.value[run] = total
            if flat(is_met)[lane] == 0:
                which[left], left = run, left + 1
    return left


def _back_up(rows: Rows, weights: Lanes, values: Lanes, tolerance: Lanes) -> Lanes:
    """Improves a guess of [S + 1] `values`. Gives 1 in the lanes that come within `tolerance`.

    The range of a backup's changes bounds all that are to come (MacQueen, 1966). A lane stops when
    that is small or shrinks slowly, so what it finds does not depend on the others. Lanes cannot
    branch, so `going`, `done` and `met` are masks of 0 or 1.
    """
    change, horizon = like(tolerance, rows.states), rows.discount / (1 - rows.discount)
    zero = 0.0 * tolerance
    met, going, before = zero, zero + 1, zero + math.inf
    while going > 0:
        low = high = zero
        for state in range(rows.states):
            total = zero
            for pair in range(state * rows.actions, (state + 1) * rows.actions):
                if weights[pair] > 0:
                    total += weights[pair] * _action_value(rows, pair, values)
            change[state] = total - values[state]
            if state == 0 and not rows.can_end:
                low = high = change[0]
            low, high = min(low, change[state]), max(high, change[state])
        done = going * ((high - low) * horizon <= tolerance)
        to_come = done * horizon * (low + high) / 2
        for state in range(rows.states):
            values[state] += going * change[state] + to_come
        met, going = met + done, (going - done) * (high - low < _FAST_MIXING * before)
        before = high - low
        spend(rows.work)
    return met


def _action_value(rows: Rows, pair: int, values: Lanes) -> Lanes:
    successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
    ahead, total = probability[0] * values[successor[0]], probability[0]
    for k in range(1, rows.end[pair] - rows.begin[pair]):
        ahead += probability[k] * values[successor[k]]
        total += probability[k]
    return rows.reward[pair] + rows.discount / total * ahead
