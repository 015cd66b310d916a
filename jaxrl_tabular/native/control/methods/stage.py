"""One step of backward induction: Q, and what a greedy, soft or given policy makes of it."""

import math

from jaxrl_tabular.compiler.routines import Flags, Floats, Record, unordered
from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.native.chains.policies import read_choice
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.control.methods.softmax import Softmax, uniform_logs


class Level(Record):
    """The values at one step. An infeasible state holds 0."""

    values: Floats
    infeasible: Flags
    has_infeasible: bool


class Stage(Record):
    keeps_advantage: bool
    first: int  # This step's first state among the rows,
    row: int  # and in the results
    inverse: Floats  # One over each pair's total probability
    later: Level
    now: Level
    q: Floats
    softmax: Softmax
    weights: Floats  # Of a soft or a given policy


def step_back(
    rows: Rows, rule: Rule, stage: Stage, answer: Estimate, start: int, end: int
) -> float:
    """Gives one over the least magnitude of these states' rewards, entropy included."""
    reward_size = _back_up(rows, stage, answer, start, end)
    if rule.is_soft():
        reward_size += _soften(rows, stage, answer, start, end)
    elif rule.is_given():
        _follow(rows, rule, stage, start, end)
    elif stage.keeps_advantage:
        for state in range(start, end):
            for own in range(state * rows.actions, (state + 1) * rows.actions):
                advantage = stage.q[own] - stage.now.values[state]
                answer.advantage[stage.row * rows.actions + own] = advantage
    for state in range(start, end):
        answer.values[stage.row + state] = stage.now.values[state]
        if stage.now.infeasible[state]:
            answer.values[stage.row + state], stage.now.has_infeasible = -math.inf, True
    return 1 / reward_size if reward_size > 0 else math.inf


def _back_up(rows: Rows, stage: Stage, answer: Estimate, start: int, end: int) -> float:
    """Chooses greedily. Gives the least magnitude of a reward in a feasible state."""
    actions, later, least = rows.actions, stage.later, math.inf
    first, written = stage.first * actions, stage.row * actions
    has_risks = later.has_infeasible and rows.discount > 0
    for state in range(start, end):
        top, best, reward_size = -math.inf, 0, math.inf
        for own in range(state * actions, (state + 1) * actions):
            pair, q = first + own, rows.reward[first + own]
            if has_risks and rows.chance(pair, later.infeasible) > 0:
                q = -math.inf
            if q > -math.inf:
                q += rows.discount * stage.inverse[pair] * rows.weighted_sum(pair, later.values)
                reward_size = rows.size[pair] if rows.size[pair] < reward_size else reward_size
            answer.q[written + own] = stage.q[own] = q
            best, top = own - state * actions if q > top else best, q if q > top else top
        stage.now.infeasible[state] = False
        if reward_size == math.inf:  # It has no safe action.
            place, top = stage.first + state, 0.0
            best = rows.first_with_outcomes(place)
            stage.now.infeasible[state] = rows.dead_end[place] or rows.stop[place] != 0
            reward_size = math.inf if stage.now.infeasible[state] else 0.0
        stage.now.values[state], answer.policy[stage.row + state] = top, best
        least = reward_size if reward_size < least else least
    return least


def _follow(rows: Rows, rule: Rule, stage: Stage, start: int, end: int) -> None:
    for state in range(start, end):
        q, weights = stage.q[state * rows.actions :], stage.weights[state * rows.actions :]
        row, value = stage.row + state if rule.per_step else state, 0.0
        if not read_choice(rows, stage.first + state, rule, row, weights):
            rows.valid = False
        for action in range(rows.actions):
            if weights[action] > 0 and q[action] == -math.inf:
                stage.now.infeasible[state] = True
            elif weights[action] > 0:
                value += weights[action] * q[action]
        stage.now.values[state] = 0.0 if stage.now.infeasible[state] else value


def _soften(rows: Rows, stage: Stage, answer: Estimate, start: int, end: int) -> float:
    """Gives the least that entropy adds to the best Q."""
    actions, softmax, least = rows.actions, stage.softmax, math.inf
    written, weights = stage.row * actions, softmax.probabilities
    logs, probabilities = answer.advantage[written:], answer.probabilities[written:]
    softmax.apply(stage.q, start, end, logs)
    for own in unordered(start * actions, end * actions):
        probabilities[own] = weights[own]
    for state in range(start, end):
        bonus = softmax.bonus[state]
        if softmax.top[state] > -math.inf:
            stage.now.values[state] += bonus
        else:
            uniform_logs(rows, stage.first + state, logs[state * actions :])
            for own in range(state * actions, (state + 1) * actions):
                probabilities[own] = math.exp(logs[own])
            bonus = math.inf if stage.now.infeasible[state] else 0.0
        least = bonus if bonus < least else least
    return least
