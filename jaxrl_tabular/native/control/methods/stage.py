"""One step of backward induction: Q, and what a greedy, soft or given policy makes of it."""

import math

from jaxrl_tabular.compiler.routines import Flags, Floats, Record, unordered
from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.rule import LOWEST_LOG, Rule
from jaxrl_tabular.native.chains.policies import read_choice
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.control.methods.softmax import uniform_logs

EXP_ROUNDINGS = 2**13  # Ten squarings of a polynomial that has a few
_UNDERFLOW = -700.0


class Level(Record):
    """The values at one step. An infeasible state is marked as `lost`, and holds 0."""

    values: Floats
    lost: Flags
    some_lost: bool


class Stage(Record):
    keeps_advantage: bool
    first: int  # This step's first state among the rows,
    row: int  # and in the results
    inverse: Floats  # One over each pair's total probability
    later: Level
    now: Level
    q: Floats
    tops: Floats  # The best Q of each state
    gaps: Floats  # Of each pair, from that
    weights: Floats  # Of a soft or a given policy


def step_back(
    rows: Rows, rule: Rule, stage: Stage, answer: Estimate, start: int, end: int
) -> float:
    """Gives one over the least that any of these states is paid, in magnitude."""
    paid = _back_up(rows, stage, answer, start, end)
    if rule.is_soft():
        paid += _soften(rows, rule.temperature, stage, answer, start, end)
    elif rule.is_given():
        _follow(rows, rule, stage, start, end)
    elif stage.keeps_advantage:
        for own in range(start * rows.actions, end * rows.actions):
            answer.advantage[stage.row * rows.actions + own] = stage.gaps[own]
    for state in range(start, end):
        answer.values[stage.row + state] = stage.now.values[state]
        if stage.now.lost[state]:
            answer.values[stage.row + state], stage.now.some_lost = -math.inf, True
    return 1 / paid if paid > 0 else math.inf


def _back_up(rows: Rows, stage: Stage, answer: Estimate, start: int, end: int) -> float:
    """Chooses greedily. Gives the least magnitude of a reward that a feasible state can be paid."""
    actions, later, least = rows.actions, stage.later, math.inf
    first, written = stage.first * actions, stage.row * actions
    has_risks = later.some_lost and rows.discount > 0
    for state in range(start, end):
        top, best, paid = -math.inf, 0, math.inf
        for own in range(state * actions, (state + 1) * actions):
            pair, q = first + own, rows.reward[first + own]
            if has_risks and rows.chance(pair, later.lost) > 0:
                q = -math.inf
            if q > -math.inf:
                q += rows.discount * stage.inverse[pair] * rows.weighted_sum(pair, later.values)
                paid = rows.size[pair] if rows.size[pair] < paid else paid
            answer.q[written + own] = stage.q[own] = q
            best, top = own - state * actions if q > top else best, q if q > top else top
        stage.tops[state], stage.now.lost[state] = top, False
        if paid == math.inf:  # It has no safe action.
            place, top = stage.first + state, 0.0
            best = rows.first_with_outcomes(place)
            stage.now.lost[state] = rows.dead_end[place] or rows.stop[place] != 0
            paid = math.inf if stage.now.lost[state] else 0.0
        for own in range(state * actions, (state + 1) * actions):
            stage.gaps[own] = stage.q[own] - top
        stage.now.values[state], answer.policy[stage.row + state] = top, best
        least = paid if paid < least else least
    return least


def _follow(rows: Rows, rule: Rule, stage: Stage, start: int, end: int) -> None:
    for state in range(start, end):
        q, weights = stage.q[state * rows.actions :], stage.weights[state * rows.actions :]
        row, value = stage.row + state if rule.per_step else state, 0.0
        if not read_choice(rows, stage.first + state, rule, row, weights):
            rows.valid = False
        for action in range(rows.actions):
            if weights[action] > 0 and q[action] == -math.inf:
                stage.now.lost[state] = True
            elif weights[action] > 0:
                value += weights[action] * q[action]
        stage.now.values[state] = 0.0 if stage.now.lost[state] else value


def _soften(
    rows: Rows, temperature: float, stage: Stage, answer: Estimate, start: int, end: int
) -> float:
    """Gives the least that entropy adds to the best Q."""
    actions, gaps, weights, least = rows.actions, stage.gaps, stage.weights, math.inf
    written, coldness = stage.row * actions, 1 / temperature
    logs, probabilities = answer.advantage[written:], answer.probabilities[written:]
    for own in unordered(start * actions, end * actions):
        gaps[own] *= coldness
        weights[own] = _exp(gaps[own])
    for state in range(start, end):
        if stage.tops[state] == -math.inf:
            uniform_logs(rows, stage.first + state, logs[state * actions :])
            for own in range(state * actions, (state + 1) * actions):
                probabilities[own] = math.exp(logs[own])
            least = least if stage.now.lost[state] else 0.0
            continue
        total = 0.0
        for own in range(state * actions, (state + 1) * actions):
            total += weights[own]
        share, added = 1 / total, math.log(total)
        for own in range(state * actions, (state + 1) * actions):
            logged = gaps[own] - added
            logs[own] = LOWEST_LOG if logged < LOWEST_LOG and stage.q[own] > -math.inf else logged
            probabilities[own] = weights[own] = weights[own] * share
        stage.now.values[state] += temperature * added
        least = added if added < least else least
    return temperature * least


def _exp(x: float) -> float:
    """For x up to 0, in arithmetic that goes in vectors."""
    y = (x if x > _UNDERFLOW else _UNDERFLOW) * (1 / 1024)
    tail = 1 / 120 + y * (1 / 720 + y * (1 / 5040 + y * (1 / 40320)))
    y = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * tail))))
    power = _fourth(_fourth(_fourth(_fourth(_fourth(y)))))
    return power if x > _UNDERFLOW else 0.0


def _fourth(x: float) -> float:
    return (x * x) * (x * x)
