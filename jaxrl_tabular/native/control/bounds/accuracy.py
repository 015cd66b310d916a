"""Improves a planner until every state is as accurate as the goal asks, or as rounding allows."""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    Record,
    filled,
    floats,
    unordered,
    unusual,
    usual,
)
from jaxrl_tabular.contract.goal import ACCEPTED, AIM, LENIENT, STRICT, Goal
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Outline, Rows
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE
from jaxrl_tabular.native.control.bounds.errors import Bounds, bound_errors
from jaxrl_tabular.native.control.bounds.residuals import Residuals, measure
from jaxrl_tabular.native.control.methods.planner import Planner, leak_of

_STRICTER, LAST_ATTEMPT = 2.0**-10, 3  # The last attempt goes as far as the arithmetic can.
_SMALLEST_SCALE = 2.0**40  # In the smallest floats. Even with no reward, underflow keeps a bound.


class Proof(Record):
    errors: Floats
    residuals: Residuals
    converged: bool


def least_scale(rows: Outline) -> float:
    return max(rows.least, _SMALLEST_SCALE * rows.tiny)


def _allow(rows: Rows, planner: Planner, goal: Goal, strictness: float) -> None:
    """A residual counts once for each step to come."""
    share = strictness * leak_of(rows)
    absolute = goal.tolerance / 2 if goal.tolerance > 0 else goal.relative * least_scale(rows)
    relative = goal.relative if goal.tolerance == 0 else 0.0
    planner.progress.relative = max(share * relative, ROUNDOFF)
    filled(planner.progress.allowed, rows.states, share * absolute + NEGLIGIBLE)


def _is_sharp(rows: Rows, goal: Goal, residuals: Residuals) -> bool:
    """Whether the residuals are small beside the noise, so that iteration has nothing to add."""
    for state in range(rows.states):
        left = abs(residuals.policy[state]) + residuals.highest[state] - residuals.policy[state]
        if not left <= 1.5 * residuals.noise[state] + rows.tiny:
            return False
    return goal.tolerance == 0


def least_scales(rows: Rows, planner: Planner, residuals: Residuals) -> Floats:
    """What each state's scale is known to be at least, with no further solve."""
    scales, least, values = floats(rows.states), least_scale(rows), planner.progress.values
    for state in unordered(0, rows.states):
        scales[state] = max(abs(values[state]), residuals.reward_size[state], least)
    return scales


def wanted_bounds(rows: Rows, goal: Goal, scales: Floats) -> Bounds:
    wanted, largest = floats(rows.states), 0.0
    for state in unordered(0, rows.states):
        wanted[state] = goal.wanted(scales[state])
        largest = max(largest, scales[state])
    useless = max(largest, goal.tolerance) if rows.discount == 1 else math.inf
    return Bounds(
        errors=filled(floats(rows.states), rows.states, math.inf), wanted=wanted, useless=useless
    )


def refine(rows: Rows, planner: Planner, goal: Goal, first: int, final: int) -> Proof:
    """Makes attempts from `first` up to `final`, counted from 1, each stricter than the last."""
    progress = planner.progress
    progress.attempts = first - 1
    while True:
        progress.attempts += 1
        last = progress.attempts >= LAST_ATTEMPT
        _allow(rows, planner, goal, 1.0 if progress.attempts == 1 else 0.0 if last else _STRICTER)
        planner.converge(rows)
        residuals = measure(rows, planner)
        scales = least_scales(rows, planner, residuals)
        bounds = wanted_bounds(rows, goal, scales)
        is_tight = not progress.stuck and bound_errors(rows, planner, residuals, bounds)
        exhausted = progress.iterations >= progress.limit
        at_floor = _is_sharp(rows, goal, residuals) or (last and not exhausted)
        if usual(is_tight or progress.stuck or exhausted or at_floor or progress.attempts >= final):
            break
    if progress.stuck:
        filled(bounds.errors, rows.states, math.inf)
    leniency = LENIENT if at_floor else STRICT
    met = is_met_everywhere(rows, goal, bounds.errors, scales, leniency)
    if unusual(not met and goal.tolerance == 0 and bounds.errors[0] < math.inf):
        full = _scales(rows, planner)
        for state in range(rows.states):
            scales[state] = max(scales[state], full[state])
        met = is_met_everywhere(rows, goal, bounds.errors, scales, leniency)
    return Proof(errors=bounds.errors, residuals=residuals, converged=met)


def is_met_everywhere(
    rows: Outline, goal: Goal, errors: Floats, scales: Floats, leniency: float
) -> bool:
    unmet = 0
    for state in unordered(0, rows.states):
        unmet += 0 if goal.is_met(errors[state], scales[state], leniency) else 1
    return unmet == 0


def _scales(rows: Rows, planner: Planner) -> Floats:
    """Where rewards cancel, a state's scale is far above its value."""
    sized, evaluation = planner.magnitudes(rows)
    _allow(rows, evaluation, Goal(tolerance=0.0, aim=AIM, relative=ACCEPTED, limit=0), 1.0)
    evaluation.converge(sized)
    return evaluation.progress.values
