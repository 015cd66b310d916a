"""The routine behind `finite_horizon`: from a model's arrays to proved values."""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    anywhere,
    copied,
    filled,
    flags,
    floats,
    in_parallel,
    unusual,
    usual,
)
from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import LEAST_ENTROPY, STRICT, Goal
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.native.chains.reading import Table, inverse_totals, read_model
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.stages import Steps
from jaxrl_tabular.native.control.bounds.accuracy import least_scale
from jaxrl_tabular.native.control.bounds.stages import (
    bound_all,
    bound_each,
    common_bound,
    separate_bounds,
)
from jaxrl_tabular.native.control.methods.blocks import blocks_of, step_all
from jaxrl_tabular.native.control.methods.softmax import softmax_for
from jaxrl_tabular.native.control.methods.stage import Level, Stage


def induct(
    table: Table,
    steps: Steps,
    goal: Goal,
    rule: Rule,
    final: Floats,
    keeps_advantage: bool,
    answer: Estimate,
) -> int:
    """If one bound for all states is not small enough, it starts again with one for each."""
    rows, converged = read_model(table), False
    rows.valid = rows.valid and (0 < rule.temperature < math.inf or not rule.is_soft())
    for state in range(steps.states):
        rows.valid = rows.valid and final[state] < math.inf
    for attempt in range(2):
        if usual(rows.valid) and anywhere(not converged):
            stage = _last_stage(rows, rule, final, steps.states, keeps_advantage)
            converged = _attempt(rows, steps, goal, rule, stage, answer, attempt > 0)
    if unusual(not rows.valid):
        refuse(steps.horizon, steps.states, rows.actions, rule, keeps_advantage, answer)
        return Status.INVALID
    copied(answer.values[steps.horizon * steps.states :], steps.states, final)
    return Status.CONVERGED if converged else Status.FELL_SHORT


def _attempt(
    rows: Rows,
    steps: Steps,
    goal: Goal,
    rule: Rule,
    stage: Stage,
    answer: Estimate,
    is_separate: bool,
) -> bool:
    states = steps.states
    common = common_bound(rows, stage.later.values, states)
    separate, bound = separate_bounds(rows, stage.later.values, states), common.error
    work = rows.work + 8 * rows.states * rows.actions if rule.is_soft() else rows.work
    work = work // rows.states * states
    blocks = blocks_of(rows, steps, rule, stage, is_separate)
    for step in range(steps.horizon - 1, -1, -1):
        stage.first, stage.row = steps.enter(rows, step), step * states
        stage.now.has_infeasible = False
        inverse_size = step_all(rows, rule, stage, blocks, answer, states, work)
        least = max(least_scale(rows), LEAST_ENTROPY * rule.temperature * (steps.horizon - step))
        if is_separate:
            separate.least_scale = least
            separate.noise = (rows.discount + rows.rounding.discount) * bound + common.noise(rows)
            error = in_parallel(bound_each, states, 2 * work, rows, goal, rule, stage, separate)
            common.note_range(rows, stage.now.values, states)
            separate.later, separate.now = separate.now, separate.later
        else:
            reward_size = 1 / inverse_size if inverse_size > 0 else 0.0
            error = bound_all(rows, rule, stage, common, states, reward_size)
            if anywhere(not goal.is_met(error, max(common.scale, least), STRICT)):
                return False
        bound, stage.later, stage.now = max(bound, error), stage.now, stage.later
    answer.error_bound[0] = bound if bound < math.inf else math.inf
    return separate.is_met


def _last_stage(rows: Rows, rule: Rule, final: Floats, states: int, keeps_advantage: bool) -> Stage:
    later, pairs = _level(rows.states + 1), states * rows.actions
    for state in range(states):
        if final[state] == -math.inf:
            later.infeasible[state] = later.has_infeasible = True
        else:
            later.values[state] = final[state]
    softmax = softmax_for(states, rows.actions, rule.temperature, is_quick=True)
    return Stage(
        keeps_advantage=keeps_advantage,
        first=0,
        row=0,
        inverse=inverse_totals(rows),
        later=later,
        now=_level(rows.states + 1),
        q=floats(pairs),
        softmax=softmax,
        weights=softmax.probabilities,
    )


def _level(size: int) -> Level:
    values, infeasible = filled(floats(size), size, 0.0), filled(flags(size), size, False)
    return Level(values=values, infeasible=infeasible, has_infeasible=False)


def refuse(
    horizon: int, states: int, actions: int, rule: Rule, keeps_advantage: bool, answer: Estimate
) -> None:
    rows = horizon * states
    filled(answer.values, rows + states, math.nan)
    filled(answer.q, rows * actions, math.nan)
    filled(answer.policy, rows, 0)
    if keeps_advantage or rule.is_soft():
        filled(answer.advantage, rows * actions, math.nan)
    if rule.is_soft():
        filled(answer.probabilities, rows * actions, math.nan)
    answer.error_bound[0] = math.inf
