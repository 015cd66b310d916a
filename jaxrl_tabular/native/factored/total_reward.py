"""The routine behind the planners of discounted reward: from the factors to a proved answer."""

import math

from jaxrl_tabular.compiler.routines import Floats, filled, floats, in_parallel
from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import ACCEPTED, LEAST_ENTROPY, LENIENT, STRICT, Goal
from jaxrl_tabular.contract.request import Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE
from jaxrl_tabular.native.control.bounds.accuracy import is_met_everywhere, least_scale
from jaxrl_tabular.native.control.total_reward import refuse
from jaxrl_tabular.native.factored.backups import empty_backup, write_advantages, write_q
from jaxrl_tabular.native.factored.bounds import first_bounds, follow_actions, second_bounds
from jaxrl_tabular.native.factored.feasibility import infeasible_states
from jaxrl_tabular.native.factored.methods import (
    Iterate,
    Planner,
    evaluate_once,
    first_iterate,
    settle,
)
from jaxrl_tabular.native.factored.model import Model, read_endless
from jaxrl_tabular.native.factored.outlook import note_risks
from jaxrl_tabular.native.factored.policies import given_policy, room_for
from jaxrl_tabular.native.factored.solver import approach, equations_of
from jaxrl_tabular.native.factored.table import FactoredTable

_LOG_POLICY_ROUNDINGS = 16  # In roundings of the model's floats


def plan(
    table: FactoredTable, goal: Goal, rule: Rule, request: Request, patience: int, answer: Estimate
) -> int:
    """It falls short at discount 1, and if it has not done after `patience` improvements."""
    model, states = read_endless(table), table.states
    policy = given_policy(model, rule) if rule.is_given() else room_for(model, rule, 1)
    if rule.is_soft():
        model.valid = model.valid and 0 < rule.temperature < math.inf
    if rule.choice == Choice.EXPLORING:
        model.valid = model.valid and 0 < rule.epsilon <= 1
    if not model.valid or model.discount == 1:
        refuse(model, request, answer)
        return Status.FELL_SHORT if model.valid else Status.INVALID
    planner = Planner(
        model=model,
        lost=infeasible_states(model, policy, rule.is_given()),
        backup=empty_backup(model, rule, policy),
        equations=equations_of(model, policy),
        residual=floats(states),
        allowed=floats(states),
        change=floats(states),
    )
    note_risks(model, planner.backup.outlook, planner.lost)
    # Entropy is a reward too, and its rounding is on the scale of the temperature.
    has_rewards = model.least > 0
    model.least = max(model.least, LEAST_ENTROPY * rule.temperature / (1 - model.discount))

    now = first_iterate(states, request.method, min(goal.limit, patience))
    now.sweeps = request.sweeps
    if request.has_values and has_rewards:  # With none, iteration would never bring it down to 0.
        for state in range(states):
            if abs(request.values[state]) < math.inf and not planner.lost[state]:
                now.values[state] = request.values[state]
    _allow(model, goal, rule, now, 1.0)
    if request.has_policy:
        evaluate_once(planner, follow_actions(planner, rule, request.policy), now)
    errors = floats(states)
    converged = _prove(planner, goal, rule, now, errors)

    answer.error_bound[0] = in_parallel(
        _write, states, model.pass_work(), planner, rule, request, now, errors, answer
    )
    answer.iterations[0], answer.method[0] = now.iterations, _method(rule, now)
    filled(answer.culprits, 2, -1)
    if converged:
        return Status.CONVERGED
    return Status.FELL_SHORT if now.iterations < goal.limit else Status.OUT_OF_ITERATIONS


def _allow(model: Model, goal: Goal, rule: Rule, now: Iterate, strictness: float) -> None:
    """A residual counts once for each step to come."""
    share = strictness * (1 - model.discount)
    absolute = goal.tolerance / 2 if goal.tolerance > 0 else goal.relative * least_scale(model)
    now.relative = share * goal.relative if goal.tolerance == 0 else 0.0
    if rule.is_soft():  # The policy depends on differences of values, beside the temperature.
        fine = _LOG_POLICY_ROUNDINGS * model.rounding.stored * rule.temperature
        absolute, now.relative = min(absolute, fine), 0.0
    filled(now.absolute, model.states, share * absolute + NEGLIGIBLE)


def _prove(planner: Planner, goal: Goal, rule: Rule, now: Iterate, errors: Floats) -> bool:
    """The second attempt goes as far as the arithmetic can."""
    model, scales = planner.model, floats(planner.model.states)
    for attempt in range(2):
        if attempt > 0:
            _allow(model, goal, rule, now, 0.0)
        settle(planner, rule, now)
        for state in range(model.states):
            own = max(abs(now.values[state]), planner.backup.size[state])
            scales[state] = max(own, least_scale(model))
        first_bounds(planner, rule, now.values, errors)
        if is_met_everywhere(model, goal, errors, scales, STRICT):
            return True
        second_bounds(planner, rule, now.values, errors)
        if is_met_everywhere(model, goal, errors, scales, STRICT):
            return True
        if now.iterations >= now.limit:
            return False
    if goal.tolerance == 0 and not is_met_everywhere(model, goal, errors, scales, LENIENT):
        _raise_scales(planner, scales)
    return is_met_everywhere(model, goal, errors, scales, LENIENT)


def _raise_scales(planner: Planner, scales: Floats) -> None:
    """Where rewards cancel, a state's scale is far above its value."""
    model, size = planner.model, planner.backup.size
    for state in range(model.states):
        planner.allowed[state] = ACCEPTED * max(size[state], least_scale(model))
    approach(planner.equations, size, planner.change, planner.allowed)
    for state in range(model.states):
        scales[state] = max(scales[state], planner.change[state])


def _method(rule: Rule, now: Iterate) -> int:
    if rule.is_given():
        return Method.ITERATION if now.iterated else Method.ELIMINATION
    if rule.choice != Choice.GREEDY:
        return Method.NEWTON
    if now.method != Method.ADAPTIVE:
        return now.method
    return Method.MODIFIED_POLICY_ITERATION if now.iterated else Method.POLICY_ITERATION


def _write(
    planner: Planner,
    rule: Rule,
    request: Request,
    now: Iterate,
    errors: Floats,
    answer: Estimate,
    start: int,
    end: int,
) -> float:
    model, backup, largest = planner.model, planner.backup, 0.0
    for state in range(start, end):
        answer.values[state] = -math.inf if planner.lost[state] else now.values[state]
        answer.state_bounds[state], largest = errors[state], max(largest, errors[state])
        answer.policy[state] = 0 if rule.is_given() else backup.action[state]
        answer.endless[state] = planner.lost[state]
        write_q(model, backup, state, answer.q)
        if request.keeps_advantage:
            write_advantages(model, rule, backup, state, answer.advantage)
    return largest
