"""The routine behind `average_reward`: from a model's arrays to a proved gain."""

import math

from jaxrl_tabular.chains.long_run import gains, long_run
from jaxrl_tabular.chains.rows import Rows, Table, read_model
from jaxrl_tabular.chains.solver import no_experience
from jaxrl_tabular.compiler.routines import Flags, Floats, Ints, Record, filled, floats, ints
from jaxrl_tabular.planning.bounds.accuracy import least_scale
from jaxrl_tabular.planning.bounds.gain import bound_bias, bound_gain, less_gain
from jaxrl_tabular.planning.bounds.residuals import measure
from jaxrl_tabular.planning.goal import LENIENT, STRICT, Goal
from jaxrl_tabular.planning.methods.feasibility import rule_out_infeasible, stand_in_for_infeasible
from jaxrl_tabular.planning.methods.gain import Gains, followed_by, improve_gain
from jaxrl_tabular.planning.methods.nodes import separate
from jaxrl_tabular.planning.methods.policy_iteration import ADAPTIVE, Greedy, greedy_plan

_BIAS_DIGITS = 2.0**-10  # The bias needs more than the gain, so sweeps go so much further.
_SCALE_ROOM = 16


class Answer(Record):
    gain: Floats
    bias: Floats
    q: Floats
    policy: Ints
    error_bound: Floats
    bias_error_bound: Floats
    iterations: Ints
    advantage: Floats
    obstacle: Ints  # A state that can end, and two that differ in gain; -1 for none


def optimise(table: Table, goal: Goal, answer: Answer) -> int:
    table.discount = 1.0
    rows, states = read_model(table), table.states
    filled(answer.obstacle, 3, -1)
    answer.error_bound[0] = answer.bias_error_bound[0] = math.inf
    answer.obstacle[0] = _state_that_ends(rows)
    if answer.obstacle[0] >= 0 or not rows.valid:
        _fill(rows, math.nan, answer)
        return 0
    lost = rule_out_infeasible(rows)
    _fill(rows, -math.inf, answer)
    if rows.has_dead_end and not stand_in_for_infeasible(rows, lost):
        answer.error_bound[0] = answer.bias_error_bound[0] = 0.0
        return 1

    plan = greedy_plan(rows, separate(states), ints(states), ADAPTIVE, goal.limit)
    found = _improve_to_scale(rows, plan, goal)
    gain = found.least / 2 + found.most / 2
    scale, leniency = max(abs(gain), least_scale(rows)), STRICT
    bound = bound_gain(rows, plan, gain, goal.wanted(scale))
    is_finished = plan.progress.iterations < goal.limit
    if goal.tolerance == 0 and is_finished and not goal.is_met(bound, scale, STRICT):
        scale, leniency = max(_mean_magnitude(rows, plan, found), least_scale(rows)), LENIENT
    converged = goal.is_met(bound, scale, leniency)
    if converged:
        answer.bias_error_bound[0] = bound_bias(rows, plan, found.busy, gain, bound)
    elif is_finished and not goal.is_met(found.most - found.least, scale, leniency):
        for state in range(states - 1, -1, -1):
            if lost[state]:
                continue
            answer.obstacle[1] = state if found.gain[state] == found.least else answer.obstacle[1]
            answer.obstacle[2] = state if found.gain[state] == found.most else answer.obstacle[2]

    answer.gain[0], answer.error_bound[0], answer.iterations[0] = (
        gain,
        bound,
        plan.progress.iterations,
    )
    _write(rows, plan, gain, lost, answer)
    return 1 if converged else 0


def _fill(rows: Rows, value: float, answer: Answer) -> None:
    answer.gain[0], answer.iterations[0] = value, 0
    filled(answer.bias, rows.states, value)
    filled(answer.q, rows.states * rows.actions, value)
    filled(answer.advantage, rows.states * rows.actions, value)
    for state in range(rows.states):
        answer.policy[state] = rows.first_with_outcomes(state)


def _write(rows: Rows, plan: Greedy, gain: float, lost: Flags, answer: Answer) -> None:
    """If state 0 is lost, it has the bias of the first that is not."""
    advantage, bias = measure(less_gain(rows, gain, 0.0), plan).advantage, plan.progress.values
    for state in range(rows.states):
        if lost[state]:
            continue
        first, best = state * rows.actions, plan.best(rows, state, advantage, -math.inf)
        answer.bias[state], answer.policy[state] = bias[state] - bias[0], plan.policy[state] - first
        for pair in range(first, first + rows.actions):
            answer.q[pair] = bias[state] - bias[0] + advantage[pair]
            answer.advantage[pair] = advantage[pair] - best


def _improve_to_scale(rows: Rows, plan: Greedy, goal: Goal) -> Gains:
    """The scale is that of the best policy, so it is guessed, and lowered if it proves too large.

    A penalty that is never paid must have no part in it.
    """
    scale = math.inf
    for state in range(rows.states):
        largest = 0.0
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            largest = max(largest, rows.size[pair])
        scale = min(scale, largest)
    while True:
        scale = max(scale, least_scale(rows))
        enough = goal.tolerance / 2 if goal.tolerance > 0 else _BIAS_DIGITS * goal.relative * scale
        found, paid = improve_gain(rows, plan, enough, goal.wanted(scale)), math.inf
        for state in range(rows.states):
            paid = min(paid, plan.paid(rows, state))
        seen = max(min(abs(found.least), abs(found.most)) - enough, paid, least_scale(rows))
        if goal.tolerance > 0 or not scale > _SCALE_ROOM * seen:
            return found
        scale = seen


def _state_that_ends(rows: Rows) -> int:
    for pair in range(rows.states * rows.actions):
        state = pair // rows.actions
        if rows.ending[pair] > 0 or (rows.stop[state] == 0 and not rows.dead_end[state]):
            return state
    return -1


def _mean_magnitude(rows: Rows, plan: Greedy, found: Gains) -> float:
    """Of the policy's rewards in the long run, from the state where that is least."""
    sizes, least = floats(rows.states), math.inf
    for state in range(rows.states):
        sizes[state] = plan.paid(rows, state)
    means = gains(
        long_run(followed_by(rows, plan.policy).chain, found.busy, no_experience()), sizes
    )
    for state in range(rows.states):
        least = min(least, means[state])
    return least
