"""The routines behind the planners of total reward: from a model's arrays to a proved answer."""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    filled,
    flags,
    in_batch,
    in_parallel,
    ints,
    unusual,
    usual,
)
from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import LEAST_ENTROPY, Goal
from jaxrl_tabular.contract.request import MOST_BACKUPS, Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.native.chains.batch import keep
from jaxrl_tabular.native.chains.policies import read_policy
from jaxrl_tabular.native.chains.reading import Table, read_endless
from jaxrl_tabular.native.chains.rows import Outline, Rows
from jaxrl_tabular.native.control.bounds.accuracy import LAST_ATTEMPT, Proof, refine
from jaxrl_tabular.native.control.bounds.plateaus import prove
from jaxrl_tabular.native.control.bounds.residuals import measure
from jaxrl_tabular.native.control.methods.backups import back_up
from jaxrl_tabular.native.control.methods.episodic import lifted, reduce, unreduced
from jaxrl_tabular.native.control.methods.evaluation import fixed_planner, stop_loops
from jaxrl_tabular.native.control.methods.feasibility import (
    rule_out_infeasible,
    rule_out_infeasible_under,
)
from jaxrl_tabular.native.control.methods.newton import mixing_planner
from jaxrl_tabular.native.control.methods.nodes import STOP, separate
from jaxrl_tabular.native.control.methods.planner import Planner, Progress, leak_of, no_progress
from jaxrl_tabular.native.control.methods.policy_iteration import greedy_planner
from jaxrl_tabular.native.control.methods.softmax import uniform_logs

_FEWEST_BACKUPS = 4  # Before a batch tries policy iteration
_STEPS_IN_A_LOOK_UP = 8  # Of elimination, in the time that lanes take to look up an outcome


def optimise(table: Table, goal: Goal, request: Request, answer: Estimate) -> int:
    rows, states = read_endless(table), table.states
    if unusual(not rows.valid):
        return refuse(rows, request, answer)
    hopeless = rule_out_infeasible(rows)
    if in_batch():
        return _optimise_in_lanes(rows, goal, request, hopeless, answer)
    policy, reduction = filled(ints(states), states, STOP), unreduced(rows)
    if request.has_policy:
        for state in range(states):
            pair = state * rows.actions + request.policy[state]
            if 0 <= request.policy[state] < rows.actions and rows.reward[pair] > -math.inf:
                policy[state] = pair
    if rows.discount == 1:
        reduce(rows, reduction, policy, request.has_policy)
    planner = greedy_planner(reduction.rows, reduction.nodes, policy, goal.limit)
    progress, planner.guessed = planner.progress, request.has_values
    _begin(rows, request, progress)
    is_settled = False
    if request.method != Method.VALUE_ITERATION:
        planner.method, planner.sweeps = request.method, request.sweeps
    elif rows.discount < 1:
        is_settled, planner.guessed = back_up(rows, goal, progress), True
    if request.method == Method.IN_PLACE:
        for i in range(states):
            planner.order[i] = min(max(request.order[i], 0), states - 1)
    proof = prove(reduction.rows, planner, goal)

    policy = lifted(rows, reduction, planner.policy, answer.endless)
    for state in range(states):
        root = reduction.nodes.root[state]
        progress.values[state], proof.errors[state] = progress.values[root], proof.errors[root]
        if policy[state] == STOP:
            answer.policy[state] = rows.first_with_outcomes(state)
        else:
            answer.policy[state] = policy[state] - state * rows.actions
        hopeless[state] = hopeless[state] or reduction.divergent[state]
    if reduction.changed:
        planner = greedy_planner(rows, separate(states), policy, goal.limit)
        planner.progress = progress
        proof.residuals = measure(rows, planner)
    method = Method.MODIFIED_POLICY_ITERATION if progress.iterated else Method.POLICY_ITERATION
    stayed_in_place = request.method == Method.IN_PLACE and planner.parts.count == 0
    if is_settled or (stayed_in_place and rows.discount < 1):
        method = Method.VALUE_ITERATION
    return _report(rows, request, planner, proof, hopeless, method, answer)


def _optimise_in_lanes(
    rows: Rows, goal: Goal, request: Request, hopeless: Flags, answer: Estimate
) -> int:
    """Greedy passes keep one model's graph, so lanes take backups, and then policy iteration.

    That is the mixing planner with no chance of exploring.
    """
    usual(rows.discount < 1)
    planner = mixing_planner(rows, 0.0, 0.0, no_progress(rows.states, goal.limit))
    progress, is_adaptive = planner.progress, request.method == Method.ADAPTIVE
    _begin(rows, request, progress)
    affordable = rows.states * (rows.states * rows.states // _STEPS_IN_A_LOOK_UP) // rows.work
    enough = _FEWEST_BACKUPS + min(affordable, rows.states) if is_adaptive else MOST_BACKUPS
    is_settled = back_up(rows, replace(goal, relative=goal.relative / 4), progress, enough)
    proof = refine(rows, planner, goal, 1, LAST_ATTEMPT)
    usual(proof.converged)
    for state in range(rows.states):
        answer.endless[state], answer.policy[state] = rows.stop[state] == 0, 0
        for action in range(rows.actions):
            if planner.weights[state * rows.actions + action] > 0:
                answer.policy[state] = action
    method = Method.VALUE_ITERATION if is_settled else Method.POLICY_ITERATION
    return _report(rows, request, planner, proof, hopeless, method, answer)


def evaluate(table: Table, goal: Goal, rule: Rule, request: Request, answer: Estimate) -> int:
    rows, answer.factors.room[0] = read_endless(table), 0.0  # Only a batch keeps its factors.
    weights, progress = read_policy(rows, rule), no_progress(rows.states, goal.limit)
    if unusual(not rows.valid):
        return refuse(rows, request, answer)
    hopeless = rule_out_infeasible_under(rows, weights)
    _stop_loops(rows, weights, progress, hopeless, answer)
    _begin(rows, request, progress)
    rounding = 2 * rows.rounding.stored if rule.choice == Choice.PROBABILITIES else 0.0
    planner = fixed_planner(rows, weights, progress, rounding)
    proof = refine(rows, planner, goal, 1, LAST_ATTEMPT)
    if in_batch() and answer.factors.is_there:
        keep(planner.solver, answer.factors.room)
    method = Method.ITERATION if progress.iterated else Method.ELIMINATION
    return _report(rows, request, planner, proof, hopeless, method, answer)


def mix(table: Table, goal: Goal, rule: Rule, request: Request, answer: Estimate) -> int:
    """For a soft or an exploring rule, under which every action has some chance."""
    rows, temperature, epsilon = read_endless(table), rule.temperature, rule.epsilon
    planner = mixing_planner(rows, temperature, epsilon, no_progress(rows.states, goal.limit))
    soft = rule.is_soft()
    if not usual(rows.valid and (0 < temperature < math.inf if soft else 0 < epsilon <= 1)):
        return refuse(rows, request, answer)
    hopeless = rule_out_infeasible(rows)
    for state in range(rows.states):
        count = rows.count_available(state)
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            planner.weights[pair] = 1 / count if rows.reward[pair] > -math.inf else 0.0
    if soft:  # Entropy is a reward too, and its rounding is on the scale of the temperature.
        rows.least = max(rows.least, LEAST_ENTROPY * temperature / leak_of(rows))
    divergent = _stop_loops(rows, planner.weights, planner.progress, hopeless, answer)
    _begin(rows, request, planner.progress)
    if unusual(soft and rows.discount == 1):
        planner.begin_undiscounted(rows, divergent)
    proof = refine(rows, planner, goal, 1, LAST_ATTEMPT)
    if unusual(soft and rows.discount == 1 and not proof.converged):
        planner.find_slowest_loop(rows)
    status = _report(rows, request, planner, proof, hopeless, Method.NEWTON, answer)
    for state in range(rows.states):
        first, choice = state * rows.actions, rows.first_with_outcomes(state)
        for action in range(rows.actions):
            choice = action if answer.q[first + action] > answer.q[first + choice] else choice
        answer.policy[state] = choice
        if soft and rows.stop[state] == 0:
            uniform_logs(rows, state, answer.advantage[first:])
        elif soft and planner.progress.culprit < 0:
            planner.softmax.apply(proof.residuals.advantage, state, state + 1, answer.advantage)
    return status


def _stop_loops(
    rows: Rows, weights: Floats, progress: Progress, hopeless: Flags, answer: Estimate
) -> Flags:
    """Gives the states from which the policy may lose for ever, which are `hopeless` too."""
    divergent = filled(flags(rows.states + 1), rows.states + 1, False)
    if not in_batch() and rows.discount == 1:  # A chain that has a loop leaves its batch.
        stop_loops(rows, weights, progress, divergent)
    for state in range(rows.states):
        answer.endless[state], answer.policy[state] = rows.stop[state] == 0, 0
        hopeless[state] = hopeless[state] or divergent[state]
    return divergent


def _begin(rows: Rows, request: Request, progress: Progress) -> None:
    if request.has_values:
        for state in range(rows.states):
            if abs(request.values[state]) < math.inf:
                progress.values[state] = request.values[state]


def refuse(rows: Outline, request: Request, answer: Estimate) -> int:
    states, pairs = rows.states, rows.states * rows.actions
    filled(answer.values, states, math.nan)
    filled(answer.q, pairs, math.nan)
    if request.keeps_advantage:
        filled(answer.advantage, pairs, math.nan)
    filled(answer.policy, states, 0)
    filled(answer.state_bounds, states, math.inf)
    filled(answer.endless, states, False)
    filled(answer.culprits, 2, -1)
    answer.error_bound[0], answer.iterations[0], answer.method[0] = math.inf, 0, Method.ADAPTIVE
    return Status.INVALID


def _report(
    rows: Rows,
    request: Request,
    planner: Planner,
    proof: Proof,
    hopeless: Flags,
    method: int,
    answer: Estimate,
) -> int:
    """The `hopeless` states, which are infeasible or divergent, are worth -inf."""
    progress = planner.progress
    if unusual(progress.culprit >= 0):
        refuse(rows, request, answer)
    else:
        work = 3 * rows.states * rows.actions
        answer.error_bound[0] = in_parallel(
            _write, rows.states, work, rows, request, planner, proof, hopeless, answer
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
    planner: Planner,
    proof: Proof,
    hopeless: Flags,
    answer: Estimate,
    start: int,
    end: int,
) -> float:
    largest, advantage, has_hopeless = 0.0, proof.residuals.advantage, False
    if rows.discount == 1:
        for state in range(rows.states):
            has_hopeless = has_hopeless or hopeless[state]
    for state in range(start, end):
        own, first = planner.progress.values[state], state * rows.actions
        answer.values[state] = -math.inf if hopeless[state] else own
        error = 0.0 if hopeless[state] and proof.converged else proof.errors[state]
        answer.state_bounds[state], largest = error, max(largest, error)
        for pair in range(first, first + rows.actions):
            if has_hopeless and rows.chance(pair, hopeless) > 0:
                advantage[pair] = -math.inf
            answer.q[pair] = own + advantage[pair]
        if request.keeps_advantage:
            best = planner.best(rows, state, advantage, -math.inf)
            for pair in range(first, first + rows.actions):
                answer.advantage[pair] = advantage[pair] - best if best > -math.inf else best
    return largest
