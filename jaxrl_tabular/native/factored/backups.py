"""Each state's backup under a rule, from an `Outlook`, and a true bound on its error."""

import math

from jaxrl_tabular.compiler.routines import Floats, Ints, Record, filled, floats, ints, unordered
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.native.chains.rows import ROUNDOFF
from jaxrl_tabular.native.control.methods.softmax import QUICK_EXP_ROUNDINGS, Softmax, softmax_for
from jaxrl_tabular.native.factored.model import Model
from jaxrl_tabular.native.factored.outlook import Outlook, empty_outlook
from jaxrl_tabular.native.factored.policies import Policy

_NEGLIGIBLE_LOG = 45  # An action this far behind, in temperatures, has less weight than a rounding.
_NARROW = 2.0**-40  # Floats with a larger roundoff hide that of quick exponentials.


class Backup(Record):
    outlook: Outlook
    policy: Policy  # What the rule has chosen, unless it is given
    value: Floats  # -inf in an infeasible state
    error: Floats
    size: Floats  # The mean magnitude of the policy's reward, with its entropy
    action: Ints  # The first that is best
    q: Floats  # Of each pair, for a soft rule
    softmax: Softmax  # Its `exponents` become the logs of the policy.


def empty_backup(model: Model, rule: Rule, policy: Policy) -> Backup:
    states, soft_states = model.states, model.states if rule.is_soft() else 0
    is_quick = model.rounding.stored > _NARROW
    return Backup(
        outlook=empty_outlook(model),
        policy=policy,
        value=floats(states),
        error=floats(states),
        size=floats(states),
        action=filled(ints(states), states, 0),
        q=floats(soft_states * model.actions),
        softmax=softmax_for(soft_states, model.actions, rule.temperature, is_quick),
    )


def backup_work(model: Model, rule: Rule) -> int:
    is_mixed = rule.is_soft() or rule.choice == Choice.EXPLORING
    return 16 * model.pass_work() if is_mixed else model.pass_work()


def find_best(model: Model, backup: Backup, state: int) -> float:
    """Gives the best Q, which is NaN if a reward is."""
    first, end = _contenders(model, backup, state, 0.0)
    return _best_among(model, backup, state, first, end)


def _contenders(model: Model, backup: Backup, state: int, margin: float) -> tuple[int, int]:
    """A range with all the actions whose Q comes within the `margin` of the last best one's.

    Comparing costs less than ranking, and the range is mostly short.
    """
    actions, known = model.actions, backup.action[state]
    reward = model.reward[state * actions :]
    ahead = backup.outlook.ahead[model.group[state] * actions :]
    level, first, last = reward[known] + ahead[known], known, known
    level -= margin + 2 * model.rounding.reward * abs(level)
    for action in unordered(0, actions):
        is_beaten = reward[action] + ahead[action] < level
        first = min(first, actions if is_beaten else action)
        last = max(last, 0 if is_beaten else action)
    return first, last + 1


def _best_among(model: Model, backup: Backup, state: int, first: int, end: int) -> float:
    reward, top, best = model.reward[state * model.actions :], -math.inf, end - 1
    ahead = backup.outlook.ahead[model.group[state] * model.actions :]
    for action in unordered(first, end):
        top = max(top, reward[action] + ahead[action])
    for action in unordered(first, end - 1):
        best = min(best, action if reward[action] + ahead[action] == top else end)
    backup.action[state] = best if top > -math.inf else model.first_available(state)
    return top


def write_q(model: Model, backup: Backup, state: int, q: Floats) -> None:
    """`q` has a row for each state."""
    actions, first = model.actions, state * model.actions
    reward, ahead = model.reward[first:], backup.outlook.ahead[model.group[state] * actions :]
    row = q[first:]
    for action in unordered(0, actions):
        row[action] = reward[action] + ahead[action]


def back_up(model: Model, rule: Rule, backup: Backup, start: int, end: int) -> float:
    policy = backup.policy
    for state in range(start, end):
        if rule.is_given():
            _follow(model, backup, state)
            continue
        top = backup.value[state] = find_best(model, backup, state)
        policy.count[state], backup.size[state] = 0, 0.0
        if not top > -math.inf:
            continue
        if rule.choice == Choice.GREEDY:
            _take_best(model, backup, state)
        elif rule.is_soft():
            _soften(model, backup, state)
        else:
            _explore(model, backup, state, rule.epsilon)
    return 0.0


def back_up_greedily(model: Model, backup: Backup, state: int, margin: float) -> None:
    """`back_up` and `bound_backups` in one pass over the actions, given the `harmless_margin`."""
    first, end = _contenders(model, backup, state, margin)
    top = backup.value[state] = _best_among(model, backup, state, first, end)
    backup.policy.count[state], backup.size[state], backup.error[state] = 0, 0.0, 0.0
    if top > -math.inf:
        _take_best(model, backup, state)
        backup.error[state] = _error_of_best(model, backup, state, top, first, end)


def _take_best(model: Model, backup: Backup, state: int) -> None:
    backup.policy.add(model, state, backup.action[state], 1.0)
    backup.size[state] = abs(model.reward[state * model.actions + backup.action[state]])


def _follow(model: Model, backup: Backup, state: int) -> None:
    policy, reward = backup.policy, model.reward[state * model.actions :]
    value, size = 0.0 if policy.count[state] > 0 else -math.inf, 0.0
    for entry in range(state * policy.width, state * policy.width + policy.count[state]):
        own = reward[policy.action[entry]]
        value += policy.weight[entry] * (own + backup.outlook.worth[policy.afterstate[entry]])
        size += policy.weight[entry] * abs(own)
    backup.value[state], backup.size[state] = value, size


def _soften(model: Model, backup: Backup, state: int) -> None:
    softmax, first, size = backup.softmax, state * model.actions, 0.0
    write_q(model, backup, state, backup.q)
    softmax.apply(backup.q, state, state + 1, softmax.exponents)
    for action in range(model.actions):
        weight = softmax.probabilities[first + action]
        if weight > 0:
            backup.policy.add(model, state, action, weight)
            surprise = -softmax.temperature * softmax.exponents[first + action]
            size += weight * (abs(model.reward[first + action]) + surprise)
    backup.value[state], backup.size[state] = backup.value[state] + softmax.bonus[state], size


def _explore(model: Model, backup: Backup, state: int, epsilon: float) -> None:
    reward, count = model.reward[state * model.actions :], 0
    ahead = backup.outlook.ahead[model.group[state] * model.actions :]
    for action in unordered(0, model.actions):
        count += 1 if reward[action] + ahead[action] > -math.inf else 0
    for action in range(model.actions):
        if reward[action] + ahead[action] > -math.inf:
            greedy = 1 - epsilon if action == backup.action[state] else 0.0
            backup.policy.add(model, state, action, epsilon / count + greedy)
    _follow(model, backup, state)


def bound_backups(model: Model, rule: Rule, backup: Backup, start: int, end: int) -> float:
    """After `back_up` and `bound_ahead`. It bounds what the chosen policy earns too."""
    for state in range(start, end):
        value, error = backup.value[state], 0.0
        if value == -math.inf:
            backup.error[state] = 0.0
            continue
        if rule.is_soft():
            floor = value - _NEGLIGIBLE_LOG * rule.temperature
            error = _error_of_best(model, backup, state, floor, 0, model.actions)
            # The temperature's own rounding, the exponentials, their sum, and its log
            exponential = QUICK_EXP_ROUNDINGS if backup.softmax.is_quick else 4
            arithmetic = (exponential + model.actions + 8) * ROUNDOFF
            error += rule.temperature * arithmetic + ROUNDOFF * abs(value)
            error += (model.rounding.stored + arithmetic) * _entropy(model, backup, state)
        elif not rule.is_given():
            pair = state * model.actions + backup.action[state]
            top = model.reward[pair] + backup.outlook.worth[model.after(pair)]
            error = _error_of_best(model, backup, state, top, 0, model.actions)
        if rule.is_given() or rule.choice == Choice.EXPLORING:
            error += _error_of_mean(model, backup, state, rule.choice != Choice.ACTIONS)
        backup.error[state] = error
    return 0.0


def _error_of_best(
    model: Model, backup: Backup, state: int, floor: float, first: int, end: int
) -> float:
    """An action passes on only as much of its error as could lift it above the `floor`."""
    row, share, error = model.group[state] * model.actions, model.rounding.reward, 0.0
    reward = model.reward[state * model.actions :]
    ahead, doubt = backup.outlook.ahead[row:], backup.outlook.doubt[row:]
    for action in unordered(first, end):
        lead = reward[action] + ahead[action] - floor
        own = doubt[action] + share * abs(reward[action]) + (lead if lead < 0 else 0.0)
        error = max(error, own if lead > -math.inf else 0.0)
    return error


def _entropy(model: Model, backup: Backup, state: int) -> float:
    """Times the temperature."""
    policy, logs, entropy = backup.policy, backup.softmax.exponents[state * model.actions :], 0.0
    for entry in range(state * policy.width, state * policy.width + policy.count[state]):
        entropy -= policy.weight[entry] * logs[policy.action[entry]]
    return backup.softmax.temperature * entropy


def _error_of_mean(model: Model, backup: Backup, state: int, is_rounded: bool) -> float:
    policy, outlook, error = backup.policy, backup.outlook, 0.0
    rounding = 2 * model.rounding.stored if is_rounded else 0.0
    arithmetic = (2 * policy.count[state] + 3) * ROUNDOFF
    for entry in range(state * policy.width, state * policy.width + policy.count[state]):
        reward = model.reward[state * model.actions + policy.action[entry]]
        q = reward + outlook.worth[policy.afterstate[entry]]
        own = outlook.error[policy.afterstate[entry]] + model.rounding.reward * abs(reward)
        mixing = rounding * abs(q - backup.value[state]) + arithmetic * abs(q)
        error += policy.weight[entry] * (own + mixing)
    return error * (1 + rounding)


def write_advantages(model: Model, rule: Rule, backup: Backup, state: int, into: Floats) -> None:
    """Q - V; or the log of a soft policy, which is uniform in an infeasible state."""
    first, value, count = state * model.actions, backup.value[state], 0
    ahead = backup.outlook.ahead[model.group[state] * model.actions :]
    if not rule.is_soft():
        for action in range(model.actions):
            q = model.reward[first + action] + ahead[action]
            into[first + action] = q - value if value > -math.inf else -math.inf
    elif value > -math.inf:
        for pair in unordered(first, first + model.actions):
            into[pair] = backup.softmax.exponents[pair]
    else:
        for pair in range(first, first + model.actions):
            count += 1 if model.reward[pair] > -math.inf else 0
        for pair in range(first, first + model.actions):
            is_named = count == 0 or model.reward[pair] > -math.inf
            into[pair] = -math.log(count if count > 0 else model.actions) if is_named else -math.inf
