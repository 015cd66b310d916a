"""A true bound e on the error of each state's value V, below discount 1.

If a backup lowers V + e everywhere, and one under the policy raises V - e, then both the optimum
and what the policy earns lie between the two. A backup that fails by at most c is made up for by
adding c / (1 - discount). First e is 0. If that is not good enough, V + e are the values when each
state is paid its own error besides, so that an error counts only where its state can be reached.
"""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    copied,
    filled,
    floats,
    in_parallel,
    ints,
    unordered,
)
from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.contract.request import Method
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.native.chains.rows import ROUNDOFF
from jaxrl_tabular.native.factored.backups import backup_work, bound_backups
from jaxrl_tabular.native.factored.methods import Planner, first_iterate, settle
from jaxrl_tabular.native.factored.outlook import bound_ahead

_ROOM = 1.25  # For the inexact solve, and for the errors of V + e beside those of V
_MOST_ITERATIONS = 32


def first_bounds(planner: Planner, rule: Rule, values: Floats, errors: Floats) -> None:
    """The planner's backup must be that of these values."""
    states = planner.model.states
    rise = max(_most_change(planner, rule, values, 1.0), _signed_rise(planner, values, -1.0))
    filled(errors, states, math.inf)
    _tighten(planner, values, filled(planner.change, states, 0.0), rise, errors)


def second_bounds(planner: Planner, rule: Rule, values: Floats, errors: Floats) -> None:
    """After `first_bounds`. The planner's backup is again that of these values at the end."""
    model, backup, states = planner.model, planner.backup, planner.model.states
    chosen = copied(ints(states), states, backup.action)
    above, gap, below = (
        first_iterate(states, Method.ADAPTIVE, _MOST_ITERATIONS),
        floats(states),
        floats(states),
    )
    for state in range(states):
        residual = 0.0 if planner.lost[state] else backup.value[state] - values[state]
        margin = _ROOM * (abs(residual) + backup.error[state]) + 64 * ROUNDOFF * abs(values[state])
        # The values must move away from both sides, so a residual below 0 is made up for first.
        above.bonus[state], above.absolute[state] = margin + max(-residual, 0.0), margin / 16
        above.absolute[state] += model.tiny
        above.values[state] = values[state]
    settle(planner, rule, above)
    rise = _most_change(planner, rule, above.values, 1.0)

    for state in range(states):
        gap[state] = above.values[state] - values[state]
        below[state] = values[state] - gap[state]
    fixed = rule
    if rule.choice == Choice.GREEDY:
        fixed = follow_actions(planner, rule, chosen)
    planner.back_up(fixed, below)
    _tighten(planner, values, gap, max(rise, _most_change(planner, fixed, below, -1.0)), errors)
    planner.back_up(rule, values)


def follow_actions(planner: Planner, rule: Rule, actions: Ints) -> Rule:
    """The planner's policy takes these, where they are safe. Gives the rule that keeps to it."""
    model, policy, risk = planner.model, planner.backup.policy, planner.backup.outlook.risk
    for state in range(model.states):
        action, policy.count[state] = min(max(actions[state], 0), model.actions - 1), 0
        pair = state * model.actions + action
        if model.reward[pair] + risk[model.after(pair)] > -math.inf:
            policy.add(model, state, action, 1.0)
    return replace(rule, choice=Choice.ACTIONS)


def _most_change(planner: Planner, rule: Rule, values: Floats, sign: float) -> float:
    """The most that the exact model's backup raises a value; or with a sign of -1, lowers one."""
    model, backup = planner.model, planner.backup
    bound_ahead(model, backup.outlook, values, values, False)
    in_parallel(bound_backups, model.states, backup_work(model, rule), model, rule, backup)
    return _signed_rise(planner, values, sign)


def _signed_rise(planner: Planner, values: Floats, sign: float) -> float:
    """Every rise below 0 is as good as another, so -1 stands for none."""
    backup, rise = planner.backup, -1.0
    for state in unordered(0, planner.model.states):
        change = sign * (backup.value[state] - values[state])
        own = change + backup.error[state] + 2 * ROUNDOFF * abs(change)
        own = own if abs(change) < math.inf else math.inf
        rise = max(rise, -1.0 if planner.lost[state] else own)
    return rise


def _tighten(planner: Planner, values: Floats, gap: Floats, rise: float, errors: Floats) -> None:
    model = planner.model
    leak = 1 - model.discount - model.rounding.discount
    common = 0.0 if rise < 0 else rise / leak if leak > 0 else math.inf
    for state in range(model.states):
        size = abs(values[state])
        rounding = (model.rounding.stored + 2 * ROUNDOFF) * size
        error = SLACK * (abs(gap[state]) + common + rounding) + model.tiny
        if planner.lost[state]:
            errors[state] = 0.0
        elif error < errors[state] and size <= model.largest:
            errors[state] = error
