"""The routine behind `finite_horizon`: from a model's arrays to proved values."""

import math

from jaxrl_tabular.chains.rows import Rows, Table, read_model
from jaxrl_tabular.chains.stages import Steps, inverse_totals
from jaxrl_tabular.compiler.routines import Floats, filled, flags, floats, in_parallel
from jaxrl_tabular.planning.bounds.accuracy import least_scale
from jaxrl_tabular.planning.bounds.stages import (
    bound_all,
    bound_each,
    common_bound,
    is_met_by_all,
    separate_bounds,
)
from jaxrl_tabular.planning.goal import LEAST_ENTROPY, Goal
from jaxrl_tabular.planning.methods.stage import Choice, Level, Stage, Stages, step_back


def induct(
    table: Table, steps: Steps, goal: Goal, choice: Choice, final: Floats, stages: Stages
) -> int:
    """If one bound for all states is not small enough, it starts again with one for each."""
    rows, converged = read_model(table), False
    rows.valid = rows.valid and (0 < choice.temperature < math.inf or not choice.soft)
    for state in range(steps.states):
        rows.valid = rows.valid and final[state] < math.inf
    for attempt in range(2):
        if rows.valid and not converged:
            converged = _attempt(rows, steps, goal, choice, final, stages, attempt > 0)
    if not rows.valid:
        _refuse(steps.horizon * steps.states, steps.states, rows.actions, choice, stages)
    return 1 if converged and rows.valid else 0


def _attempt(
    rows: Rows,
    steps: Steps,
    goal: Goal,
    choice: Choice,
    final: Floats,
    stages: Stages,
    is_separate: bool,
) -> bool:
    states, stage = steps.states, _last_stage(rows, final, steps.states)
    for state in range(states):
        stages.values[steps.horizon * states + state] = final[state]
    common = common_bound(rows, stage.later.values, states)
    separate, bound = separate_bounds(rows, stage.later.values, states), common.error
    work = rows.work + 8 * rows.states * rows.actions if choice.soft else rows.work
    work = work // rows.states * states
    for step in range(steps.horizon - 1, -1, -1):
        stage.first, stage.row, stage.now.some_lost = steps.enter(rows, step), step * states, False
        inverse_paid = in_parallel(step_back, states, work, rows, choice, stage, stages)
        least = max(least_scale(rows), LEAST_ENTROPY * choice.temperature * (steps.horizon - step))
        if is_separate:
            separate.least_scale = least
            separate.noise = (rows.discount + rows.rounding.discount) * bound + common.noise(rows)
            error = in_parallel(bound_each, states, 2 * work, rows, goal, choice, stage, separate)
            common.note_range(rows, stage.now.values, states)
            separate.later, separate.now = separate.now, separate.later
        else:
            paid = 1 / inverse_paid if inverse_paid > 0 else 0.0
            error = bound_all(rows, choice, stage, common, states, paid)
            if not is_met_by_all(goal, common, error, least):
                return False
        bound, stage.later, stage.now = max(bound, error), stage.now, stage.later
    stages.error_bound[0] = bound if bound < math.inf else math.inf
    return separate.is_met


def _last_stage(rows: Rows, final: Floats, states: int) -> Stage:
    later, pairs = _level(rows.states + 1), states * rows.actions
    for state in range(states):
        if final[state] == -math.inf:
            later.lost[state] = later.some_lost = True
        else:
            later.values[state] = final[state]
    return Stage(
        first=0,
        row=0,
        inverse=inverse_totals(rows),
        later=later,
        now=_level(rows.states + 1),
        q=floats(pairs),
        tops=floats(states),
        gaps=floats(pairs),
        weights=floats(pairs),
    )


def _level(size: int) -> Level:
    values, lost = filled(floats(size), size, 0.0), filled(flags(size), size, False)
    return Level(values=values, lost=lost, some_lost=False)


def _refuse(rows: int, states: int, actions: int, choice: Choice, stages: Stages) -> None:
    """`rows` is the number of states at all the steps together."""
    filled(stages.values, rows + states, math.nan)
    filled(stages.q, rows * actions, math.nan)
    filled(stages.policy, rows, 0)
    if stages.has_advantage or choice.soft:
        filled(stages.advantage, rows * actions, math.nan)
    if choice.soft:
        filled(stages.probabilities, rows * actions, math.nan)
    stages.error_bound[0] = math.inf
