"""Backward induction, which carries each state's error and scale beside its value."""

import math

from jaxrl_tabular.chains.policies import Policy, mean_under, read_policy
from jaxrl_tabular.chains.rows import ROUNDOFF, SLACK, Rows, Table, read
from jaxrl_tabular.compiler.routines import Floats, Ints, Record, filled, floats, in_parallel
from jaxrl_tabular.planning.bounds.accuracy import ACCEPTED, Goal, least_scale
from jaxrl_tabular.planning.bounds.residuals import backup_error
from jaxrl_tabular.planning.methods.evaluation import mixing_error


class Stages(Record):
    horizon: int
    values: Floats
    q: Floats
    policy: Ints
    error_bound: Floats
    has_advantage: bool
    advantage: Floats


class _Stage(Record):
    """Each array is [S + 1]."""

    values: Floats
    errors: Floats
    scales: Floats


class _Induction(Record):
    later: _Stage
    now: _Stage
    step: int
    worst: float  # The largest error of the later stage
    follows: bool
    weights: Floats
    q: Floats
    reach: Floats  # Of each pair: the most that its Q can be
    tolerance: float
    converged: bool


def _stage(states: int) -> _Stage:
    size = states + 1
    return _Stage(
        values=filled(floats(size), size, 0.0),
        errors=filled(floats(size), size, 0.0),
        scales=filled(floats(size), size, 0.0),
    )


def induct(
    table: Table, goal: Goal, follows: bool, policy: Policy, final: Floats, stages: Stages
) -> int:
    rows, states, pairs = read(table), table.states, table.states * table.actions
    work = _Induction(
        later=_stage(states),
        now=_stage(states),
        step=0,
        worst=0.0,
        follows=follows,
        weights=read_policy(rows, policy) if follows else floats(0),
        q=floats(pairs),
        reach=floats(pairs),
        tolerance=goal.tolerance,
        converged=False,
    )
    for state in range(states):
        value = stages.values[stages.horizon * states + state] = (
            final[state] if rows.valid else math.nan
        )
        work.later.values[state], work.later.scales[state] = value, abs(value)
        work.later.errors[state] = rows.rounding.stored * abs(value)
        work.worst = max(work.worst, work.later.errors[state])
    bound, work.converged = work.worst, rows.valid
    for step in range(stages.horizon - 1, -1, -1):
        work.step = step
        work.worst = in_parallel(_step_back, states, 2 * rows.work, rows, work, stages)
        work.later, work.now, bound = work.now, work.later, max(bound, work.worst)
    stages.error_bound[0] = bound if bound < math.inf else math.inf
    return 0 + work.converged


def _error(rows: Rows, later: _Stage, pair: int, q: float) -> float:
    mean = (q - rows.reward[pair]) / rows.discount if rows.discount > 0 else 0.0
    change, spread = rows.change(pair, later.values, mean)
    # Q was summed from 0, and not in differences.
    arithmetic = 2 * (rows.end[pair] - rows.begin[pair] + 1) * ROUNDOFF * abs(mean)
    carried = rows.change(pair, later.errors, 0.0)[0] * (rows.discount + rows.rounding.discount)
    growth = 1 + 2 * rows.rounding.probability * (spread > 0)
    return backup_error(rows, pair, mean, change, spread) + arithmetic + growth * carried


def _step_back(rows: Rows, work: _Induction, stages: Stages, start: int, end: int) -> float:
    """Gives the largest error, with the rounding to the model's floats."""
    later, now, q, reach, worst = work.later, work.now, work.q, work.reach, 0.0
    for state in range(start, end):
        first = choice = state * rows.actions
        for pair in range(first, first + rows.actions):
            q[pair] = reach[pair] = rows.reward[pair]
            if q[pair] > -math.inf:
                change, spread = rows.change(pair, later.values, 0.0)
                q[pair] += rows.discount * change
                reach[pair] = q[pair] + 2 * (
                    backup_error(rows, pair, 0.0, change, spread) + work.worst
                )
            choice = pair if q[pair] > q[choice] else choice
        value = error = scale = 0.0
        if rows.stop[state] < 0:
            value = mean_under(rows, work.weights, state, q) if work.follows else q[choice]
        for pair in range(first, first + rows.actions if rows.stop[state] < 0 else 0):
            weight = work.weights[pair] if work.follows else float(pair == choice)
            if weight > 0:
                scale += weight * (
                    rows.size[pair] + rows.discount * rows.change(pair, later.scales, 0.0)[0]
                )
            if work.follows and weight > 0:
                mixing = 2 * rows.rounding.stored * abs(q[pair] - value) + mixing_error(rows) * abs(
                    q[pair]
                )
                error += weight * (_error(rows, later, pair, q[pair]) + mixing)
            elif not work.follows and reach[pair] >= value:
                error = max(error, q[pair] - value + _error(rows, later, pair, q[pair]))
        now.values[state], now.errors[state], now.scales[state] = value, error, scale

        error = SLACK * (error + rows.rounding.stored * abs(value))
        wanted = work.tolerance if work.tolerance > 0 else ACCEPTED * max(scale, least_scale(rows))
        if not (error <= wanted and abs(value) <= rows.largest):
            work.converged = False
        worst, row = max(worst, error), work.step * rows.states + state
        stages.values[row], stages.policy[row] = value, choice - first
        for action in range(rows.actions):
            stages.q[row * rows.actions + action] = q[first + action]
            if stages.has_advantage:
                stages.advantage[row * rows.actions + action] = q[first + action] - value
    return worst
