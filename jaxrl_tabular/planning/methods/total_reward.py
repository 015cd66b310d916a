"""The routines behind the planners of total reward: from a model's arrays to a proved answer."""

import math
from typing import Any

from jaxrl_tabular.chains.policies import Policy, read_policy
from jaxrl_tabular.chains.rows import Rows, Table, read_endless
from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Ints,
    Record,
    filled,
    flags,
    in_parallel,
    ints,
)
from jaxrl_tabular.planning.bounds.accuracy import LAST_ATTEMPT, Proof, refine
from jaxrl_tabular.planning.bounds.plateaus import bound_across_plateaus
from jaxrl_tabular.planning.bounds.residuals import measure
from jaxrl_tabular.planning.goal import LEAST_ENTROPY, Goal
from jaxrl_tabular.planning.methods.episodic import lifted, reduce, unreduced
from jaxrl_tabular.planning.methods.evaluation import fixed_plan, stop_loops
from jaxrl_tabular.planning.methods.feasibility import (
    rule_out_infeasible,
    rule_out_infeasible_under,
)
from jaxrl_tabular.planning.methods.newton import mixing_plan
from jaxrl_tabular.planning.methods.nodes import STOP, separate
from jaxrl_tabular.planning.methods.plan import Plan, Progress, leak_of, no_progress
from jaxrl_tabular.planning.methods.policy_iteration import Greedy, greedy_plan
from jaxrl_tabular.planning.methods.softmax import log_softmax, uniform_logs

METHODS = (
    "value iteration",
    "modified policy iteration",
    "policy iteration",
    "Newton's method",
    "elimination",
    "iteration",
)
VALUE_ITERATION, MODIFIED, POLICY_ITERATION, NEWTON, ELIMINATION, ITERATION = range(len(METHODS))


class Start(Record):
    """An array that is not given is not read."""

    has_values: bool
    values: Floats
    has_policy: bool
    policy: Ints
    has_order: bool
    order: Ints
    backups: Any  # How many have made the values
    settled: Any  # Whether they left only the last digits


class Answer(Record):
    values: Floats
    q: Floats
    policy: Ints
    state_bounds: Floats
    error_bound: Floats
    iterations: Ints
    method: Ints
    culprit: Ints  # A state whose value is +inf or has no limit, or else -1
    endless: Flags  # The policy idles for ever or stops, or the value is -inf.
    has_advantage: bool
    advantage: Floats  # Q - V, from unrounded values. With a temperature, the log of the policy.


def optimise(table: Table, goal: Goal, sweeps: int, start: Start, answer: Answer) -> int:
    rows, states = read_endless(table), table.states
    if not rows.valid:
        return _refuse(rows, answer)
    lost = rule_out_infeasible(rows)
    policy, reduction = filled(ints(states), states, STOP), unreduced(rows)
    for state in range(states if start.has_policy else 0):
        pair = state * rows.actions + start.policy[state]
        if 0 <= start.policy[state] < rows.actions and rows.reward[pair] > -math.inf:
            policy[state] = pair
    if rows.discount == 1:
        reduce(rows, reduction, policy, start.has_policy)
    plan = greedy_plan(reduction.rows, reduction.nodes, policy, sweeps, goal.limit)
    progress, plan.guessed = plan.progress, start.has_values
    _begin(rows, start, progress)
    for i in range(states if start.has_order else 0):
        plan.order[i] = min(max(start.order[i], 0), states - 1)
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
        plan = greedy_plan(rows, separate(states), policy, sweeps, goal.limit)
        plan.progress = progress
        proof.residuals = measure(rows, plan)
    method = MODIFIED if progress.iterated else POLICY_ITERATION
    if start.settled or (sweeps == 0 and plan.parts.count == 0 and rows.discount < 1):
        method = VALUE_ITERATION
    return _report(rows, plan, proof, lost, method, answer)


def _prove(rows: Rows, plan: Greedy, goal: Goal) -> Proof:
    """At discount 1, more digits would only lead the policy to dawdle on a plateau."""
    progress = plan.progress
    proof = refine(rows, plan, goal, 1, 1 if rows.discount == 1 else LAST_ATTEMPT)
    if proof.converged or rows.discount < 1 or progress.culprit >= 0:
        return proof
    proof = bound_across_plateaus(rows, plan, goal)
    progress.stuck = False
    return proof if proof.converged else refine(rows, plan, goal, 2, LAST_ATTEMPT)


def evaluate(table: Table, goal: Goal, policy: Policy, start: Start, answer: Answer) -> int:
    rows = read_endless(table)
    weights, progress = read_policy(rows, policy), no_progress(rows.states, goal.limit)
    if not rows.valid:
        return _refuse(rows, answer)
    lost = rule_out_infeasible_under(rows, weights)
    _stop_loops(rows, weights, progress, lost, answer)
    _begin(rows, start, progress)
    plan = fixed_plan(rows, weights, progress, 2 * rows.rounding.stored * policy.is_mixed)
    proof = refine(rows, plan, goal, 1, LAST_ATTEMPT)
    return _report(rows, plan, proof, lost, ITERATION if progress.iterated else ELIMINATION, answer)


def mix(
    table: Table, goal: Goal, temperature: float, epsilon: float, start: Start, answer: Answer
) -> int:
    """One of `temperature` and `epsilon` is above 0, so every action has some chance."""
    rows = read_endless(table)
    plan = mixing_plan(rows, temperature, epsilon, no_progress(rows.states, goal.limit))
    soft = 0 < temperature < math.inf
    if not (rows.valid and (soft or (temperature == 0 and 0 < epsilon <= 1))):
        return _refuse(rows, answer)
    lost = rule_out_infeasible(rows)
    for state in range(rows.states):
        count = rows.count_available(state)
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            plan.weights[pair] = 1 / count if rows.reward[pair] > -math.inf else 0.0
    if soft:  # Entropy is a reward too, and its rounding is on the scale of the temperature.
        rows.least = max(rows.least, LEAST_ENTROPY * temperature / leak_of(rows))
    doomed = _stop_loops(rows, plan.weights, plan.progress, lost, answer)
    _begin(rows, start, plan.progress)
    if soft and rows.discount == 1:
        plan.begin_undiscounted(rows, doomed)
    proof = refine(rows, plan, goal, 1, LAST_ATTEMPT)
    if soft and rows.discount == 1 and not proof.converged:
        plan.blame_lingering(rows)
    converged = _report(rows, plan, proof, lost, NEWTON, answer)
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
    return converged


def _stop_loops(
    rows: Rows, weights: Floats, progress: Progress, lost: Flags, answer: Answer
) -> Flags:
    """Gives the states from which the policy may lose for ever, which join those `lost`."""
    doomed = filled(flags(rows.states + 1), rows.states + 1, False)
    if rows.discount == 1:
        stop_loops(rows, weights, progress, doomed)
    for state in range(rows.states):
        answer.endless[state], answer.policy[state] = rows.stop[state] == 0, 0
        lost[state] = lost[state] or doomed[state]
    return doomed


def _begin(rows: Rows, start: Start, progress: Progress) -> None:
    progress.iterations = start.backups
    for state in range(rows.states if start.has_values else 0):
        if abs(start.values[state]) < math.inf:
            progress.values[state] = start.values[state]


def _refuse(rows: Rows, answer: Answer) -> int:
    states, pairs = rows.states, rows.states * rows.actions
    filled(answer.values, states, math.nan)
    filled(answer.q, pairs, math.nan)
    filled(answer.advantage, pairs if answer.has_advantage else 0, math.nan)
    filled(answer.policy, states, 0)
    filled(answer.state_bounds, states, math.inf)
    filled(answer.endless, states, False)
    answer.error_bound[0], answer.iterations[0], answer.method[0], answer.culprit[0] = (
        math.inf,
        0,
        0,
        -1,
    )
    return 0


def _report(rows: Rows, plan: Plan, proof: Proof, lost: Flags, method: int, answer: Answer) -> int:
    """The states that are `lost` are worth -inf."""
    progress = plan.progress
    if progress.culprit >= 0:
        _refuse(rows, answer)
    else:
        work = 3 * rows.states * rows.actions
        answer.error_bound[0] = in_parallel(
            _write, rows.states, work, rows, plan, proof, lost, answer
        )
    answer.iterations[0], answer.method[0] = progress.iterations, method
    answer.culprit[0] = progress.culprit
    return 0 + proof.converged


def _write(
    rows: Rows, plan: Plan, proof: Proof, lost: Flags, answer: Answer, start: int, end: int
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
        if answer.has_advantage:
            best = plan.best(rows, state, advantage, -math.inf)
            for pair in range(first, first + rows.actions):
                answer.advantage[pair] = advantage[pair] - best if best > -math.inf else best
    return largest
