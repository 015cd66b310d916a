"""The routine of `greedy_value` for runs that each have a model of their own.

The greedy chains are laid over the union of their edges, which is ordered once for all the runs.
Then each lane eliminates another model's chain.
"""

from dataclasses import replace
from typing import Any

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    Record,
    copied,
    filled,
    flat,
    ints,
    lanes,
    like,
    scratch,
)
from jaxrl_tabular.native.chains.chain import Chain, empty_chain
from jaxrl_tabular.native.chains.elimination import eliminate, room_for_factors, substitute
from jaxrl_tabular.native.chains.ordering import ordered
from jaxrl_tabular.native.chains.policies import Followed
from jaxrl_tabular.native.chains.rows import Table, unread
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE
from jaxrl_tabular.native.scoring.greedy_chains import Runs, earned, reached_by, score
from jaxrl_tabular.native.scoring.shared import SWEEPS, in_lanes

OWN_ARRAYS = "offsets", "next_state", "probability", "reward", "terminated", "legal", "start"
_MOST_CHAINS = 64  # At once. They should stay in the cache.


class Steps(Record):
    """The elements from one model to the next in each array, or 0 if all share it."""

    offsets: int
    next_state: int
    probability: int
    reward: int
    terminated: int
    legal: int
    start: int


class Models(Record):
    tables: Table
    starts: Floats
    discounts: Floats
    steps: Steps

    def table(self, number: int, average: bool) -> Table:
        tables, steps = self.tables, self.steps
        return replace(
            tables,
            offsets=tables.offsets[number * steps.offsets :],
            next_state=tables.next_state[number * steps.next_state :],
            probability=tables.probability[number * steps.probability :],
            reward=tables.reward[number * steps.reward :],
            terminated=tables.terminated[number * steps.terminated :],
            legal=tables.legal[number * steps.legal :],
            discount=1.0 if average else self.discounts[number],
        )

    def start(self, number: int) -> Floats:
        return self.starts[number * self.steps.start :]


class _Greedy(Record):
    """A run's chain, on the states that it reaches."""

    run: int
    members: Ints
    place: Ints
    followed: Followed
    start: Floats
    discount: float


def score_distinct(models: Models, average: bool, all_runs: Runs, first: int, most: int) -> int:
    runs, states = all_runs.part(models.tables, first, most), models.tables.states
    copied(runs.values, runs.count * states, runs.guess)
    exact, count = ints(runs.count), 0
    for run in range(runs.count):
        if runs.shares[run] > 0 and runs.has_value(models.table(first + run, average), run):
            exact[count], count = run, count + 1
        else:
            _score_alone(models, average, runs, first, run)
    for block in range((count + _MOST_CHAINS - 1) // _MOST_CHAINS):
        own, size = exact[block * _MOST_CHAINS :], min(_MOST_CHAINS, count - block * _MOST_CHAINS)
        with scratch():
            scored = _score_in_lanes(models, average, runs, first, own, size)
        for number in range(0 if scored else size):
            _score_alone(models, average, runs, first, own[number])
    return 1


def _score_alone(models: Models, average: bool, runs: Runs, first: int, run: int) -> None:
    with scratch():
        table = models.table(first + run, average)
        alone = runs.part(table, run, 1)
        alone.value, alone.values = runs.value[run:], runs.values[run * table.states :]
        score(table, average, models.start(first + run), alone)


def _score_in_lanes(
    models: Models, average: bool, runs: Runs, first: int, which: Ints, count: int
) -> bool:
    """False if the chains have so little in common that their union would fill in too much."""
    one, states, work = _greedy(models, average, runs, first, which[0]), models.tables.states, 0
    chains = like(one, count)
    for number in range(count):
        chains[number] = _greedy(models, average, runs, first, which[number]) if number > 0 else one
        work += chains[number].followed.chain.sweep_work()
    union = _union(chains, count, states)
    ordering = ordered(union, SWEEPS * work / count)
    if ordering.sparse < 0:
        return False
    chain, values, edge_to = in_lanes(union), lanes(states), ints(states)
    factors = room_for_factors(chain, ordering)
    for group in range((count + LANES - 1) // LANES):
        own, used = chains[group * LANES :], min(LANES, count - group * LANES)
        _lay_over(chain, values, own, used, edge_to)
        with scratch():
            substitute(eliminate(chain, factors), values, values, False)
        for lane in range(used):
            greedy, total = own[lane], 0.0
            for state in range(states):
                total += greedy.start[state] * flat(values)[state * LANES + lane]
            runs.value[greedy.run] = earned(total, greedy.discount, average)
    return True


def _greedy(models: Models, average: bool, runs: Runs, first: int, run: int) -> _Greedy:
    table, start = models.table(first + run, average), models.start(first + run)
    rows = unread(table)
    reached = reached_by(table, rows, start, runs.q[run * table.states * table.actions :])
    return _Greedy(
        run=run,
        members=reached.members,
        place=reached.place,
        followed=reached.followed(rows),
        start=start,
        discount=table.discount,
    )


def _union(chains: Any, count: int, states: int) -> Chain:
    """Only its edges are set."""
    edges = 0
    for number in range(count):
        edges += chains[number].followed.chain.edges()
    union, listed, end = empty_chain(states, edges + 1), filled(ints(states), states, -1), 0
    for state in range(states):
        union.begin[state] = end
        for number in range(count):
            chain, members = chains[number].followed.chain, chains[number].members
            i = chains[number].place[state]
            if i < chain.size:
                for edge in range(chain.begin[i], chain.end[i]):
                    union.target[end] = target = members[chain.target[edge]]
                    end, listed[target] = end + (listed[target] != state), state
        union.end[state] = end
    return union


def _lay_over(union: Chain, rewards: Lanes, chains: Any, count: int, edge_to: Ints) -> None:
    """A state that a chain does not reach ends its episodes. The faint leak is that of `shared`."""
    filled(union.weight, union.end[union.size - 1], 0.0)
    for state in range(union.size):
        union.leak[state], rewards[state] = 1.0, 0.0
        for edge in range(union.begin[state], union.end[state]):
            edge_to[union.target[edge]] = edge
        for lane in range(count):
            followed, members = chains[lane].followed, chains[lane].members
            chain, i = followed.chain, chains[lane].place[state]
            if i < chain.size:
                flat(union.leak)[state * LANES + lane] = max(chain.leak[i], NEGLIGIBLE)
                flat(rewards)[state * LANES + lane] = followed.reward[i]
                for edge in range(chain.begin[i], chain.end[i]):
                    slot, weight = edge_to[members[chain.target[edge]]], chain.weight[edge]
                    flat(union.weight)[slot * LANES + lane] = weight * (weight > NEGLIGIBLE)
