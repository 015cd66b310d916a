"""The routines that solve the equations of `planning.equations`, or their transposes."""

import math

from jaxrl_tabular.compiler.routines import Floats, copied, filled, floats, spend, unordered
from jaxrl_tabular.contract.estimate import Status
from jaxrl_tabular.native.factored.model import Model, enter, read_endless, survey, unread_model
from jaxrl_tabular.native.factored.policies import (
    Policy,
    empty_policy,
    step,
    take_weights,
    widest_row,
)
from jaxrl_tabular.native.factored.solver import equations_of, solve
from jaxrl_tabular.native.factored.table import FactoredTable

_ROUNDINGS = 16  # Of the model's floats: the error that iteration may leave


def solve_equations(
    table: FactoredTable, weights: Floats, transpose: bool, by_state: Floats, answer: Floats
) -> int:
    model, states, actions = read_endless(table), table.states, table.actions
    if not model.valid:
        return Status.INVALID
    policy = empty_policy(model, widest_row(model, weights, states))
    _take(model, policy, weights)
    by_pair, pair_answer = by_state[states:], answer[states:]
    b, x = copied(floats(states), states, by_state), floats(states)
    if transpose:
        _push_pairs(model, policy.between, by_pair, b)
    else:
        for state in range(states):
            for entry in range(state * policy.width, state * policy.width + policy.count[state]):
                b[state] += policy.weight[entry] * by_pair[state * actions + policy.action[entry]]
    if not solve(equations_of(model, policy), b, x, transpose, _ROUNDINGS * table.roundoff):
        return Status.FELL_SHORT
    copied(answer, states, x)
    if transpose:
        copied(pair_answer, states * actions, by_pair)
        for state in range(states):
            for entry in range(state * policy.width, state * policy.width + policy.count[state]):
                pair = state * actions + policy.action[entry]
                pair_answer[pair] = by_pair[pair] + policy.weight[entry] * x[state]
    else:
        model.transition.means(x, policy.between)
        for state in range(states):
            for pair in range(state * actions, (state + 1) * actions):
                change = model.discount * policy.between[model.after(pair)] - x[state]
                is_available = model.reward[pair] > -math.inf
                pair_answer[pair] = by_pair[pair] + (change if is_available else 0.0)
    return Status.CONVERGED


def _take(model: Model, policy: Policy, weights: Floats) -> None:
    for state in range(model.states):
        take_weights(model, policy, state, weights[state * model.actions :])
    spend(model.states * model.actions)


def _push_pairs(model: Model, between: Floats, by_pair: Floats, b: Floats) -> None:
    """Each available pair's number leaves its own state, and goes where the pair leads."""
    filled(between, model.transition.afterstates, 0.0)
    for state in range(model.states):
        for pair in range(state * model.actions, (state + 1) * model.actions):
            if by_pair[pair] != 0 and model.reward[pair] > -math.inf:
                between[model.after(pair)] += model.discount * by_pair[pair]
                b[state] -= by_pair[pair]
    arriving = floats(model.states)
    model.transition.push(between, arriving)
    for state in unordered(0, model.states):
        b[state] += arriving[state]


def add_up(
    table: FactoredTable,
    horizon: int,
    weights: Floats,
    transpose: bool,
    given: Floats,
    answer: Floats,
) -> int:
    """Values from the last step back, or visits from the first on."""
    model, states = unread_model(table), table.states
    policy = empty_policy(model, widest_row(model, weights, horizon * states))
    last, sums = floats(states), filled(floats(states), states, 0.0)
    for turn in range(horizon + 1):
        time = turn if transpose else horizon - turn
        if turn > 0:
            acting = time - 1 if transpose else time
            if enter(model, table, acting):
                survey(model)
            _take(model, policy, weights[acting * states * table.actions :])
            step(model, policy, last, sums, transpose)
        for state in unordered(0, states):
            answer[time * states + state] = last[state] = sums[state] + given[time * states + state]
    return Status.CONVERGED if model.valid else Status.INVALID
