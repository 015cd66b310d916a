"""Backward induction, which carries each state's error and scale beside its value."""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Record,
    copied,
    flags,
    floats,
    in_parallel,
    unordered,
)
from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import LEAST_ENTROPY, LENIENT, SLACK, Goal
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.native.control.bounds.accuracy import least_scale
from jaxrl_tabular.native.control.induction import refuse
from jaxrl_tabular.native.factored.backups import (
    Backup,
    back_up,
    back_up_greedily,
    backup_work,
    bound_backups,
    empty_backup,
    find_best,
    write_advantages,
    write_q,
)
from jaxrl_tabular.native.factored.model import Model, enter, survey, unread_model
from jaxrl_tabular.native.factored.outlook import (
    bound_ahead,
    harmless_margin,
    look_ahead,
    note_risks,
)
from jaxrl_tabular.native.factored.policies import room_for, take_rule
from jaxrl_tabular.native.factored.table import FactoredTable

_PAGE = 1024  # Floats


class _Level(Record):
    """At one step. A state that is `lost` is worth -inf, and holds 0."""

    values: Floats
    errors: Floats
    scales: Floats
    lost: Flags


class _Stage(Record):
    row: int  # Of this step's first state, in the results
    keeps_advantage: bool
    least_scale: float
    margin: float  # An action that is further behind the best adds no error.
    level: _Level  # The later one, which each state replaces by its own
    scales_ahead: Floats  # Of each afterstate
    shortfalls: Floats  # Of each state: its largest error that its own scale does not excuse


def induct(
    table: FactoredTable,
    horizon: int,
    goal: Goal,
    rule: Rule,
    final: Floats,
    keeps_advantage: bool,
    answer: Estimate,
) -> int:
    model, states = unread_model(table), table.states
    model.valid = 0 < rule.temperature < math.inf or not rule.is_soft()
    backup = empty_backup(model, rule, room_for(model, rule, horizon))
    stage, bound = _last_stage(model, final, keeps_advantage), 0.0
    level, outlook = stage.level, backup.outlook
    for state in range(states):
        bound = max(bound, level.errors[state])
    pages = horizon * states * model.actions // _PAGE
    in_parallel(_touch_pages, pages, pages * _PAGE // 4, answer.q)
    for step in range(horizon - 1, -1, -1):
        enter(model, table, step)
        if not model.valid:
            break
        note_risks(model, outlook, level.lost)
        look_ahead(model, outlook, level.values)
        bound_ahead(model, outlook, level.values, level.errors, True)
        model.transition.means(level.scales, stage.scales_ahead)
        stage.row, stage.margin = step * states, harmless_margin(model, outlook)
        stage.least_scale = LEAST_ENTROPY * rule.temperature * (horizon - step)
        work = 2 * backup_work(model, rule)
        error = in_parallel(_step_back, states, work, model, goal, rule, backup, stage, answer)
        bound = max(bound, error)
    if not model.valid:
        refuse(horizon, states, model.actions, rule, keeps_advantage, answer)
        return Status.INVALID
    copied(answer.values[horizon * states :], states, final)
    answer.error_bound[0] = bound if bound < math.inf else math.inf
    return Status.CONVERGED if _is_met(model, table, goal, stage) else Status.FELL_SHORT


def _touch_pages(array: Floats, start: int, end: int) -> float:
    """The system clears a huge page at its first use. Within a step, the others would wait."""
    for page in range(start, end):
        array[page * _PAGE] = 0.0
    return 0.0


def _last_stage(model: Model, final: Floats, keeps_advantage: bool) -> _Stage:
    states = model.states
    level = _Level(
        values=floats(states), errors=floats(states), scales=floats(states), lost=flags(states)
    )
    shortfalls = floats(states)
    for state in range(states):
        model.valid = model.valid and final[state] < math.inf
        level.lost[state], shortfalls[state] = final[state] == -math.inf, 0.0
        level.values[state] = 0.0 if level.lost[state] else final[state]
        level.scales[state] = abs(level.values[state])
        level.errors[state] = model.rounding.stored * level.scales[state]
    return _Stage(
        row=0,
        keeps_advantage=keeps_advantage,
        least_scale=0.0,
        margin=0.0,
        level=level,
        scales_ahead=floats(model.transition.afterstates),
        shortfalls=shortfalls,
    )


def _is_met(model: Model, table: FactoredTable, goal: Goal, stage: _Stage) -> bool:
    """No scale is below the least reward. Finding that takes a pass, so it is the last resort."""
    worst = 0.0
    for state in unordered(0, model.states):
        worst = max(worst, stage.shortfalls[state])
    if worst == 0:
        return True
    for step in range(table.steps):
        enter(model, table, step)
        survey(model)
    return goal.is_met(worst, least_scale(model), LENIENT)


def _step_back(
    model: Model,
    goal: Goal,
    rule: Rule,
    backup: Backup,
    stage: _Stage,
    answer: Estimate,
    start: int,
    end: int,
) -> float:
    """Gives the largest error, with the rounding to the model's floats."""
    written, worst = stage.row * model.actions, 0.0
    for state in range(start, end):
        if rule.is_given():
            row = stage.row + state if rule.per_step else state
            take_rule(model, backup.policy, state, rule, row)
            find_best(model, backup, state)
        if rule.choice == Choice.GREEDY:
            back_up_greedily(model, backup, state, stage.margin)
        else:
            back_up(model, rule, backup, state, state + 1)
            bound_backups(model, rule, backup, state, state + 1)
        write_q(model, backup, state, answer.q[written:])
        if rule.is_given() or not backup.value[state] < math.inf:
            _check_rewards(model, state)
        answer.values[stage.row + state] = backup.value[state]
        answer.policy[stage.row + state] = backup.action[state]
        if rule.is_soft() or stage.keeps_advantage:
            write_advantages(model, rule, backup, state, answer.advantage[written:])
        if rule.is_soft():
            _write_probabilities(model, backup, state, answer, written)
        worst = max(worst, _carry(model, goal, backup, stage, state))
    return worst


def _check_rewards(model: Model, state: int) -> None:
    top = -math.inf
    for pair in unordered(state * model.actions, (state + 1) * model.actions):
        top = max(top, model.reward[pair])
    if not top < math.inf:
        model.valid = False


def _write_probabilities(
    model: Model, backup: Backup, state: int, answer: Estimate, written: int
) -> None:
    logs, probabilities = answer.advantage[written:], answer.probabilities[written:]
    if backup.value[state] > -math.inf:
        for pair in unordered(state * model.actions, (state + 1) * model.actions):
            probabilities[pair] = backup.softmax.probabilities[pair]
    else:
        for pair in range(state * model.actions, (state + 1) * model.actions):
            probabilities[pair] = math.exp(logs[pair])


def _carry(model: Model, goal: Goal, backup: Backup, stage: _Stage, state: int) -> float:
    """The state's backup becomes its entry of the level. Gives its bound."""
    level, is_lost = stage.level, backup.value[state] == -math.inf
    value = 0.0 if is_lost else backup.value[state]
    scale = backup.size[state] + model.discount * backup.policy.mean(state, stage.scales_ahead)
    scale = 0.0 if is_lost else max(scale, abs(value))
    level.values[state], level.errors[state] = value, backup.error[state]
    level.scales[state], level.lost[state] = scale, is_lost
    bound = SLACK * (backup.error[state] + model.rounding.stored * abs(value))
    bound = bound if abs(value) <= model.largest else math.inf
    if not goal.is_met(bound, max(scale, stage.least_scale), LENIENT):
        stage.shortfalls[state] = max(stage.shortfalls[state], bound)
    return bound
