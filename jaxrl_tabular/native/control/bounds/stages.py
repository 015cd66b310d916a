"""The errors of backward induction: one bound for all states, or else one for each."""

import math

from jaxrl_tabular.compiler.routines import Floats, Record, filled, floats, unordered
from jaxrl_tabular.contract.goal import LENIENT, SLACK, Goal
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.control.bounds.residuals import backup_error
from jaxrl_tabular.native.control.methods.evaluation import mixing_error
from jaxrl_tabular.native.control.methods.softmax import QUICK_EXP_ROUNDINGS
from jaxrl_tabular.native.control.methods.stage import Stage

_NEGLIGIBLE_LOG = 45  # An action this far behind, in temperatures, has less weight than a rounding.


class Common(Record):
    """What holds for all states at a step. It leaves a step little else to do."""

    size: float  # No pair's reward is larger,
    longest: int  # and no list longer.
    low: float  # The range of the values
    high: float
    error: float
    scale: float  # No state's is smaller.

    def magnitude(self) -> float:
        return max(self.high, -self.low)

    def noise(self, rows: Rows) -> float:
        """As in `backup_error`, with the range of the values for each pair's own spread."""
        rounding, arithmetic = rows.rounding, (2 * self.longest + 8) * ROUNDOFF
        spread = self.high - self.low if self.longest > 1 else 0.0
        noise = rounding.probability * spread + arithmetic * self.magnitude()
        noise *= max(rows.discount, 1.0)
        return noise + rounding.discount * self.magnitude() + rounding.absolute

    def note_range(self, rows: Rows, values: Floats, count: int) -> float:
        """It includes the end's value if episodes can end. Gives the least magnitude."""
        low = high = 0.0 if rows.can_end else values[0]
        nearest = math.inf
        for i in unordered(0, count):
            low, high = min(low, values[i]), max(high, values[i])
            nearest = min(nearest, abs(values[i]))
        self.low, self.high = low, high
        return nearest


def common_bound(rows: Rows, final: Floats, states: int) -> Common:
    size, longest = 0.0, 1
    for pair in range(rows.states * rows.actions):
        size, longest = max(size, rows.size[pair]), max(longest, rows.end[pair] - rows.begin[pair])
    common = Common(size=size, longest=longest, low=0.0, high=0.0, error=0.0, scale=0.0)
    common.note_range(rows, final, states)
    common.error = rows.rounding.stored * common.magnitude()
    return common


def bound_all(
    rows: Rows, rule: Rule, stage: Stage, common: Common, states: int, reward_size: float
) -> float:
    """Takes `common` one step back. Gives the error, with the rounding to the model's floats."""
    rounding = rows.rounding
    error = (rows.discount + rounding.discount) * common.error
    error += rounding.reward * common.size + common.noise(rows)
    if rule.is_soft():
        arithmetic = (QUICK_EXP_ROUNDINGS + rows.actions) * ROUNDOFF
        error += rule.temperature * (rounding.stored * math.log(rows.actions) + arithmetic)
    if rule.is_given():
        largest_q = common.size + rows.discount * common.magnitude()
        error += (2 * _policy_rounding(rows, rule) + mixing_error(rows)) * largest_q
    nearest = common.note_range(rows, stage.now.values, states)
    onward = 0.0 if rows.can_end else rows.discount * common.scale
    common.error, common.scale = error, max(reward_size + onward, nearest)
    if not common.magnitude() <= rows.largest:
        return math.inf
    return SLACK * (error + (rounding.stored + 2 * ROUNDOFF) * common.magnitude())


class Errors(Record):
    """Of each state at one step."""

    errors: Floats
    scales: Floats


class Separate(Record):
    later: Errors
    now: Errors
    noise: float  # No Q is further off, but for the rounding of its own reward.
    least_scale: float
    is_met: bool


def separate_bounds(rows: Rows, final: Floats, states: int) -> Separate:
    later = _no_errors(rows.states + 1)
    for state in range(states):
        later.scales[state] = abs(final[state])
        later.errors[state] = rows.rounding.stored * abs(final[state])
    now = _no_errors(rows.states + 1)
    return Separate(later=later, now=now, noise=0.0, least_scale=0.0, is_met=True)


def _no_errors(size: int) -> Errors:
    return Errors(errors=filled(floats(size), size, 0.0), scales=filled(floats(size), size, 0.0))


def bound_each(
    rows: Rows, goal: Goal, rule: Rule, stage: Stage, bounds: Separate, start: int, end: int
) -> float:
    """Gives the largest error, with the rounding to the model's floats."""
    worst = 0.0
    for state in range(start, end):
        error = scale = 0.0
        size = abs(stage.now.values[state])
        if not stage.now.infeasible[state]:
            error, scale = _bound_state(rows, rule, stage, bounds, state)
        bounds.now.errors[state], bounds.now.scales[state] = error, max(scale, size)
        error = SLACK * (error + rows.rounding.stored * size) if size <= rows.largest else math.inf
        if not goal.is_met(error, max(scale, size, bounds.least_scale), LENIENT):
            bounds.is_met = False
        worst = max(worst, error)
    return worst


def _bound_state(
    rows: Rows, rule: Rule, stage: Stage, bounds: Separate, state: int
) -> tuple[float, float]:
    """Its error and its scale. An action that is far behind passes on no error."""
    value, temperature = stage.now.values[state], rule.temperature
    floor, is_mixed = value - _NEGLIGIBLE_LOG * temperature, rule.is_soft() or rule.is_given()
    error = scale = entropy = 0.0
    count, has_chosen = 0, False
    for own in range(state * rows.actions, (state + 1) * rows.actions):
        pair, q = stage.first * rows.actions + own, stage.q[own]
        if q == -math.inf:
            continue
        weight, count = stage.weights[own] if is_mixed else 0.0, count + 1
        if not (is_mixed or has_chosen) and q == value:
            weight, has_chosen = 1.0, True
        if weight > 0:
            onward = rows.discount * rows.change(pair, bounds.later.scales, 0.0)[0]
            scale += weight * (rows.size[pair] + onward)
            entropy += weight * (value - q)
        if rule.is_given() and weight > 0:
            mixing = _policy_rounding(rows, rule) * abs(q - value) + mixing_error(rows) * abs(q)
            error += weight * (_error_of_q(rows, stage, bounds, pair, q) + mixing)
        highest = q + 2 * (bounds.noise + rows.rounding.reward * rows.size[pair])
        if not rule.is_given() and highest >= floor:
            error = max(error, _error_of_q(rows, stage, bounds, pair, q) + min(q - floor, 0.0))
    if not rule.is_soft() or count == 0:
        return error, scale
    # The temperature's own rounding, the exponentials, their sum, and its log
    error += (rows.rounding.stored + (QUICK_EXP_ROUNDINGS + count) * ROUNDOFF) * abs(entropy)
    return error + ROUNDOFF * ((count + 8) * temperature + abs(value)), scale + entropy


def _policy_rounding(rows: Rows, rule: Rule) -> float:
    return 2 * rows.rounding.stored if rule.choice == Choice.PROBABILITIES else 0.0


def _error_of_q(rows: Rows, stage: Stage, bounds: Separate, pair: int, q: float) -> float:
    mean = (q - rows.reward[pair]) / rows.discount if rows.discount > 0 else 0.0
    change, spread = rows.change(pair, stage.later.values, mean)
    onward = rows.discount + rows.rounding.discount
    # Q was summed from 0, and not in differences.
    arithmetic = 2 * (rows.end[pair] - rows.begin[pair] + 2) * ROUNDOFF * onward * abs(mean)
    carried = onward * rows.change(pair, bounds.later.errors, 0.0)[0]
    carried *= 1 + 2 * rows.rounding.probability
    return backup_error(rows, pair, mean, change, spread) + arithmetic + carried
