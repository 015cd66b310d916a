"""Inexact policy iteration below discount 1: a backup, and a correction under its policy."""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Record,
    copied,
    filled,
    floats,
    in_parallel,
    unordered,
)
from jaxrl_tabular.contract.request import MOST_BACKUPS, Method
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.native.factored.backups import Backup, back_up, backup_work
from jaxrl_tabular.native.factored.model import Model
from jaxrl_tabular.native.factored.outlook import look_ahead
from jaxrl_tabular.native.factored.policies import step
from jaxrl_tabular.native.factored.solver import Equations, approach

# A correction aims to shrink the residual so many times, or more once that shrinks as fast.
_FORCING, _MOST_FORCING = 8.0, 1e4
_MOST_MODIFIED = 10_000  # Modified policy iteration that needs more is crawling.
# The share of a residual's terms that counts as rounding. It rises while nothing helps.
_LOWEST_FLOOR, _HIGHEST_FLOOR = 2.0**-50, 2.0**-30
_SPARE_STALLS = 16  # Full evaluations that fail to halve the residuals, beyond one for each state


class Iterate(Record):
    """A state's residual may be `absolute + relative * |V|`, or mere rounding."""

    values: Floats  # An infeasible state holds 0.
    bonus: Floats  # Paid in each state besides
    absolute: Floats
    relative: float
    method: int  # A `Method`
    sweeps: int  # Of the policy after each backup, in modified policy iteration
    iterations: int
    limit: int
    iterated: bool  # Whether a policy was evaluated by iteration

    def is_plain(self) -> bool:
        is_modified = self.method == Method.MODIFIED_POLICY_ITERATION
        return is_modified or self.method == Method.VALUE_ITERATION

    def crawls(self) -> bool:
        return self.iterations > (_MOST_MODIFIED if self.sweeps > 0 else MOST_BACKUPS)


class Planner(Record):
    model: Model
    lost: Flags
    backup: Backup
    equations: Equations  # Of the backup's policy
    residual: Floats
    allowed: Floats
    change: Floats

    def back_up(self, rule: Rule, values: Floats) -> None:
        model, backup = self.model, self.backup
        look_ahead(model, backup.outlook, values)
        in_parallel(back_up, model.states, backup_work(model, rule), model, rule, backup)


def first_iterate(states: int, method: int, limit: int) -> Iterate:
    return Iterate(
        values=filled(floats(states), states, 0.0),
        bonus=filled(floats(states), states, 0.0),
        absolute=floats(states),
        relative=0.0,
        method=method,
        sweeps=0,
        iterations=0,
        limit=limit,
        iterated=False,
    )


def settle(planner: Planner, rule: Rule, now: Iterate) -> None:
    """Until the residuals are allowed. The planner's backup is then that of the last values."""
    floor, before, slack, stalls = _LOWEST_FLOOR, math.inf, math.inf, 0
    most_stalls = _SPARE_STALLS if rule.is_given() else planner.model.states + _SPARE_STALLS
    while True:
        planner.back_up(rule, now.values)
        worst = _measure(planner, now, floor)
        is_futile = floor > _HIGHEST_FLOOR or stalls > most_stalls
        if not 1 < worst < math.inf or now.iterations >= now.limit or is_futile:
            return
        if not rule.is_given():
            now.iterations += 1
        if now.is_plain() and (now.crawls() or (worst >= before and _is_rounding(planner, now))):
            now.method = Method.ADAPTIVE
        if now.is_plain():
            _sweep(planner, now)
        else:
            if slack <= 1 and worst > before / 2:
                floor, stalls = 4 * floor if _is_rounding(planner, now) else floor, stalls + 1
            slack = min(worst / _forcing(worst, before), slack / 2)
            if slack <= 1 or rule.is_given() or now.method == Method.POLICY_ITERATION:
                slack = 0.5
            correct(planner, now, slack)
        before = worst


def _forcing(worst: float, before: float) -> float:
    """Once the policy has nearly settled, the residuals fall as fast as they are asked to."""
    gain = before / worst if before < math.inf else 1.0
    return min(max(_FORCING, gain * gain / 2), _MOST_FORCING)


def evaluate_once(planner: Planner, rule: Rule, now: Iterate) -> None:
    """The values become those of the planner's policy, which the `rule` says is given."""
    planner.back_up(rule, now.values)
    _measure(planner, now, _LOWEST_FLOOR)
    correct(planner, now, 0.5)


def _measure(planner: Planner, now: Iterate, floor: float) -> float:
    """Gives the largest residual, over what its state is allowed."""
    backup, worst, relative = planner.backup, 0.0, now.relative + floor
    bonus = now.bonus
    for state in unordered(0, planner.model.states):
        own, value, size = now.values[state], backup.value[state], backup.size[state]
        residual = value - own + bonus[state] if value != -math.inf else 0.0
        terms = max(abs(own), abs(own + residual))
        allowed = now.absolute[state] + relative * terms + floor * size
        planner.residual[state], planner.allowed[state] = residual, allowed
        worst = max(worst, abs(residual) / allowed)
    return worst


def _is_rounding(planner: Planner, now: Iterate) -> bool:
    """Whether the residuals are so small that it may be all that is left."""
    residual = largest = 0.0
    for state in unordered(0, planner.model.states):
        residual = max(residual, abs(planner.residual[state]))
        largest = max(largest, abs(now.values[state]))
    return residual <= _HIGHEST_FLOOR * largest


def correct(planner: Planner, now: Iterate, slack: float) -> None:
    """Add what the residuals come to under the policy, to within `slack` times what is allowed."""
    states, change = planner.model.states, planner.change
    for state in unordered(0, states):
        planner.allowed[state] *= slack
    approach(planner.equations, planner.residual, change, planner.allowed)
    now.iterated = now.iterated or not planner.equations.exact
    for state in unordered(0, states):
        now.values[state] += change[state]


def _sweep(planner: Planner, now: Iterate) -> None:
    """Plain backups, and what all states are sure to gain from those to come (MacQueen, 1966)."""
    model, change, residual = planner.model, planner.change, planner.residual
    for sweep in range(now.sweeps + 1):
        if sweep > 0:
            step(model, planner.backup.policy, residual, change, False)
            copied(residual, model.states, change)
        for state in unordered(0, model.states):
            now.values[state] += residual[state]
    low, high = math.inf, -math.inf
    for state in range(model.states):
        if not planner.lost[state]:
            low, high = min(low, residual[state]), max(high, residual[state])
    level = min(max(0.0, low), high) * model.discount / (1 - model.discount)
    for state in range(model.states):
        now.values[state] += 0.0 if planner.lost[state] else level
