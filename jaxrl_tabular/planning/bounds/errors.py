"""A true bound e on the error of each state's value V, at any discount.

Give each pair the reward of its highest possible advantage, plus twice its state's residual where
that is negative. If one backup of these rewards lowers e everywhere, then one of the exact model
lowers V + e, which is therefore above V*. And by convexity one of the policy raises V - e, which is
therefore below what the policy earns. A backup that raises e by at most c is made up for by adding
c / (1 - discount) (MacQueen, 1966).

Three candidates are tried, from the cheapest on: 0, a multiple of |V|, and the values of those
rewards. The last follow the true length of episodes, and keep each state's error its own.
"""

import math
from dataclasses import replace

from jaxrl_tabular.chains.iteration import ROUNDING_FLOOR
from jaxrl_tabular.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.chains.solver import NEGLIGIBLE
from jaxrl_tabular.compiler.routines import Floats, Record, filled, floats, scratch
from jaxrl_tabular.planning.bounds.residuals import Residuals, measure
from jaxrl_tabular.planning.methods.plan import Plan

_SLACK = 1.001  # For the few roundings in putting a bound together
_MARGIN = 1 / 8  # Of a state's own error: the room in which the errors may be solved inexactly
_MOST_SOLVES = 5


class Bounds(Record):
    errors: Floats  # They include the rounding of V to the model's floats.
    wanted: Floats


def shortfall(residuals: Residuals, state: int) -> float:
    return -2 * residuals.held[state] if residuals.held[state] < 0 else 0.0


def error_rows(rows: Rows, plan: Plan, residuals: Residuals, raised: Floats) -> Rows:
    """The model of the errors, with each state's rewards `raised` besides."""
    states, pairs = rows.states, rows.states * rows.actions
    reward, size, stop = floats(pairs), floats(pairs), floats(states)
    for state in range(states):
        added = shortfall(residuals, state) + raised[state]
        stop[state] = rows.stop[state] - plan.progress.values[state] + added
        added = shortfall(residuals, plan.owner(state)) + raised[plan.owner(state)]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            reward[pair] = residuals.upper[pair] + added
            size[pair] = abs(reward[pair])
    # A reward is the advantage plus the noise plus what is added, so it has two roundings.
    rounding = replace(rows.rounding, reward=2 * ROUNDOFF, absolute=0.0)
    return replace(rows, reward=reward, size=size, stop=stop, rounding=rounding)


def _tighten(rows: Rows, values: Floats, candidate: Floats, rise: Floats, bounds: Bounds) -> bool:
    """Gives whether the bounds are now as wanted. A backup adds at most `rise` to `candidate`."""
    top, leak, met = -math.inf, 1 - rows.discount - rows.rounding.discount, True
    for state in range(rows.states):
        top = max(top, rise[state])
    common = 0.0 if top < 0 else top / leak if leak > 0 else math.inf
    for state in range(rows.states):
        size = abs(values[state])
        error = _SLACK * (abs(candidate[state]) + common + rows.rounding.stored * size) + rows.tiny
        if error < bounds.errors[state] and size <= rows.largest:
            bounds.errors[state] = error
        met = met and bounds.errors[state] <= bounds.wanted[state]
    return met


def bound_errors(rows: Rows, plan: Plan, residuals: Residuals, bounds: Bounds) -> bool:
    """Gives whether they are as wanted. If a loop stands in the way, the plan is stuck."""
    states, values = rows.states, plan.progress.values
    zeros, margin = filled(floats(states), states, 0.0), floats(states)
    filled(bounds.errors, states, math.inf)
    for state in range(states):
        margin[state] = residuals.highest[state] + shortfall(residuals, state)
    if _tighten(rows, values, zeros, margin, bounds):
        return True

    exact, errors = error_rows(rows, plan, residuals, zeros), plan.fresh(rows)
    candidate = errors.progress.values
    if _guess_from_values(rows, plan, margin, bounds, candidate):
        with scratch():
            met = _tighten(rows, values, candidate, measure(exact, errors).highest, bounds)
        if met:
            return True
        filled(candidate, states, 0.0)

    for state in range(states):
        own = (
            residuals.noise[state] + abs(residuals.held[state]) + ROUNDOFF * abs(values[state]) / 16
        )
        margin[state] = _MARGIN * own + 8 * plan.noise + rows.tiny
    for _ in range(_MOST_SOLVES):
        for state in range(states):
            errors.progress.allowed[state] = margin[state] / 4 + NEGLIGIBLE
        errors.converge(error_rows(rows, plan, residuals, margin))
        if errors.progress.stuck:
            plan.progress.stuck, plan.progress.culprit = True, errors.progress.culprit
            return False
        rise, proved = measure(exact, errors).highest, True
        if _tighten(rows, values, candidate, rise, bounds):
            return True
        for state in range(states):
            proved = proved and not rise[state] >= 0
            if rise[state] > -margin[state] / 4:
                unseen = ROUNDING_FLOOR * abs(candidate[state])
                margin[state] = 4 * (margin[state] + max(rise[state], 0.0) + unseen)
        if proved:
            break
    return False


def _guess_from_values(
    rows: Rows, plan: Plan, rise: Floats, bounds: Bounds, candidate: Floats
) -> bool:
    """Where the rewards have one sign, a backup lowers |V| by the magnitude of the next one."""
    share, values = 0.0, plan.progress.values
    for state in range(rows.states):
        if rise[state] > 2 * rows.tiny:
            share = max(share, 1.25 * rise[state] / plan.paid(rows, state))
    for state in range(rows.states):
        if not share * abs(values[state]) < bounds.wanted[state]:
            return False
    for state in range(rows.states):
        candidate[state] = share * abs(values[state]) + 4 * rows.tiny
    return True
