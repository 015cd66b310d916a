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
from typing import Any

from jaxrl_tabular.compiler.routines import (
    Floats,
    Record,
    filled,
    floats,
    in_parallel,
    scratch,
    unordered,
)
from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.native.chains.iteration import ROUNDING_FLOOR
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE
from jaxrl_tabular.native.control.bounds.residuals import Residuals, highest_residuals
from jaxrl_tabular.native.control.methods.planner import Planner

_MARGIN = 1 / 8  # Of a state's own error: the room in which the errors may be solved inexactly
_MOST_SOLVES = 5
_ROOM = 7 / 8
# The sums in a reward of the errors: the noise, the shortfall, each margin, and two in a backup
_REWARD_ROUNDINGS = _MOST_SOLVES + 4


class Bounds(Record):
    errors: Floats  # They include the rounding of V to the model's floats.
    wanted: Floats
    useless: float  # No state could accept such an error.


def shortfall(residuals: Residuals, state: int) -> float:
    return -2 * residuals.policy[state] if residuals.policy[state] < 0 else 0.0


def error_rows(rows: Rows, planner: Planner, residuals: Residuals) -> Rows:
    """The model of the errors. Its rewards take the place of `residuals.upper`."""
    stop, added = floats(rows.states), floats(rows.states)
    for state in unordered(0, rows.states):
        stop[state] = rows.stop[state] - planner.progress.values[state]
        added[state] = shortfall(residuals, state)
    rounding = replace(rows.rounding, reward=0.0, absolute=0.0)
    errors = replace(rows, reward=residuals.upper, stop=stop, rounding=rounding)
    _raise_rewards(errors, planner, added)
    return errors


def error_planner(rows: Rows, planner: Planner) -> Any:
    """A reward of the errors is its advantage, give or take terms whose rounding is counted."""
    errors = planner.fresh(rows)
    errors.share += _REWARD_ROUNDINGS * ROUNDOFF
    return errors


def _raise_rewards(rows: Rows, planner: Planner, added: Floats) -> None:
    in_parallel(_raise_states, rows.states, rows.states * rows.actions, rows, planner, added)


def _raise_states(rows: Rows, planner: Planner, added: Floats, start: int, end: int) -> float:
    for state in range(start, end):
        rows.stop[state] += added[state]
        amount = added[planner.owner(state)]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            rows.reward[pair] += amount
    return 0.0


def _tighten(rows: Rows, values: Floats, candidate: Floats, rise: Floats, bounds: Bounds) -> bool:
    """Gives whether the bounds are now as wanted. A backup adds at most `rise` to `candidate`."""
    top, leak = _largest(rise, rows.states), 1 - rows.discount - rows.rounding.discount
    common = 0.0 if top < 0 else top / leak if leak > 0 else math.inf
    stored, largest, unmet = rows.rounding.stored, rows.largest, 0
    for state in unordered(0, rows.states):
        size, earlier = abs(values[state]), bounds.errors[state]
        error = SLACK * (abs(candidate[state]) + common + stored * size) + rows.tiny
        error = error if error < earlier and size <= largest else earlier
        bounds.errors[state] = error
        unmet += 0 if error <= bounds.wanted[state] else 1
    return unmet == 0


def bound_errors(rows: Rows, planner: Planner, residuals: Residuals, bounds: Bounds) -> bool:
    """Gives whether they are as wanted. If a loop stands in the way, the planner is stuck."""
    states, values = rows.states, planner.progress.values
    zeros, margin = filled(floats(states), states, 0.0), floats(states)
    filled(bounds.errors, states, math.inf)
    for state in unordered(0, states):
        margin[state] = residuals.highest[state] + shortfall(residuals, state)
    if _tighten(rows, values, zeros, margin, bounds):
        return True

    model, errors = error_rows(rows, planner, residuals), error_planner(rows, planner)
    candidate = errors.progress.values
    if _guess_from_values(rows, values, residuals.reward_size, margin, bounds, candidate):
        with scratch():
            met = _tighten(rows, values, candidate, highest_residuals(model, errors), bounds)
        if met:
            return True
    filled(candidate, states, 0.0)

    added = floats(states)
    errors.progress.ceiling = bounds.useless
    for state in range(states):
        # Undiscounted, the noise of a way out must not be charged to the loops beside it.
        own = abs(residuals.policy[state]) + (residuals.noise[state] if rows.discount < 1 else 0.0)
        margin[state], added[state] = 0.0, _MARGIN * own + 8 * planner.noise + rows.tiny
        added[state] += ROUNDOFF * abs(values[state]) / 128
    for _ in range(_MOST_SOLVES):
        _raise_rewards(model, planner, added)
        for state in range(states):
            margin[state] += added[state]
            errors.progress.allowed[state] = margin[state] / 4 + NEGLIGIBLE
        errors.converge(model)
        if errors.progress.stuck:
            planner.progress.stuck, planner.progress.culprit = True, errors.progress.culprit
            return False
        rise, proved = highest_residuals(model, errors), True
        for state in range(states):
            rise[state] -= margin[state]
            proved, added[state] = proved and not rise[state] >= 0, 0.0
            if rise[state] > -margin[state] / 4:
                unseen = ROUNDING_FLOOR * abs(candidate[state])
                added[state] = 4 * (margin[state] + max(rise[state], 0.0) + unseen)
        if _tighten(rows, values, candidate, rise, bounds):
            return True
        if proved or _largest(candidate, states) > bounds.useless:
            break
    return False


def _largest(numbers: Floats, count: int) -> float:
    largest = -math.inf
    for i in unordered(0, count):
        largest = max(largest, numbers[i])
    return largest


def _guess_from_values(
    rows: Rows, values: Floats, sizes: Floats, rise: Floats, bounds: Bounds, candidate: Floats
) -> bool:
    """Where the rewards have one sign, a backup lowers |V| by the next one's entry of `sizes`.

    Gives whether the guess may serve, since what it leaves of each `rise` is small enough.
    """
    needed, possible, tightest, left, tiny = 0.0, math.inf, math.inf, 0.0, rows.tiny
    for state in unordered(0, rows.states):
        ratio = rise[state] / sizes[state]
        needed = max(needed, ratio if rise[state] > 2 * tiny else 0.0)
        possible = min(possible, bounds.wanted[state] / abs(values[state]))
        tightest = min(tightest, bounds.wanted[state])
    share = min(needed / _ROOM, _ROOM * possible)
    for state in unordered(0, rows.states):
        candidate[state] = share * abs(values[state]) + 4 * tiny
        left = max(left, rise[state] - share * sizes[state] - 2 * tiny)
    return left <= (1 - _ROOM) * tightest * (1 - rows.discount)
