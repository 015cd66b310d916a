"""Scores many runs on one model, from its layout."""

import math

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    filled,
    flat,
    ints,
    lanes,
    scratch,
)
from jaxrl_tabular.native.chains.reading import Table
from jaxrl_tabular.native.scoring.criteria import Criterion, solve_alone
from jaxrl_tabular.native.scoring.elimination import LaneChains, unless_negligible
from jaxrl_tabular.native.scoring.iteration import iterate
from jaxrl_tabular.native.scoring.layout import Layout, layout_in
from jaxrl_tabular.native.scoring.runs import Runs, greedy_weights
from jaxrl_tabular.native.scoring.widths import AllLanes, Width


def score_in_one_model(
    table: Table,
    start: Floats,
    words: Ints,
    criterion: Criterion,
    width: Width,
    all_runs: Runs,
    first: int,
    most: int,
) -> bool:
    """`width` is that of the iteration."""
    runs, table.discount = all_runs.part(table, first, most), criterion.discount(table.discount)
    which, count = ints(runs.count), 0
    for run in range(runs.count):
        if runs.has_value(table, run):
            which[count], count = run, count + 1
    if count == 0:
        return True
    layout = layout_in(words, table)
    if runs.is_shared[which[0]] > 0 and layout.pattern.size > 0:
        _eliminate_distinct(layout, table, start, criterion, runs, which, count)
        return True
    for number in range(iterate(layout.rows, layout.shares, start, runs, which, count, width)):
        with scratch():
            runs.value[which[number]] = solve_alone(table, start, criterion, runs, which[number])
    return True


def _eliminate_distinct(
    layout: Layout,
    table: Table,
    start: Floats,
    criterion: Criterion,
    runs: Runs,
    which: Ints,
    count: int,
) -> None:
    """Where rewards are sparse, many runs have learned nothing yet. One stands for them all."""
    constant, constants, distinct = ints(count), 0, 0
    for number in range(count):
        run = which[number]
        if runs.is_constant(table, run):
            constant[constants], constants = run, constants + 1
            if constants > 1:
                continue
        which[distinct], distinct = run, distinct + 1
    _eliminate(layout, start, criterion, runs, which, distinct)
    for number in range(1, constants):
        runs.value[constant[number]] = runs.value[constant[0]]


def _eliminate(
    layout: Layout, start: Floats, criterion: Criterion, runs: Runs, which: Ints, count: int
) -> None:
    rows, members, size = layout.rows, layout.pattern.members, layout.pattern.size
    chains, weights, total = layout.pattern.lane_chains(), lanes(size * rows.actions), lanes(1)
    sums = filled(lanes(rows.states + 1), rows.states + 1, 0.0)
    for group in range(0, count, LANES):
        lane_runs = AllLanes().lane_runs(which[group:], count - group)
        greedy_weights(rows, members, size, runs.q, lane_runs, weights)
        _mix(layout, weights, sums, chains)
        values, total[0] = chains.values(), 0.0
        for i in range(size):
            total[0] += start[members[i]] * values[i]
        for lane in range(min(LANES, count - group)):
            runs.value[lane_runs[lane]] = criterion.score(flat(total)[lane], rows.discount)


def _mix(layout: Layout, weights: Lanes, sums: Lanes, chains: LaneChains) -> None:
    """`sums` are 0, before and after."""
    rows, members, chain = layout.rows, layout.pattern.members, chains.chain
    for i in range(chain.size):
        reward = ending = 0.0
        for action in range(rows.actions):
            weight, pair = weights[i * rows.actions + action], members[i] * rows.actions + action
            if rows.reward[pair] > -math.inf:
                reward += weight * rows.reward[pair]
                ending += weight * rows.ending[pair]
                rows.push(pair, weight * layout.shares[pair], sums)
        chains.reward[i], chain.leak[i] = reward, 1 - rows.discount + rows.discount * ending
        for edge in range(chain.begin[i], chain.end[i]):
            state = members[chain.target[edge]]
            chain.weight[edge], sums[state] = unless_negligible(sums[state]), 0.0
        sums[members[i]] = 0.0
