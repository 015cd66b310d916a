"""A policy as the list of each state's actions, and its step through the afterstates."""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    filled,
    floats,
    in_parallel,
    ints,
    spend,
    unordered,
)
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.native.factored.model import Model


class Policy(Record):
    """A state's entries begin at `state * width`. Their weights sum to 1. With none, it stops."""

    width: int
    count: Ints
    action: Ints
    afterstate: Ints
    weight: Floats
    between: Floats  # Room for a number for each afterstate

    def add(self, model: Model, state: int, action: int, weight: float) -> None:
        entry = state * self.width + self.count[state]
        self.action[entry], self.weight[entry] = action, weight
        self.afterstate[entry] = model.after(state * model.actions + action)
        self.count[state] += 1

    def mean(self, state: int, by_afterstate: Floats) -> float:
        total, first = 0.0, state * self.width
        for entry in range(first, first + self.count[state]):
            total += self.weight[entry] * by_afterstate[self.afterstate[entry]]
        return total

    def entries(self, model: Model) -> int:
        count = 0
        for state in unordered(0, model.states):
            count += self.count[state]
        return count


def empty_policy(model: Model, width: int) -> Policy:
    room = model.states * width
    return Policy(
        width=width,
        count=filled(ints(model.states), model.states, 0),
        action=ints(room),
        afterstate=ints(room),
        weight=floats(room),
        between=floats(model.transition.afterstates),
    )


def widest_row(model: Model, weights: Floats, rows: int) -> int:
    """The most actions that a row of `weights` takes."""
    widest = 1
    for row in range(rows):
        count, own = 0, weights[row * model.actions :]
        for action in unordered(0, model.actions):
            count += 1 if own[action] > 0 else 0
        widest = max(widest, count)
    return widest


def room_for(model: Model, rule: Rule, horizon: int) -> Policy:
    if rule.choice == Choice.PROBABILITIES:
        rows = model.states * horizon if rule.per_step else model.states
        return empty_policy(model, widest_row(model, rule.probabilities, rows))
    is_certain = rule.choice == Choice.GREEDY or rule.choice == Choice.ACTIONS
    return empty_policy(model, 1 if is_certain else model.actions)


def take_weights(model: Model, policy: Policy, state: int, weights: Floats) -> bool:
    """Those of its available actions, over their sum. Gives whether they were a sound choice."""
    reward, total, is_sound = model.reward[state * model.actions :], 0.0, True
    policy.count[state] = 0
    for action in range(model.actions):
        if weights[action] != 0:
            if weights[action] > 0 and reward[action] > -math.inf:
                policy.add(model, state, action, weights[action])
                total += weights[action]
            else:
                is_sound = False
    for entry in range(state * policy.width, state * policy.width + policy.count[state]):
        policy.weight[entry] /= total
    return is_sound and sums_to_one(total, model.actions)


def take_rule(model: Model, policy: Policy, state: int, rule: Rule, row: int) -> None:
    """From this row of a given policy. A traced one may be invalid, and the model then is too."""
    reward = model.reward[state * model.actions :]
    if rule.choice == Choice.PROBABILITIES:
        is_sound = take_weights(model, policy, state, rule.probabilities[row * model.actions :])
    else:
        action, policy.count[state] = rule.actions[row], 0
        is_sound = 0 <= action < model.actions and reward[action] > -math.inf
        if is_sound:
            policy.add(model, state, action, 1.0)
    if not is_sound and reward[model.first_available(state)] > -math.inf:
        model.valid = False


def given_policy(model: Model, rule: Rule) -> Policy:
    policy = room_for(model, rule, 1)
    for state in range(model.states):
        take_rule(model, policy, state, rule, state)
    spend(model.states * policy.width)
    return policy


def step(model: Model, policy: Policy, x: Floats, into: Floats, transpose: bool) -> None:
    """The discounted mean of the next state's x; or transposed, the visits that x leads to."""
    states, between, discount = model.states, policy.between, model.discount
    if not transpose:
        model.transition.means(x, between)
        in_parallel(_follow, states, states * (policy.width + 1), policy, discount, into)
        return
    filled(between, model.transition.afterstates, 0.0)
    for state in range(states):
        share, first = discount * x[state], state * policy.width
        for entry in range(first, first + policy.count[state]):
            between[policy.afterstate[entry]] += share * policy.weight[entry]
    spend(states * (policy.width + 1))
    model.transition.push(between, into)


def _follow(policy: Policy, discount: float, into: Floats, start: int, end: int) -> float:
    count, afterstate, between = policy.count, policy.afterstate, policy.between
    if policy.width == 1:  # A lone action has a weight of 1.
        for state in range(start, end):
            into[state] = discount * between[afterstate[state]] if count[state] > 0 else 0.0
    else:
        for state in range(start, end):
            into[state] = discount * policy.mean(state, between)
    return 0.0
