"""The routines behind the planners of total reward: from a model's arrays to a proved answer."""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    filled,
    flags,
    in_parallel,
    ints,
)
from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import LEAST_ENTROPY, Goal
from jaxrl_tabular.contract.request import Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.native.chains.policies import read_policy
from jaxrl_tabular.native.chains.rows import Rows, Table, read_endless
from jaxrl_tabular.native.control.bounds.accuracy import LAST_ATTEMPT, Proof, refine
from jaxrl_tabular.native.control.bounds.plateaus import bound_across_plateaus
from jaxrl_tabular.native.control.bounds.residuals import measure
from jaxrl_tabular.native.control.methods.backups import back_up
from jaxrl_tabular.native.control.methods.episodic import lifted, reduce, unreduced
from jaxrl_tabular.native.control.methods.evaluation import fixed_plan, stop_loops
from jaxrl_tabular.native.control.methods.feasibility import (
    rule_out_infeasible,
    rule_out_infeasible_under,
)
from jaxrl_tabular.native.control.methods.newton import mixing_plan
from jaxrl_tabular.native.control.methods.nodes import STOP, separate
from jaxrl_tabular.native.control.methods.plan import Plan, Progress, leak_of, no_progress
from jaxrl_tabular.native.control.methods.policy_iteration import Greedy, greedy_plan
from jaxrl_tabular.native.control.methods.softmax import log_softmax, uniform_logs


def optimise(table: Table, goal: Goal, request: Request, answer: Estimate) -> int:
    rows, states = read_endless(table), table.states
    if not rows.valid:
        return _refuse(rows, request, answer)
    lost = rule_out_infeasible(rows)
    policy, reduction = filled(ints(states), states, STOP), unreduced(rows)
    for state in range(states if request.has_policy else 0):
        pair = state * rows.actions + request.policy[state]
        if 0 <= request.policy[state] < rows.actions and rows.reward[pair] > -math.inf:
            policy[state] = pair
    if rows.discount == 1:
        reduce(rows, reduction, policy, request.has_policy)
    plan = greedy_plan(reduction.rows, reduction.nodes, policy, goal.limit)
    progress, plan.guessed = plan.progress, request.has_values
    _begin(rows, request, progress)
    is_settled = False
    if request.method != Method.VALUE_ITERATION:
        plan.method, plan.sweeps = request.method, request.sweeps
    elif rows.discount < 1:
        is_settled, plan.guessed = back_up(rows, goal, progress), True
    if request.method == Method.IN_PLACE:
        for i in range(states):
            plan.order[i] = min(max(request.order[i], 0), states - 1)
    proof = _prove(reduction.rows, plan, goal)

    policy = lifted(rows, reduction, plan.policy, answer.endless)
    for state in range(states):
        root = reduction.nodes.root[state]
        progress.values[state], proof.errors[state] = progress.values[root], proof.errors[root]
        if policy[state] == STOP:
            answer.policy[state] = rows.first_with_outcomes(state)
        else:
            answer.policy[state] = policy[state] - state * rows.actions
        lost[state] = lost[state] or reduction.doomed[state]
    if reduction.changed:
        plan = greedy_plan(rows, separate(states), policy, goal.limit)
        plan.progress = progress
        proof.residuals = measure(rows, plan)
    method = Method.MODIFIED_POLICY_ITERATION if progress.iterated else Method.POLICY_ITERATION
    stayed_in_place = request.method == Method.IN_PLACE and plan.parts.count == 0
    if is_settled or (stayed_in_place and rows.discount < 1):
        method = Method.VALUE_ITERATION
    return _report(rows, request, plan, proof, lost, method, answer)


def _prove(rows: Rows, plan: Greedy, goal: Goal) -> Proof:
    """At discount 1, more digits would only lead the policy to dawdle on a plateau."""
    progress = plan.progress
    proof = refine(rows, plan, goal, 1, 1 if rows.discount == 1 else LAST_ATTEMPT)
    if proof.converged or rows.discount < 1 or progress.culprit >= 0:
        return proof
    proof = bound_across_plateaus(rows, plan, goal)
    progress.stuck = False
    return proof if proof.converged else refine(rows, plan, goal, 2, LAST_ATTEMPT)


def evaluate(table: Table, goal: Goal, rule: Rule, request: Request, answer: Estimate) -> int:
    rows = read_endless(table)
    weights, progress = read_policy(rows, rule), no_progress(rows.states, goal.limit)
    if not rows.valid:
        return _refuse(rows, request, answer)
    lost = rule_out_infeasible_under(rows, weights)
    _stop_loops(rows, weights, progress, lost, answer)
    _begin(rows, request, progress)
    rounding = 2 * rows.rounding.stored if rule.choice == Choice.PROBABILITIES else 0.0
    plan = fixed_plan(rows, weights, progress, rounding)
    proof = refine(rows, plan, goal, 1, LAST_ATTEMPT)
    method = Method.ITERATION if progress.iterated else Method.ELIMINATION
    return _report(rows, request, plan, proof, lost, method, answer)


def mix(table: Table, goal: Goal, rule: Rule, request: Request, answer: Estimate) -> int:
    """For a soft or an exploring rule, under which every action has some chance."""
    rows, temperature, epsilon = read_endless(table), rule.temperature, rule.epsilon
    plan = mixing_plan(rows, temperature, epsilon, no_progress(rows.states, goal.limit))
    soft = rule.is_soft()
    if not (rows.valid and (0 < temperature < math.inf if soft else 0 < epsilon <= 1)):
        return _refuse(rows, request, answer)
    lost = rule_out_infeasible(rows)
    for state in range(rows.states):
        count = rows.count_available(state)
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            plan.weights[pair] = 1 / count if rows.reward[pair] > -math.inf else 0.0
    if soft:  # Entropy is a reward too, and its rounding is on the scale of the temperature.
        rows.least = max(rows.least, LEAST_ENTROPY * temperature / leak_of(rows))
    doomed = _stop_loops(rows, plan.weights, plan.progress, lost, answer)
    _begin(rows, request, plan.progress)
    if soft and rows.discount == 1:
        plan.begin_undiscounted(rows, doomed)
    proof = refine(rows, plan, goal, 1, LAST_ATTEMPT)
    if soft and rows.discount == 1 and not proof.converged:
        plan.blame_lingering(rows)
    status = _report(rows, request, plan, proof, lost, Method.NEWTON, answer)
    for state in range(rows.states):
        first, choice = state * rows.actions, rows.first_with_outcomes(state)
        for action in range(rows.actions):
            choice = action if answer.q[first + action] > answer.q[first + choice] else choice
        answer.policy[state] = choice
        if soft and rows.stop[state] == 0:
            uniform_logs(rows, state, answer.advantage[first:])
        elif soft and plan.progress.culprit < 0:
            advantage = proof.residuals.advantage[first:]
            log_softmax(rows.actions, advantage, temperature, answer.advantage[first:])
    return status


def _stop_loops(
    rows: Rows, weights: Floats, progress: Progress, lost: Flags, answer: Estimate
) -> Flags:
    """Gives the states from which the policy may lose for ever, which join those `lost`."""
    doomed = filled(flags(rows.states + 1), rows.states + 1, False)
    if rows.discount == 1:
        stop_loops(rows, weights, progress, doomed)
    for state in range(rows.states):
        answer.endless[state], answer.policy[state] = rows.stop[state] == 0, 0
        lost[state] = lost[state] or doomed[state]
    return doomed


def _begin(rows: Rows, request: Request, progress: Progress) -> None:
    for state in range(rows.states if request.has_values else 0):
        if abs(request.values[state]) < math.inf:
            progress.values[state] = request.values[state]


def _refuse(rows: Rows, request: Request, answer: Estimate) -> int:
    states, pairs = rows.states, rows.states * rows.actions
    filled(answer.values, states, math.nan)
    filled(answer.q, pairs, math.nan)
    filled(answer.advantage, pairs if request.keeps_advantage else 0, math.nan)
    filled(answer.policy, states, 0)
    filled(answer.state_bounds, states, math.inf)
    filled(answer.endless, states, False)
    filled(answer.culprits, 2, -1)
    answer.error_bound[0], answer.iterations[0], answer.method[0] = math.inf, 0, Method.ADAPTIVE
    return Status.INVALID


def _report(
    rows: Rows,
    request: Request,
    plan: Plan,
    proof: Proof,
    lost: Flags,
    method: int,
    answer: Estimate,
) -> int:
    """The states that are `lost` are worth -inf."""
    progress = plan.progress
    if progress.culprit >= 0:
        _refuse(rows, request, answer)
    else:
        work = 3 * rows.states * rows.actions
        answer.error_bound[0] = in_parallel(
            _write, rows.states, work, rows, request, plan, proof, lost, answer
        )
    answer.iterations[0], answer.method[0] = progress.iterations, method
    filled(answer.culprits, 2, progress.culprit)
    if progress.culprit >= 0:
        return Status.UNBOUNDED
    if proof.converged:
        return Status.CONVERGED
    return Status.FELL_SHORT if progress.iterations < progress.limit else Status.OUT_OF_ITERATIONS


def _write(
    rows: Rows,
    request: Request,
    plan: Plan,
    proof: Proof,
    lost: Flags,
    answer: Estimate,
    start: int,
    end: int,
) -> float:
    largest, advantage, some_lost = 0.0, proof.residuals.advantage, False
    for state in range(rows.states if rows.discount == 1 else 0):
        some_lost = some_lost or lost[state]
    for state in range(start, end):
        own, first = plan.progress.values[state], state * rows.actions
        answer.values[state] = -math.inf if lost[state] else own
        error = 0.0 if lost[state] and proof.converged else proof.errors[state]
        answer.state_bounds[state], largest = error, max(largest, error)
        for pair in range(first, first + rows.actions):
            if some_lost and rows.chance(pair, lost) > 0:
                advantage[pair] = -math.inf
            answer.q[pair] = own + advantage[pair]
        if request.keeps_advantage:
            best = plan.best(rows, state, advantage, -math.inf)
            for pair in range(first, first + rows.actions):
                answer.advantage[pair] = advantage[pair] - best if best > -math.inf else best
    return largest
