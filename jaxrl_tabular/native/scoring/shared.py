"""The chains of several policies of one model, with a policy in each lane.

All have their moves among those of the policy that takes every action, so one ordering serves.
Where its fill is too large, the chains mostly mix fast, and a few backups serve.
"""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Lanes,
    Record,
    filled,
    floats,
    ints,
    lanes,
    like,
    spend,
)
from jaxrl_tabular.native.chains.chain import Chain, geometry
from jaxrl_tabular.native.chains.elimination import Factors, eliminate, room_for_factors, substitute
from jaxrl_tabular.native.chains.ordering import ordered
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE

# In sweeps of all moves. One policy's chain is soon solved alone if it mixes fast or is certain.
_SWEEPS_IF_EASY, SWEEPS = 16, 128
_FAST_MIXING = 0.85  # The most that a backup may leave of the range of the changes


class Shared(Record):
    """Pair `i * actions + action` is that of `members[i]`. Its moves add `chance` to an `edge`."""

    members: Ints
    chain: Chain
    edges: int
    factors: Factors
    first: Ints  # Of each pair's moves
    edge: Ints
    chance: Floats


def sharing_budget(union: Chain, deterministic: bool) -> float:
    return (
        float(_SWEEPS_IF_EASY if deterministic or geometry(union)[0] else SWEEPS)
        * union.sweep_work()
    )


def in_lanes(union: Chain) -> Chain:
    """Room for a chain with these edges in each lane."""
    leak = filled(lanes(union.size), 1, 0.0)
    return replace(union, weight=lanes(union.end[union.size - 1]), leak=leak, diagonal=leak)


def shared_by(rows: Rows, union: Chain, members: Ints, place: Ints) -> Shared:
    """`union` is the chain of all actions, on states that `place` numbers."""
    size, edges, moves = union.size, union.end[union.size - 1], 0
    for i in range(size):
        for pair in range(members[i] * rows.actions, (members[i] + 1) * rows.actions):
            moves += rows.end[pair] - rows.begin[pair]
    first, edge, chance = ints(size * rows.actions + 1), ints(moves), floats(moves)
    edge_to, moves = ints(size), 0
    for i in range(size):
        for own in range(union.begin[i], union.end[i]):
            edge_to[union.target[own]] = own
        for action in range(rows.actions):
            pair, first[i * rows.actions + action] = members[i] * rows.actions + action, moves
            successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
            share = rows.discount / rows.total(pair)
            for k in range(rows.end[pair] - rows.begin[pair]):
                target = place[successor[k]]
                if share * probability[k] > NEGLIGIBLE and target != i and target < size:
                    edge[moves], chance[moves], moves = (
                        edge_to[target],
                        share * probability[k],
                        moves + 1,
                    )
    first[size * rows.actions] = moves
    chain = in_lanes(union)
    factors = room_for_factors(chain, ordered(union, math.inf))
    return Shared(
        members=members,
        chain=chain,
        edges=edges,
        factors=factors,
        first=first,
        edge=edge,
        chance=chance,
    )


def values_under(rows: Rows, shared: Shared, weights: Lanes, values: Lanes) -> None:
    """At discount 1 each step has a `NEGLIGIBLE` chance of being the last.

    So a loop that pays nothing is worth 0, and any other its gain over that chance.
    """
    chain = shared.chain
    filled(chain.weight, shared.edges, 0.0)
    for i in range(chain.size):
        values[i], chain.leak[i] = 0.0, max(1 - rows.discount, NEGLIGIBLE)
        for action in range(rows.actions):
            own, pair = i * rows.actions + action, shared.members[i] * rows.actions + action
            if rows.reward[pair] > -math.inf:
                values[i] += weights[own] * rows.reward[pair]
                chain.leak[i] += weights[own] * (rows.discount * rows.ending[pair])
                for move in range(shared.first[own], shared.first[own + 1]):
                    chain.weight[shared.edge[move]] += weights[own] * shared.chance[move]
    substitute(eliminate(chain, shared.factors), values, values, False)


def iterate_under(rows: Rows, weights: Lanes, values: Lanes, tolerance: Lanes) -> Lanes:
    """Back up a guess of [S + 1] `values`. Gives 1 in the lanes that come within `tolerance`.

    The range of a backup's changes bounds all that are to come (MacQueen, 1966). A lane stops when
    that is small or shrinks slowly, so what it finds does not depend on the others. With floats
    for lanes it finds the very same for one policy.
    """
    change, horizon = like(tolerance, rows.states), rows.discount / (1 - rows.discount)
    met = 0.0 * tolerance
    going, before = met + 1, met + math.inf
    while going > 0:
        low = high = 0.0 * met
        for state in range(rows.states):
            total = 0.0 * met
            for pair in range(state * rows.actions, (state + 1) * rows.actions):
                if weights[pair] > 0:
                    total += weights[pair] * _backed_up(rows, pair, values)
            change[state] = total - values[state]
            if state == 0 and not rows.can_end:
                low = high = change[0]
            low, high = min(low, change[state]), max(high, change[state])
        done = going * ((high - low) * horizon <= tolerance)
        level = done * horizon * (low + high) / 2
        for state in range(rows.states):
            values[state] += going * change[state] + level
        met, going = met + done, (going - done) * (high - low < _FAST_MIXING * before)
        before = high - low
        spend(rows.work)
    return met


def _backed_up(rows: Rows, pair: int, values: Lanes) -> Lanes:
    successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
    ahead, total = probability[0] * values[successor[0]], probability[0]
    for k in range(1, rows.end[pair] - rows.begin[pair]):
        ahead += probability[k] * values[successor[k]]
        total += probability[k]
    return rows.reward[pair] + rows.discount / total * ahead
