"""Backward induction with one error bound for all states, which leaves a step little else to do."""

import math

from jaxrl_tabular.chains.policies import Policy
from jaxrl_tabular.chains.rows import ROUNDOFF, SLACK, Rows
from jaxrl_tabular.chains.stages import Steps, inverse_totals
from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    copied,
    filled,
    floats,
    in_parallel,
    unordered,
)
from jaxrl_tabular.planning.bounds.accuracy import AIM, Goal, least_scale
from jaxrl_tabular.planning.methods.total_reward import LOWEST_LOG

_EXP_ROUNDINGS = 2**13  # Ten squarings of a polynomial that has a few
_UNDERFLOW = -700.0


class Choice(Record):
    """As `run` takes it: by a given policy, by a softmax, or else the best action."""

    follows: bool
    per_step: bool
    policy: Policy
    soft: bool
    temperature: float


class Stages(Record):
    values: Floats
    q: Floats
    policy: Ints
    error_bound: Floats
    has_advantage: bool
    advantage: Floats  # Q - V from unrounded values, or with a temperature the log of the policy
    probabilities: Floats  # Of a soft policy


class _Work(Record):
    first: int  # This step's first state among the rows,
    row: int  # and in the results
    inverse: Floats
    later: Floats
    values: Floats
    tops: Floats  # The best Q of each state
    gaps: Floats  # Of each pair, from that
    weights: Floats


def is_quickly_solved(
    rows: Rows, steps: Steps, goal: Goal, choice: Choice, final: Floats, stages: Stages
) -> bool:
    """Whether the one bound is small enough in every state. If not, `stages` is of no use."""
    states, pairs, size, longest = steps.states, steps.states * rows.actions, 0.0, 1
    for pair in range(rows.states * rows.actions):
        size, longest = max(size, rows.size[pair]), max(longest, rows.end[pair] - rows.begin[pair])
    work = _Work(
        first=0,
        row=0,
        inverse=inverse_totals(rows),
        later=copied(filled(floats(rows.states + 1), rows.states + 1, 0.0), states, final),
        values=filled(floats(rows.states + 1), rows.states + 1, 0.0),
        tops=floats(states),
        gaps=floats(pairs),
        weights=floats(pairs),
    )
    copied(stages.values[steps.horizon * states :], states, final)
    low, high, _ = _range(rows, work.later, states)
    bound = error = rows.rounding.stored * max(high, -low)
    entropy, scale = choice.temperature * math.log(rows.actions), 0.0
    cost = (rows.work + 8 * choice.soft * rows.states * rows.actions) // rows.states * states
    for step in range(steps.horizon - 1, -1, -1):
        work.first, work.row, rounding = steps.enter(rows, step), step * states, rows.rounding
        # As in `backup_error`, with the range of the values for each pair's own spread
        error *= rows.discount + rounding.discount
        error += (
            rounding.reward * size
            + rounding.probability * (high - low) * (longest > 1)
            + rounding.absolute
        )
        error += (rounding.discount + (2 * longest + 8) * ROUNDOFF) * max(high, -low)
        error += (
            rounding.stored * entropy
            + (_EXP_ROUNDINGS + rows.actions) * ROUNDOFF * choice.temperature
        )
        paid = _inverse(in_parallel(_step_back, states, cost, rows, choice, work, stages))
        work.later, work.values = work.values, work.later
        low, high, nearest = _range(rows, work.later, states)
        scale = max(paid + rows.discount * scale * (not rows.can_end), nearest)
        shown = SLACK * (error + (rounding.stored + 2 * ROUNDOFF) * max(high, -low))
        wanted = goal.tolerance if goal.tolerance > 0 else AIM * max(scale, least_scale(rows))
        if not (shown <= wanted and max(high, -low) <= rows.largest):
            return False
        bound = max(bound, shown)
    stages.error_bound[0] = bound
    return True


def _range(rows: Rows, values: Floats, count: int) -> tuple[float, float, float]:
    """The least and the greatest, with the end's if episodes can end; and the least magnitude."""
    low = high = 0.0 if rows.can_end else values[0]
    nearest = math.inf
    for i in unordered(0, count):
        low, high, nearest = min(low, values[i]), max(high, values[i]), min(nearest, abs(values[i]))
    return low, high, nearest


def _exp(x: float) -> float:
    """For x up to 0, in arithmetic that goes in vectors."""
    y = (x if x > _UNDERFLOW else _UNDERFLOW) * (1 / 1024)
    y = 1 + y * (
        1
        + y
        * (
            1 / 2
            + y
            * (
                1 / 6
                + y * (1 / 24 + y * (1 / 120 + y * (1 / 720 + y * (1 / 5040 + y * (1 / 40320)))))
            )
        )
    )
    return _fourth(_fourth(_fourth(_fourth(_fourth(y))))) * (x > _UNDERFLOW)


def _inverse(x: float) -> float:
    return 1 / x if x > 0 else math.inf


def _fourth(x: float) -> float:
    return (x * x) * (x * x)


def _step_back(
    rows: Rows, choice: Choice, work: _Work, stages: Stages, start: int, end: int
) -> float:
    """Gives one over the least that any of these states is paid, in magnitude."""
    actions, later, gaps, weights, least = (
        rows.actions,
        work.later,
        work.gaps,
        work.weights,
        math.inf,
    )
    first, written = work.first * actions, work.row * actions
    for state in range(start, end):
        top, best, paid = -math.inf, 0, math.inf
        for own in range(state * actions, (state + 1) * actions):
            q = rows.reward[first + own]
            if q > -math.inf:
                q += (
                    rows.discount
                    * work.inverse[first + own]
                    * rows.weighted_sum(first + own, later)
                )
                paid = rows.size[first + own] if rows.size[first + own] < paid else paid
            stages.q[written + own] = gaps[own] = q
            best, top = own - state * actions if q > top else best, q if q > top else top
        work.tops[state], stages.policy[work.row + state] = top, best
        for own in range(state * actions, (state + 1) * actions):
            gaps[own] -= top if top > -math.inf else 0.0
        work.values[state] = stages.values[work.row + state] = top if top > -math.inf else 0.0
        least = 0.0 if top == -math.inf else paid if paid < least else least
    if not choice.soft:
        copied(
            stages.advantage[written + start * actions :],
            (end - start) * actions * stages.has_advantage,
            gaps[start * actions :],
        )
        return _inverse(least)

    coldness, lowest = 1 / choice.temperature, math.inf
    for own in unordered(start * actions, end * actions):
        gaps[own] *= coldness
        weights[own] = _exp(gaps[own])
    for state in range(start, end):
        total = 0.0
        if work.tops[state] == -math.inf:
            filled(gaps[state * actions :], actions, 0.0)
            filled(weights[state * actions :], actions, 1.0)
        for own in range(state * actions, (state + 1) * actions):
            total += weights[own]
        share, added = 1 / total, math.log(total)
        for own in range(state * actions, (state + 1) * actions):
            logged = gaps[own] - added
            stages.advantage[written + own] = (
                LOWEST_LOG if -math.inf < logged < LOWEST_LOG else logged
            )
            stages.probabilities[written + own] = weights[own] * share
        added = added * choice.temperature if work.tops[state] > -math.inf else 0.0
        work.values[state] += added
        stages.values[work.row + state], lowest = (
            work.values[state],
            added if added < lowest else lowest,
        )
    return _inverse(least + lowest)
