"""A finite horizon's equations."""

import math

from jaxrl_tabular.compiler.routines import Floats, Record, copied, filled, floats, spend, unusual
from jaxrl_tabular.contract.estimate import Status
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.native.chains.flows import flow_of
from jaxrl_tabular.native.chains.reading import Table, read, read_model
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.shares import sharing_of


class Steps(Record):
    """As `run` takes it. The rows of a stack are those of one step after another."""

    horizon: int
    states: int  # Of one step
    varies: bool
    discounts: Floats  # For each step, if the model varies
    discount_errors: Floats

    def enter(self, rows: Rows, step: int) -> int:
        """Gives `rows` this step's discount, and the number of its first state there."""
        own = step if self.varies else 0
        rows.discount = self.discounts[own]
        rows.rounding.discount = 0.0 if rows.discount == 1 else self.discount_errors[own]
        return own * self.states


def add_up(
    table: Table, steps: Steps, weights: Floats, transpose: bool, given: Floats, answer: Floats
) -> int:
    """Values from the last step back, or visits from the first on."""
    rows, states, actions, size = read(table), steps.states, table.actions, table.states + 1
    last, sums = filled(floats(size), size, 0.0), filled(floats(size), size, 0.0)
    flow = flow_of(rows, states)
    for turn in range(steps.horizon + 1):
        step = turn if transpose else steps.horizon - turn
        copied(sums, states, given[step * states :])
        if turn > 0:
            acting = step - 1 if transpose else step
            first, taken = steps.enter(rows, acting), weights[acting * states * actions :]
            for state in range(states):
                for own in range(state * actions, (state + 1) * actions):
                    pair = first * actions + own
                    is_taken = taken[own] > 0 and rows.reward[pair] > -math.inf
                    if transpose:
                        flow.shares[own] = taken[own] * last[state] if is_taken else 0.0
                    elif is_taken:
                        share = taken[own] * rows.discount * flow.inverse[pair]
                        sums[state] += share * rows.weighted_sum(pair, last)
            if transpose:
                flow.carry(rows, first, sums)
        copied(answer[step * states :], states, sums)
        last, sums = sums, last
        spend(rows.work * states // rows.states)
    return Status.CONVERGED if rows.valid else Status.INVALID


def visit(table: Table, steps: Steps, rule: Rule, start: Floats, visits: Floats) -> int:
    rows, states, actions = read_model(table), steps.states, table.actions
    size = table.states + 1
    now, later = filled(floats(size), size, 0.0), filled(floats(size), size, 0.0)
    copied(now, states, start)
    flow, valid, is_stranded = flow_of(rows, states), rows.valid, False
    sharing = sharing_of(states, actions, flow.shares)
    for step in range(steps.horizon):
        first = steps.enter(rows, step)
        if rows.has_dead_end:
            for state in range(states):
                is_stranded = is_stranded or (now[state] > 0 and rows.dead_end[first + state])
        if not sharing.share(rows, first, rule, step * states if rule.per_step else 0, now):
            valid = False
        copied(visits[step * states * actions :], states * actions, flow.shares)
        flow.carry(rows, first, filled(later, states, 0.0))
        now, later = later, now
        spend(rows.work * states // rows.states)
    if unusual(not valid):
        return Status.INVALID
    return Status.REACHES_DEAD_END if is_stranded else Status.CONVERGED
