"""The routine behind `average_reward`: from a model's arrays to a proved gain."""

import math

from jaxrl_tabular.chains.long_run import gains, long_run
from jaxrl_tabular.chains.rows import Rows, Table, read
from jaxrl_tabular.chains.solver import no_experience
from jaxrl_tabular.compiler.routines import Floats, Ints, Record, filled, floats, ints
from jaxrl_tabular.planning.bounds.accuracy import ACCEPTED, AIM, Goal, least_scale
from jaxrl_tabular.planning.bounds.gain import bound_bias, bound_gain, less_gain
from jaxrl_tabular.planning.bounds.residuals import measure
from jaxrl_tabular.planning.methods.gain import Gains, followed_by, improve_gain
from jaxrl_tabular.planning.methods.nodes import separate
from jaxrl_tabular.planning.methods.policy_iteration import ADAPTIVE, Greedy, greedy_plan

_BIAS_DIGITS = 2.0**-10  # The bias needs more than the gain, so sweeps go so much further.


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
    rows, states, pairs = read(table), table.states, table.states * table.actions
    filled(answer.obstacle, 3, -1)
    answer.error_bound[0] = answer.bias_error_bound[0] = math.inf
    answer.obstacle[0] = _state_that_ends(rows)
    if answer.obstacle[0] >= 0 or not rows.valid:
        answer.gain[0], answer.iterations[0] = math.nan, 0
        filled(answer.bias, states, math.nan)
        filled(answer.q, pairs, math.nan)
        filled(answer.advantage, pairs, math.nan)
        filled(answer.policy, states, 0)
        return 0

    plan, typical = (
        greedy_plan(rows, separate(states), ints(states), ADAPTIVE, goal.limit),
        math.inf,
    )
    for state in range(states):
        largest = 0.0
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            largest = max(largest, rows.size[pair])
        typical = min(typical, largest)
    scale = max(typical, least_scale(rows))
    enough = goal.tolerance / 2 if goal.tolerance > 0 else _BIAS_DIGITS * goal.relative * scale
    found = improve_gain(rows, plan, enough, max(goal.tolerance, AIM * scale))
    gain = found.least / 2 + found.most / 2
    wanted = goal.tolerance if goal.tolerance > 0 else AIM * max(abs(gain), least_scale(rows))
    bound = bound_gain(rows, plan, gain, wanted)
    if goal.tolerance == 0 and bound > wanted and plan.progress.iterations < goal.limit:
        wanted = ACCEPTED * max(_mean_magnitude(rows, plan, found), least_scale(rows))
    converged = bound <= wanted
    if converged:
        answer.bias_error_bound[0] = bound_bias(rows, plan, found.busy, gain, bound)
    elif found.most - found.least > wanted and plan.progress.iterations < goal.limit:
        for state in range(states - 1, -1, -1):
            answer.obstacle[1] = state if found.gain[state] == found.least else answer.obstacle[1]
            answer.obstacle[2] = state if found.gain[state] == found.most else answer.obstacle[2]

    answer.gain[0], answer.error_bound[0], answer.iterations[0] = (
        gain,
        bound,
        plan.progress.iterations,
    )
    advantage, bias = measure(less_gain(rows, gain, 0.0), plan).advantage, plan.progress.values
    for state in range(states):
        first, best = state * rows.actions, plan.best(rows, state, advantage, -math.inf)
        answer.bias[state], answer.policy[state] = bias[state] - bias[0], plan.policy[state] - first
        for pair in range(first, first + rows.actions):
            answer.q[pair] = bias[state] - bias[0] + advantage[pair]
            answer.advantage[pair] = advantage[pair] - best
    return 0 + converged


def _state_that_ends(rows: Rows) -> int:
    for pair in range(rows.states * rows.actions):
        if rows.stop[pair // rows.actions] == 0 or rows.ending[pair] > 0:
            return pair // rows.actions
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
