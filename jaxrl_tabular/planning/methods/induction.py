"""Backward induction, which carries each state's error and scale beside its value."""

import math

from jaxrl_tabular.chains.policies import read_choice
from jaxrl_tabular.chains.rows import ROUNDOFF, SLACK, Rows, Table, read
from jaxrl_tabular.chains.stages import Steps
from jaxrl_tabular.compiler.routines import Floats, Record, filled, floats, in_parallel
from jaxrl_tabular.planning.bounds.accuracy import ACCEPTED, Goal, least_scale
from jaxrl_tabular.planning.bounds.residuals import backup_error
from jaxrl_tabular.planning.methods.evaluation import mixing_error
from jaxrl_tabular.planning.methods.quick_induction import Choice, Stages, is_quickly_solved
from jaxrl_tabular.planning.methods.total_reward import LOWEST_LOG

_NEGLIGIBLE_LOG = 45  # An action this far behind, in temperatures, has less weight than a rounding.


class _Stage(Record):
    values: Floats
    errors: Floats
    scales: Floats


class _Induction(Record):
    later: _Stage
    now: _Stage
    step: int
    states: int
    first: int  # This step's first state among the rows
    worst: float  # No later error is larger.
    weights: Floats
    q: Floats
    noise: Floats  # Of each pair's Q, with `worst` for the later errors
    tolerance: float
    converged: bool


def _stage(size: int) -> _Stage:
    return _Stage(
        values=filled(floats(size), size, 0.0),
        errors=filled(floats(size), size, 0.0),
        scales=filled(floats(size), size, 0.0),
    )


def induct(
    table: Table, steps: Steps, goal: Goal, choice: Choice, final: Floats, stages: Stages
) -> int:
    rows, pairs = read(table), steps.states * table.actions
    rows.valid = rows.valid and (0 < choice.temperature < math.inf or not choice.soft)
    if (
        rows.valid
        and not choice.follows
        and is_quickly_solved(rows, steps, goal, choice, final, stages)
    ):
        return 1
    work = _Induction(
        later=_stage(rows.states + 1),
        now=_stage(rows.states + 1),
        step=0,
        states=steps.states,
        first=0,
        worst=0.0,
        weights=floats(pairs),
        q=floats(pairs),
        noise=floats(pairs),
        tolerance=goal.tolerance,
        converged=False,
    )
    states, bound, work.converged = steps.states, 0.0, rows.valid
    for state in range(states):
        value = final[state] if rows.valid else math.nan
        stages.values[steps.horizon * states + state] = work.later.values[state] = value
        work.later.errors[state], work.later.scales[state] = (
            rows.rounding.stored * abs(value),
            abs(value),
        )
        bound = max(bound, work.later.errors[state])
    cost = (2 * rows.work + 16 * choice.soft * rows.states * rows.actions) // rows.states * states
    for step in range(steps.horizon - 1, -1, -1):
        work.step, work.first, work.worst = step, steps.enter(rows, step), bound
        bound = max(bound, in_parallel(_step_back, states, cost, rows, choice, work, stages))
        work.later, work.now = work.now, work.later
    stages.error_bound[0] = bound if bound < math.inf and rows.valid else math.inf
    return 0 + work.converged


def _own_error(rows: Rows, later: _Stage, pair: int, q: float) -> float:
    mean = (q - rows.reward[pair]) / rows.discount if rows.discount > 0 else 0.0
    change, spread = rows.change(pair, later.values, mean)
    # Q was summed from 0, and not in differences.
    arithmetic = 2 * (rows.end[pair] - rows.begin[pair] + 1) * ROUNDOFF * abs(mean)
    carried = rows.change(pair, later.errors, 0.0)[0] * (rows.discount + rows.rounding.discount)
    growth = 1 + 2 * rows.rounding.probability * (spread > 0)
    return backup_error(rows, pair, mean, change, spread) + arithmetic + growth * carried


def _step_back(
    rows: Rows, choice: Choice, work: _Induction, stages: Stages, start: int, end: int
) -> float:
    """Gives the largest error, with the rounding to the model's floats."""
    later, now, actions, worst = work.later, work.now, rows.actions, 0.0
    carried, temperature = (rows.discount + rows.rounding.discount) * work.worst, choice.temperature
    for state in range(start, end):
        first, row = (work.first + state) * actions, work.step * work.states + state
        q, noise, weights = (
            work.q[state * actions :],
            work.noise[state * actions :],
            work.weights[state * actions :],
        )
        best = 0
        for action in range(actions):
            q[action], noise[action] = rows.reward[first + action], 0.0
            if q[action] > -math.inf:
                change, spread = rows.change(first + action, later.values, 0.0)
                q[action] += rows.discount * change
                noise[action] = backup_error(rows, first + action, 0.0, change, spread) + carried
            best = action if q[action] > q[best] else best

        value, entropy = _chosen(rows, choice, work, state, best, q, weights)
        error, scale, floor = 0.0, entropy, value - _NEGLIGIBLE_LOG * temperature
        for action in range(actions):
            pair, weight, own = first + action, weights[action], noise[action]
            counts = weight > 0 if choice.follows else q[action] + 2 * own >= floor
            if counts:
                own = _own_error(rows, later, pair, q[action])
            if counts and choice.follows:
                own += 2 * rows.rounding.stored * choice.policy.is_mixed * abs(q[action] - value)
                error += weight * (own + mixing_error(rows) * abs(q[action]))
            elif counts:
                error = max(error, own + min(q[action] - floor, 0.0))
            if weight > 0:
                scale += weight * (
                    rows.size[pair] + rows.discount * rows.change(pair, later.scales, 0.0)[0]
                )
        if choice.soft:  # The temperature's own rounding, a sum of exponentials, and its log
            error += rows.rounding.stored * entropy + ROUNDOFF * (
                (actions + 8) * temperature + abs(value)
            )
        scale = max(scale, abs(value))
        now.values[state], now.errors[state], now.scales[state] = value, error, scale

        error = SLACK * (error + rows.rounding.stored * abs(value))
        wanted = ACCEPTED * max(scale, least_scale(rows))
        if not (
            error <= (work.tolerance if work.tolerance > 0 else wanted)
            and abs(value) <= rows.largest
        ):
            work.converged = False
        worst, stages.values[row], stages.policy[row] = max(worst, error), value, best
        _write(rows, choice, q, weights, value, row * actions, stages)
    return worst


def _chosen(
    rows: Rows, choice: Choice, work: _Induction, state: int, best: int, q: Floats, weights: Floats
) -> tuple[float, float]:
    """The state's value, and what entropy adds to that. It leaves the policy in `weights`."""
    total = mean = 0.0
    if choice.follows:
        row = state + choice.per_step * work.step * work.states
        if not read_choice(rows, work.first + state, choice.policy, row, weights):
            work.converged, total = False, math.nan
        for action in range(rows.actions):
            total += weights[action] * q[action] if weights[action] > 0 else 0.0
        return total, 0.0
    acts = q[best] > -math.inf or q[best] != q[best]
    for action in range(rows.actions):
        weights[action] = float(action == best and acts)
    if not (choice.soft and acts):
        return q[best] if acts else 0.0, 0.0
    for action in range(rows.actions):
        if action != best and q[action] > -math.inf:
            weights[action] = math.exp((q[action] - q[best]) / choice.temperature)
            mean += weights[action] * (q[action] - q[best])
        total += weights[action]
    share, added = 1 / total, choice.temperature * math.log(total)
    for action in range(rows.actions):
        weights[action] *= share
    return q[best] + added, added - mean * share


def _write(
    rows: Rows, choice: Choice, q: Floats, weights: Floats, value: float, first: int, stages: Stages
) -> None:
    acts, coldness = False, 1 / choice.temperature if choice.soft else 0.0
    for action in range(rows.actions):
        stages.q[first + action], acts = q[action], acts or q[action] != -math.inf
        if stages.has_advantage:
            stages.advantage[first + action] = q[action] - value
    for action in range(rows.actions if choice.soft else 0):
        logged = (
            max((q[action] - value) * coldness, LOWEST_LOG) if q[action] != -math.inf else q[action]
        )
        stages.advantage[first + action] = logged if acts else -math.log(rows.actions)
        stages.probabilities[first + action] = weights[action] if acts else 1 / rows.actions
