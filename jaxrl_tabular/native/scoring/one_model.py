"""Scores many runs on one model. All their moves are among those of the uniform policy."""

import math

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    filled,
    flat,
    floats,
    ints,
    lanes,
    scratch,
)
from jaxrl_tabular.native.chains.chain import geometry
from jaxrl_tabular.native.chains.ordering import ordered
from jaxrl_tabular.native.chains.rows import Table
from jaxrl_tabular.native.scoring.criteria import Criterion, solve_alone
from jaxrl_tabular.native.scoring.elimination import (
    MOST_SWEEPS,
    LaneChains,
    lane_chains,
    unless_negligible,
)
from jaxrl_tabular.native.scoring.iteration import iterate
from jaxrl_tabular.native.scoring.runs import Reached, Runs, greedy_weights, reached_by
from jaxrl_tabular.native.scoring.widths import AllLanes, Width

_SWEEPS_IF_EASY = 16  # A policy's own chain is soon solved if it mixes fast or is deterministic.


def is_cheap_to_eliminate(table: Table, start: Floats) -> bool:
    uniform = _reached_by_any(table, start)
    if not uniform.rows.valid:
        return False
    union = uniform.followed.chain
    is_easy = table.longest == 1 or geometry(union).is_scattered
    sweeps = _SWEEPS_IF_EASY if is_easy else MOST_SWEEPS
    return ordered(union, float(sweeps) * union.sweep_work()).sparse >= 0


def score_in_one_model(
    table: Table,
    start: Floats,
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
    if runs.is_shared[which[0]] > 0:
        _eliminate(table, start, criterion, runs, which, count)
        return True
    for number in range(iterate(table, start, runs, which, count, width)):
        with scratch():
            runs.value[which[number]] = solve_alone(table, start, criterion, runs, which[number])
    return True


def _reached_by_any(table: Table, start: Floats) -> Reached:
    pairs = table.states * table.actions
    return reached_by(table, start, filled(floats(pairs), pairs, 0.0))


def _eliminate(
    table: Table, start: Floats, criterion: Criterion, runs: Runs, which: Ints, count: int
) -> None:
    uniform = _reached_by_any(table, start)
    rows, members, union = uniform.rows, uniform.members, uniform.followed.chain
    chains, size = lane_chains(union, ordered(union, math.inf), AllLanes()), union.size
    weights, total = lanes(size * rows.actions), lanes(1)
    sums, shares = filled(lanes(rows.states + 1), rows.states + 1, 0.0), floats(size * rows.actions)
    for i in range(size):
        for action in range(rows.actions):
            pair = members[i] * rows.actions + action
            shares[i * rows.actions + action] = rows.discount / rows.total(pair)
    for group in range(0, count, LANES):
        lane_runs = AllLanes().lane_runs(which[group:], count - group)
        greedy_weights(rows, members, size, runs.q, lane_runs, weights)
        _mix(uniform, weights, shares, sums, chains)
        values, total[0] = chains.values(), 0.0
        for i in range(size):
            total[0] += start[members[i]] * values[i]
        for lane in range(min(LANES, count - group)):
            runs.value[lane_runs[lane]] = criterion.score(flat(total)[lane], rows.discount)


def _mix(uniform: Reached, weights: Lanes, shares: Floats, sums: Lanes, chains: LaneChains) -> None:
    """`shares` are each pair's discount over its total. `sums` are 0, before and after."""
    rows, members, chain = uniform.rows, uniform.members, chains.chain
    for i in range(chain.size):
        reward = ending = 0.0 * weights[0]
        for action in range(rows.actions):
            own, pair = i * rows.actions + action, members[i] * rows.actions + action
            if rows.reward[pair] > -math.inf:
                reward += weights[own] * rows.reward[pair]
                ending += weights[own] * rows.ending[pair]
                rows.push(pair, weights[own] * shares[own], sums)
        chains.reward[i], chain.leak[i] = reward, 1 - rows.discount + rows.discount * ending
        for edge in range(chain.begin[i], chain.end[i]):
            state = members[chain.target[edge]]
            chain.weight[edge], sums[state] = unless_negligible(sums[state]), 0.0
        sums[members[i]] = 0.0
