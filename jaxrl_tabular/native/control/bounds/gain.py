"""True bounds on the best gain and its bias.

Whatever the bias, every state's best gain is at most the largest advantage, and a policy's is at
least its least (Odoni, 1969). The bias of the errors' own model evens those out, so that an error
counts only as often as its state is visited.
"""

import math
from dataclasses import replace
from typing import Any

from jaxrl_tabular.compiler.routines import Floats, Record, filled, floats
from jaxrl_tabular.contract.goal import LENIENT, SLACK, STRICT, Goal
from jaxrl_tabular.contract.request import Method
from jaxrl_tabular.native.chains.graph import components
from jaxrl_tabular.native.chains.long_run import gains, long_run, pins
from jaxrl_tabular.native.chains.policies import all_states
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.chains.solver import no_experience
from jaxrl_tabular.native.control.bounds.accuracy import least_scale
from jaxrl_tabular.native.control.bounds.errors import (
    Bounds,
    bound_errors,
    error_planner,
    error_rows,
    shortfall,
)
from jaxrl_tabular.native.control.bounds.residuals import measure
from jaxrl_tabular.native.control.methods.episodic import redirected
from jaxrl_tabular.native.control.methods.gain import Gains, followed_by, improve_gain
from jaxrl_tabular.native.control.methods.policy_iteration import Greedy

_MOST_LEVELS = 4
_BIAS_DIGITS = 2.0**-10  # The bias needs more than the gain, so sweeps go so much further.
_SCALE_ROOM = 16


class Proved(Record):
    gain: float
    bound: float
    scale: float
    busy: Floats  # As in `Gains`
    converged: bool


def less_gain(rows: Rows, gain: float, error: float) -> Rows:
    """Its rewards are r - gain, for a gain that is known to within `error`."""
    reward = floats(rows.states * rows.actions)
    for pair in range(rows.states * rows.actions):
        reward[pair] = rows.reward[pair] - gain
    # The gain now takes part in that subtraction, and in the two sums that give an advantage.
    absolute = rows.rounding.absolute + error + 3 * ROUNDOFF * abs(gain)
    return replace(rows, reward=reward, rounding=replace(rows.rounding, absolute=absolute))


def proved_gain(rows: Rows, planner: Greedy, goal: Goal, swept: Gains) -> Proved:
    """For a model whose best gain is one number. It goes on from `to_scale(sweep_gain, ...)`."""
    found = swept
    if planner.method == Method.POLICY_ITERATION:
        found = to_scale(improve_gain, rows, planner, goal)
    gain = found.least / 2 + found.most / 2
    scale, leniency = max(abs(gain), least_scale(rows)), STRICT
    bound = _bound_gain(rows, planner, gain, goal.wanted(scale))
    is_finished = planner.progress.iterations < goal.limit
    if goal.tolerance == 0 and is_finished and not goal.is_met(bound, scale, STRICT):
        scale, leniency = max(_mean_magnitude(rows, planner, found), least_scale(rows)), LENIENT
    converged = goal.is_met(bound, scale, leniency)
    return Proved(gain=gain, bound=bound, scale=scale, busy=found.busy, converged=converged)


def to_scale(improve: Any, rows: Rows, planner: Greedy, goal: Goal) -> Gains:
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
        found, least_size = improve(rows, planner, enough, goal.wanted(scale)), math.inf
        for state in range(rows.states):
            least_size = min(least_size, planner.reward_size(rows, state))
        seen = max(min(abs(found.least), abs(found.most)) - enough, least_size, least_scale(rows))
        if goal.tolerance > 0 or not scale > _SCALE_ROOM * seen:
            return found
        scale = seen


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


def _bound_gain(rows: Rows, planner: Greedy, gain: float, wanted: float) -> float:
    """The errors' gain is known only to within errors of its own, which are bounded in turn."""
    model, level, earlier, bound = rows, gain, 0.0, math.inf
    for _ in range(_MOST_LEVELS):
        model = less_gain(model, level, 0.0)
        residuals, top = measure(model, planner), 0.0
        for state in range(rows.states):
            top = max(top, residuals.highest[state] + shortfall(residuals, state))
        bound = earlier + top if earlier + top < bound else bound
        if bound <= wanted or not earlier / 4 < top < math.inf:
            break
        method = planner.method
        model, planner = error_rows(model, planner, residuals), error_planner(rows, planner)
        planner.method = method
        level = improve_gain(model, planner, max(wanted / 4, top / 1024), 0.0).most
        earlier += level
    return SLACK * (bound + rows.rounding.stored * abs(gain)) if bound < math.inf else math.inf


def bound_bias(rows: Rows, planner: Greedy, busy: Floats, gain: float, error: float) -> float:
    """The bias is the best total of r - gain up to a state that the best policy keeps visiting.

    The busiest is reached soonest. The bound is for differences of two states, and is inf if a loop
    that avoids that home may be as good.
    """
    states, chain, home = rows.states, followed_by(rows, planner.policy).chain, -1
    parts = components(chain)
    pin = pins(chain, parts, busy)
    for part in range(parts.count):
        if pin[part] >= 0 and home >= 0:
            return math.inf
        home = max(home, pin[part])
    destination, homeward = all_states(states), planner.fresh(rows)
    destination[home] = states
    ending = less_gain(redirected(rows, destination), gain, error)
    values, largest, worst = homeward.progress.values, 0.0, 0.0
    for state in range(states):
        values[state] = planner.progress.values[state] - planner.progress.values[home]
        largest = max(largest, abs(values[state]))
    wanted = filled(floats(states), states, 0.0)
    bounds = Bounds(errors=floats(states), wanted=wanted, useless=math.inf)
    bound_errors(ending, homeward, measure(ending, homeward), bounds)
    for state in range(states):
        worst = max(worst, bounds.errors[state])
    return SLACK * 2 * (worst + rows.rounding.stored * largest)
