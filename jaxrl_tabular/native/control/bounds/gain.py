"""True bounds on the best gain and its bias.

Whatever the bias, every state's best gain is at most the largest advantage, and a policy's is at
least its least (Odoni, 1969). The bias of the errors' own model evens those out, so that an error
counts only as often as its state is visited.
"""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import Floats, filled, floats
from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.native.chains.graph import components
from jaxrl_tabular.native.chains.long_run import pins
from jaxrl_tabular.native.chains.policies import all_states
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.control.bounds.errors import (
    Bounds,
    bound_errors,
    error_planner,
    error_rows,
    shortfall,
)
from jaxrl_tabular.native.control.bounds.residuals import measure
from jaxrl_tabular.native.control.methods.episodic import redirected
from jaxrl_tabular.native.control.methods.gain import followed_by, improve_gain
from jaxrl_tabular.native.control.methods.policy_iteration import Greedy

_MOST_LEVELS = 4


def less_gain(rows: Rows, gain: float, error: float) -> Rows:
    """Its rewards are r - gain, for a gain that is known to within `error`."""
    reward = floats(rows.states * rows.actions)
    for pair in range(rows.states * rows.actions):
        reward[pair] = rows.reward[pair] - gain
    # The gain now takes part in that subtraction, and in the two sums that give an advantage.
    absolute = rows.rounding.absolute + error + 3 * ROUNDOFF * abs(gain)
    return replace(rows, reward=reward, rounding=replace(rows.rounding, absolute=absolute))


def bound_gain(rows: Rows, planner: Greedy, gain: float, wanted: float) -> float:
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

    The busiest is reached soonest. The bound is for differences from state 0, and is inf if a loop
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
    return SLACK * (worst + bounds.errors[0] + 2 * rows.rounding.stored * largest)
