"""Eliminates the greedy chains of distinct models, each made alone, laid over their union."""

import math
from typing import Any

from jaxrl_tabular.compiler.routines import Floats, Ints, Record, filled, flat, ints, like, scratch
from jaxrl_tabular.native.chains.chain import Chain, empty_chain
from jaxrl_tabular.native.chains.ordering import ordered
from jaxrl_tabular.native.scoring.criteria import Criterion
from jaxrl_tabular.native.scoring.elimination import (
    MOST_SWEEPS,
    LaneChains,
    lane_chains,
    unless_negligible,
)
from jaxrl_tabular.native.scoring.models import Elimination, Models
from jaxrl_tabular.native.scoring.runs import Reached, Runs, reached_by
from jaxrl_tabular.native.scoring.widths import Width

_MOST_CHAINS = 64  # At once. They should stay in the cache.


class OverUnions(Elimination):
    width: Width

    def score(
        self, models: Models, criterion: Criterion, runs: Runs, first: int, which: Ints, count: int
    ) -> None:
        for block in range(0, count, _MOST_CHAINS):
            with scratch():
                size = min(_MOST_CHAINS, count - block)
                _score_block(models, criterion, self.width, runs, first, which[block:], size)


def _score_block(
    models: Models,
    criterion: Criterion,
    width: Width,
    runs: Runs,
    first: int,
    which: Ints,
    count: int,
) -> None:
    """Chains with little in common would cause too much fill-in together, and go one by one."""
    greedy = _greedy(models, criterion, runs, first, which[0])
    policies, work = filled(like(greedy, count), 1, greedy), 0
    for number in range(1, count):
        policies[number] = _greedy(models, criterion, runs, first, which[number])
    for number in range(count):
        work += policies[number].reached.followed.chain.sweep_work()
    budget = MOST_SWEEPS * work / count
    if count > 1 and _eliminate(policies, count, budget, criterion, width, runs):
        return
    for number in range(count):
        with scratch():
            _eliminate(policies[number:], 1, math.inf, criterion, width, runs)


class _Greedy(Record):
    run: int
    start: Floats
    reached: Reached


def _greedy(models: Models, criterion: Criterion, runs: Runs, first: int, run: int) -> _Greedy:
    table, start = models.table(first + run, criterion), models.start(first + run)
    return _Greedy(run=run, start=start, reached=reached_by(table, start, runs.q_of(table, run)))


class _Union(Record):
    """Of some chains, on the states that any of them reaches. Only its edges are set."""

    chain: Chain
    members: Ints


def _eliminate(
    policies: Any, count: int, budget: float, criterion: Criterion, width: Width, runs: Runs
) -> bool:
    """Gives whether the budget allowed it."""
    union = _union(policies, count)
    ordering = ordered(union.chain, budget)
    if ordering.sparse < 0:
        return False
    chains, edge_to = (
        lane_chains(union.chain, ordering, width),
        ints(policies[0].reached.rows.states),
    )
    at_once = width.count()
    for turn in range((count + at_once - 1) // at_once):
        group = turn * at_once
        used = min(at_once, count - group)
        _lay_over(union, policies[group:], used, at_once, edge_to, chains)
        values = flat(chains.values())
        for lane in range(used):
            greedy, total = policies[group + lane], 0.0
            for i in range(union.chain.size):
                total += greedy.start[union.members[i]] * values[i * at_once + lane]
            runs.value[greedy.run] = criterion.score(total, greedy.reached.rows.discount)
    return True


def _union(policies: Any, count: int) -> _Union:
    only = policies[0].reached
    if count == 1:
        return _Union(chain=only.followed.chain, members=only.members)
    states, edges, size = only.rows.states, 0, 0
    members, place = ints(states), filled(ints(states), states, -1)
    for number in range(count):
        reached = policies[number].reached
        edges += reached.followed.chain.edges()
        for i in range(reached.followed.chain.size):
            place[reached.members[i]] = 0
    for state in range(states):
        if place[state] >= 0:
            members[size], place[state], size = state, size, size + 1
    union, listed, end = empty_chain(size, edges + 1), filled(ints(states), states, -1), 0
    for row in range(size):
        union.begin[row] = end
        for number in range(count):
            reached = policies[number].reached
            chain, i = reached.followed.chain, reached.place[members[row]]
            if i < chain.size:
                for edge in range(chain.begin[i], chain.end[i]):
                    union.target[end] = target = reached.members[chain.target[edge]]
                    end += 0 if listed[target] == row else 1
                    listed[target] = row
        union.end[row] = end
    for edge in range(end):
        union.target[edge] = place[union.target[edge]]
    return _Union(chain=union, members=members)


def _lay_over(
    union: _Union, policies: Any, count: int, at_once: int, edge_to: Ints, chains: LaneChains
) -> None:
    """A state that a chain does not reach ends its episodes."""
    laid = chains.chain
    filled(laid.weight, laid.end[laid.size - 1], 0.0)
    for row in range(laid.size):
        laid.leak[row], chains.reward[row] = 1.0, 0.0
        for edge in range(laid.begin[row], laid.end[row]):
            edge_to[union.members[laid.target[edge]]] = edge
        for lane in range(count):
            reached = policies[lane].reached
            chain, i = reached.followed.chain, reached.place[union.members[row]]
            if i < chain.size:
                flat(laid.leak)[row * at_once + lane] = chain.leak[i]
                flat(chains.reward)[row * at_once + lane] = reached.followed.reward[i]
                for edge in range(chain.begin[i], chain.end[i]):
                    slot = edge_to[reached.members[chain.target[edge]]]
                    flat(laid.weight)[slot * at_once + lane] = unless_negligible(chain.weight[edge])
