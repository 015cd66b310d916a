"""The routine behind `average_reward`: from a model's arrays to a proved gain."""

import math

from jaxrl_tabular.compiler.routines import Flags, filled, floats, ints
from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import LENIENT, STRICT, Goal
from jaxrl_tabular.native.chains.long_run import gains, long_run
from jaxrl_tabular.native.chains.rows import Rows, Table, read_model
from jaxrl_tabular.native.chains.solver import no_experience
from jaxrl_tabular.native.control.bounds.accuracy import least_scale
from jaxrl_tabular.native.control.bounds.gain import bound_bias, bound_gain, less_gain
from jaxrl_tabular.native.control.bounds.residuals import measure
from jaxrl_tabular.native.control.methods.feasibility import (
    rule_out_infeasible,
    stand_in_for_infeasible,
)
from jaxrl_tabular.native.control.methods.gain import Gains, followed_by, improve_gain
from jaxrl_tabular.native.control.methods.nodes import separate
from jaxrl_tabular.native.control.methods.policy_iteration import Greedy, greedy_planner

_BIAS_DIGITS = 2.0**-10  # The bias needs more than the gain, so sweeps go so much further.
_SCALE_ROOM = 16


def optimise(table: Table, goal: Goal, answer: Estimate) -> int:
    table.discount = 1.0
    rows, states = read_model(table), table.states
    answer.error_bound[0] = answer.bias_error_bound[0] = math.inf
    filled(answer.culprits, 2, _state_that_ends(rows))
    if answer.culprits[0] >= 0 or not rows.valid:
        _fill(rows, math.nan, answer)
        return Status.TERMINATES if rows.valid else Status.INVALID
    infeasible = rule_out_infeasible(rows)
    _fill(rows, -math.inf, answer)
    if rows.has_dead_end and not stand_in_for_infeasible(rows, infeasible):
        answer.error_bound[0] = answer.bias_error_bound[0] = 0.0
        return Status.CONVERGED

    planner = greedy_planner(rows, separate(states), ints(states), goal.limit)
    found = _improve_to_scale(rows, planner, goal)
    gain = found.least / 2 + found.most / 2
    scale, leniency = max(abs(gain), least_scale(rows)), STRICT
    bound = bound_gain(rows, planner, gain, goal.wanted(scale))
    is_finished = planner.progress.iterations < goal.limit
    if goal.tolerance == 0 and is_finished and not goal.is_met(bound, scale, STRICT):
        scale, leniency = max(_mean_magnitude(rows, planner, found), least_scale(rows)), LENIENT
    status = Status.FELL_SHORT if is_finished else Status.OUT_OF_ITERATIONS
    if goal.is_met(bound, scale, leniency):
        status = Status.CONVERGED
        answer.bias_error_bound[0] = bound_bias(rows, planner, found.busy, gain, bound)
    elif is_finished and not goal.is_met(found.most - found.least, scale, leniency):
        status = Status.MULTICHAIN
        answer.culprits[0] = _first_with_gain(rows, found, infeasible, found.least)
        answer.culprits[1] = _first_with_gain(rows, found, infeasible, found.most)

    answer.gain[0], answer.error_bound[0] = gain, bound
    answer.iterations[0] = planner.progress.iterations
    _write(rows, planner, gain, infeasible, answer)
    return status


def _first_with_gain(rows: Rows, found: Gains, infeasible: Flags, gain: float) -> int:
    for state in range(rows.states):
        if found.gain[state] == gain and not infeasible[state]:
            return state
    return 0


def _fill(rows: Rows, value: float, answer: Estimate) -> None:
    answer.gain[0], answer.iterations[0] = value, 0
    filled(answer.values, rows.states, value)
    filled(answer.q, rows.states * rows.actions, value)
    filled(answer.advantage, rows.states * rows.actions, value)
    for state in range(rows.states):
        answer.policy[state] = rows.first_with_outcomes(state)


def _write(rows: Rows, planner: Greedy, gain: float, infeasible: Flags, answer: Estimate) -> None:
    """If state 0 is infeasible, it has the bias of the first that is not."""
    advantage = measure(less_gain(rows, gain, 0.0), planner).advantage
    bias = planner.progress.values
    for state in range(rows.states):
        if infeasible[state]:
            continue
        first, best = state * rows.actions, planner.best(rows, state, advantage, -math.inf)
        answer.values[state] = bias[state] - bias[0]
        answer.policy[state] = planner.policy[state] - first
        for pair in range(first, first + rows.actions):
            answer.q[pair] = bias[state] - bias[0] + advantage[pair]
            answer.advantage[pair] = advantage[pair] - best


def _improve_to_scale(rows: Rows, planner: Greedy, goal: Goal) -> Gains:
    """The scale is that of the best policy, so it is guessed, and lowered if it proves too large.

    A penalty that is never incurred must have no part in it.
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
        found, least_size = improve_gain(rows, planner, enough, goal.wanted(scale)), math.inf
        for state in range(rows.states):
            least_size = min(least_size, planner.reward_size(rows, state))
        seen = max(min(abs(found.least), abs(found.most)) - enough, least_size, least_scale(rows))
        if goal.tolerance > 0 or not scale > _SCALE_ROOM * seen:
            return found
        scale = seen


def _state_that_ends(rows: Rows) -> int:
    for pair in range(rows.states * rows.actions):
        state = pair // rows.actions
        if rows.ending[pair] > 0 or (rows.stop[state] == 0 and not rows.dead_end[state]):
            return state
    return -1


def _mean_magnitude(rows: Rows, planner: Greedy, found: Gains) -> float:
    """Of the policy's rewards in the long run, from the state where that is least."""
    sizes, least = floats(rows.states), math.inf
    for state in range(rows.states):
        sizes[state] = planner.reward_size(rows, state)
    chain = followed_by(rows, planner.policy).chain
    means = gains(long_run(chain, found.busy, no_experience()), sizes)
    for state in range(rows.states):
        least = min(least, means[state])
    return least
