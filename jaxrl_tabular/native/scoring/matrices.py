"""Eliminates the greedy chains of small distinct models as whole matrices, one to a lane.

Each is written straight from its model's arrays, which the planner has found valid. Listing and
ordering its edges would take longer than the arithmetic that they save.
"""

import math

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Record,
    filled,
    flat,
    ints,
    lanes,
    scratch,
    spend,
)
from jaxrl_tabular.native.chains.elimination import Factors, Triangle, eliminate_block, substitute
from jaxrl_tabular.native.chains.policies import all_states
from jaxrl_tabular.native.chains.reading import Table, read_states, unread
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE
from jaxrl_tabular.native.scoring.criteria import Criterion
from jaxrl_tabular.native.scoring.elimination import unless_negligible
from jaxrl_tabular.native.scoring.models import Elimination, Models
from jaxrl_tabular.native.scoring.runs import Runs

MOST_STATES = 128
_CANCELLED = 2.0**-20  # A mean reward below this share of its terms is left to `read_states`.


class AsMatrices(Elimination):
    def score(
        self, models: Models, criterion: Criterion, runs: Runs, first: int, which: Ints, count: int
    ) -> None:
        size = models.tables.states
        factors, leak, reward = _dense_factors(size), lanes(size), lanes(size)
        for group in range(0, count, LANES):
            used = min(LANES, count - group)
            filled(factors.block, size * size, 0.0)
            filled(leak, size, 1.0)
            filled(reward, size, 0.0)
            for lane in range(used):
                run = which[group + lane]
                table = models.table(first + run, criterion)
                own = _Lane(
                    moves=flat(factors.block)[lane:],
                    leak=flat(leak)[lane:],
                    reward=flat(reward)[lane:],
                )
                _write_chain(table, runs.q_of(table, run), own)
            eliminate_block(factors.block, size, leak, factors.inverse)
            substitute(factors, reward, reward, False)
            for lane in range(used):
                run, total = which[group + lane], 0.0
                start = models.start(first + run)
                for state in range(size):
                    if start[state] > 0:
                        total += start[state] * flat(reward)[state * LANES + lane]
                discount = criterion.discount(models.discounts[first + run])
                runs.value[run] = criterion.score(total, discount)


def _dense_factors(size: int) -> Factors:
    states = all_states(size)
    empty = Triangle(first=filled(ints(size + 1), size + 1, 0), column=ints(0), value=lanes(0))
    return Factors(
        size=size,
        sparse=0,
        order=states,
        place=states,
        alike=ints(0),
        inverse=lanes(size),
        lower=empty,
        upper=empty,
        block=lanes(size * size),
    )


class _Lane(Record):
    """One chain, whose numbers lie `LANES` apart."""

    moves: Floats
    leak: Floats
    reward: Floats


def _write_chain(table: Table, q: Floats, lane: _Lane) -> None:
    """A state with no action is left as it was, to end its episodes."""
    actions, legal = table.actions, table.legal
    for state in range(table.states):
        best, first, last, ties = -math.inf, 0, -1, 0
        for pair in range(state * actions, (state + 1) * actions):
            entry = q[pair]
            entry = entry if legal[pair] else math.nan
            first = pair if entry > best else first
            ties = 1 if entry > best else ties + (1 if entry == best else 0)
            last = pair if entry >= best else last
            best = entry if entry > best else best
        reward = ending = 0.0
        moves = lane.moves[state * table.states * LANES :]
        for pair in range(first, last + 1):
            if legal[pair] and q[pair] == best:
                mean, ends = _add_moves(table, pair, 1 / ties, moves)
                reward, ending = reward + mean, ending + ends
        if ties > 0:
            lane.reward[state * LANES] = reward
            lane.leak[state * LANES] = max(1 - table.discount + table.discount * ending, NEGLIGIBLE)
    spend(table.states * (4 * actions + 4 * table.longest))


def _add_moves(table: Table, pair: int, weight: float, moves: Floats) -> tuple[float, float]:
    """Gives the pair's part of its state's mean reward, and of its chance of ending."""
    begin = pair * table.width if table.width > 0 else table.offsets[pair]
    end = begin + table.width if table.width > 0 else table.offsets[pair + 1]
    total = mean = size = ending = 0.0
    for k in range(begin, end):
        probability, reward = table.probability[k], table.reward[pair if table.one_reward else k]
        reward = reward if probability > 0 else 0.0
        total += probability
        mean += probability * reward
        size += probability * abs(reward)
    share = table.discount * weight / total
    for k in range(begin, end):
        probability, target, ends = table.probability[k], k - begin, False
        if not table.shares_successors:
            target, ends = min(max(table.next_state[k], 0), table.states - 1), table.terminated[k]
        ending += probability if ends else 0.0
        moves[target * LANES] += 0.0 if ends else unless_negligible(share * probability)
    if abs(mean) < _CANCELLED * size:
        return weight * _exact_mean(table, pair), weight * (ending / total)
    return weight * (mean / total), weight * (ending / total)


def _exact_mean(table: Table, pair: int) -> float:
    with scratch():
        rows, state = unread(table), pair // table.actions
        read_states(table, rows, state, state + 1)
        mean = rows.reward[pair]
    return mean
