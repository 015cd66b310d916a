"""What each afterstate is worth, and how far that can be from its worth in the exact model."""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Record,
    filled,
    floats,
    in_parallel,
    unordered,
)
from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.native.chains.rows import ROUNDOFF
from jaxrl_tabular.native.factored.model import Model, find_groups

# Beside the sums of a mean: the discounting, the sum that makes Q, and those that compare it
_OTHER_ROUNDINGS = 8


class Outlook(Record):
    """The first five have an entry for each afterstate, and the last two for each group's pairs."""

    risk: Floats  # -inf if an infeasible state can follow, and otherwise 0
    mean: Floats  # Of the next values
    worth: Floats  # The discounted mean, plus the risk
    error: Floats  # Of that
    other_means: Floats  # Room to work in,
    by_state: Floats  # and likewise for each state
    ahead: Floats  # The worth
    doubt: Floats  # The error


def empty_outlook(model: Model) -> Outlook:
    """A page of memory is free until it is used, as few of those for the groups are."""
    size, pairs = model.transition.afterstates, model.states * model.actions
    return Outlook(
        risk=filled(floats(size), size, 0.0),
        mean=floats(size),
        worth=floats(size),
        error=floats(size),
        other_means=floats(size),
        by_state=floats(model.states),
        ahead=floats(pairs),
        doubt=floats(pairs),
    )


def note_risks(model: Model, outlook: Outlook, lost: Flags) -> None:
    risk, count = outlook.risk, 0
    for state in unordered(0, model.states):
        outlook.by_state[state] = 1.0 if lost[state] else 0.0
        count += 1 if lost[state] else 0
    if count == 0 or model.discount == 0:
        filled(risk, model.transition.afterstates, 0.0)
        return
    model.transition.means(outlook.by_state, risk)
    for i in unordered(0, model.transition.afterstates):
        risk[i] = -math.inf if risk[i] > 0 else 0.0


def look_ahead(model: Model, outlook: Outlook, values: Floats) -> None:
    """An infeasible state holds 0."""
    mean, worth, risk, discount = outlook.mean, outlook.worth, outlook.risk, model.discount
    model.transition.means(values, mean)
    for i in unordered(0, model.transition.afterstates):
        worth[i] = discount * mean[i] + risk[i]
    _by_group(model, worth, outlook.ahead)


def bound_ahead(
    model: Model, outlook: Outlook, values: Floats, errors: Floats, has_errors: bool
) -> None:
    """After `look_ahead` of these values, which may have `errors` of their own.

    Rounding a probability matters only as far as its outcome differs from the mean. The root of
    the variance bounds that, unless a square has overflowed or a rare outcome is huge.
    """
    transition, rounding, by_state = model.transition, model.rounding, outlook.by_state
    error, other, onward = outlook.error, outlook.other_means, model.discount + rounding.discount
    arithmetic = (2 * transition.terms + _OTHER_ROUNDINGS) * ROUNDOFF
    for state in unordered(0, model.states):
        by_state[state] = abs(values[state])
    transition.means(by_state, error)
    for state in unordered(0, model.states):
        by_state[state] = values[state] * values[state]
    transition.means(by_state, other)
    by_probability, by_discount = onward * rounding.probability, SLACK * rounding.discount
    by_magnitude, absolute = SLACK * onward * arithmetic, rounding.absolute
    for i in unordered(0, transition.afterstates):
        mean, magnitude = outlook.mean[i], error[i]
        deviation = math.sqrt(other[i] - mean * mean + 4 * arithmetic * other[i]) + absolute
        deviation = deviation if deviation < 2 * magnitude else 2 * magnitude
        inputs = by_probability * deviation + by_discount * abs(mean)
        error[i] = inputs + by_magnitude * magnitude + absolute
    if has_errors:
        transition.means(errors, other)
        growth = onward * (1 + 2 * rounding.probability + arithmetic)
        for i in unordered(0, transition.afterstates):
            error[i] += growth * other[i]
    _by_group(model, error, outlook.doubt)


def harmless_margin(model: Model, outlook: Outlook) -> float:
    """After `bound_ahead`. No error lifts a Q by so much, beside the rounding of its own size."""
    most, share = 0.0, model.rounding.reward * model.discount
    for i in unordered(0, model.transition.afterstates):
        most = max(most, outlook.error[i] + share * abs(outlook.mean[i]))
    return 2 * most


def _by_group(model: Model, by_afterstate: Floats, into: Floats) -> None:
    if model.groups == 0:
        find_groups(model)
    in_parallel(_look_up, model.groups, model.groups * model.actions, model, by_afterstate, into)


def _look_up(model: Model, by_afterstate: Floats, into: Floats, start: int, end: int) -> float:
    actions, last = model.actions, model.transition.afterstates - 1
    for group in range(start, end):
        afterstate, row = model.afterstate[model.leader[group] * actions :], into[group * actions :]
        for action in range(actions):
            row[action] = by_afterstate[min(max(afterstate[action], 0), last)]
    return 0.0
