"""Turns an undiscounted problem into one in which every policy worth following ends.

Two things stand in the way. Where a policy can idle for ever at no cost, the Bellman equation has
many solutions; so each such set of states is merged into one, which may also stop for nothing. And
where no policy can surely end or idle, the value is -inf, provided that every loop there loses.
Those states get a free stop too, and are solved apart, which proves that or finds one that gains.
"""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Flags,
    Ints,
    Record,
    copied,
    filled,
    flags,
    floats,
    ints,
)
from jaxrl_tabular.native.chains.graph import Graph
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.control.methods.nodes import (
    STOP,
    Nodes,
    available,
    end_components,
    incoming,
    merged_by,
    prune,
    separate,
    steer,
)


class Reduction(Record):
    rows: Rows
    nodes: Nodes
    changed: bool
    idle: Flags  # The pairs that stay in their set and pay nothing
    divergent: Flags  # [S + 1]


def unreduced(rows: Rows) -> Reduction:
    divergent = filled(flags(rows.states + 1), rows.states + 1, False)
    return Reduction(
        rows=rows, nodes=separate(rows.states), changed=False, idle=flags(0), divergent=divergent
    )


def reduce(rows: Rows, reduction: Reduction, policy: Ints, given: bool) -> None:
    """Leaves a `policy` that surely ends. If one is `given`, it is kept where it does."""
    states, allowed, safe = rows.states, available(rows), flags(rows.states + 1)
    reduction.idle = _idle_pairs(rows, reduction)
    for state in range(states):
        idles = False
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            idles = idles or reduction.idle[pair]
        safe[state] = idles or rows.stop[state] == 0
        reduction.changed = reduction.changed or idles
    safe[states] = True
    first = filled(ints(states), states, STOP)
    if not _can_all_end(rows, allowed, safe, first):
        _find_divergent(rows, incoming(rows, allowed), allowed, safe, reduction, first)
    if reduction.changed:
        reduction.rows = _merged(rows, reduction, allowed, safe)
    if given:
        _keep_what_ends(rows, policy, allowed, safe, first)
    for state in range(states):
        policy[state] = STOP if reduction.rows.stop[state] == 0 else first[state]


def _can_all_end(rows: Rows, allowed: Flags, safe: Flags, policy: Ints) -> bool:
    """The usual case, for which only the pairs of states that cannot end at once are indexed."""
    states, pairs = rows.states, rows.states * rows.actions
    near, further = copied(flags(states + 1), states + 1, safe), flags(pairs)
    for state in range(states):
        most = 0.0
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if allowed[pair] and rows.ending[pair] > most:
                policy[state], most, near[state] = pair, rows.ending[pair], True
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            further[pair] = allowed[pair] and not near[state]
    steer(rows, separate(states), incoming(rows, further), further, near, policy)
    can_all_end = True
    for state in range(states):
        can_all_end = can_all_end and near[state]
    return can_all_end


def _idle_pairs(rows: Rows, reduction: Reduction) -> Flags:
    """The end components of the pairs that pay nothing. The reduction's nodes merge each."""
    states, pairs = rows.states, rows.states * rows.actions
    idle, has_idle = flags(pairs), False
    for pair in range(pairs):
        idle[pair] = rows.reward[pair] == 0 and rows.ending[pair] == 0
        has_idle = has_idle or idle[pair]
    if not has_idle:
        return idle
    reduction.nodes = merged_by(end_components(rows, idle), states)
    return idle


def _find_divergent(
    rows: Rows, into: Graph, allowed: Flags, safe: Flags, reduction: Reduction, policy: Ints
) -> None:
    """The pairs that risk them are no longer `allowed`. `policy` surely gets somewhere `safe`."""
    near, alone, unsettled = flags(into.size), separate(rows.states), True
    while unsettled:
        steer(rows, alone, into, allowed, copied(near, into.size, safe), policy)
        unsettled = False
        for state in range(rows.states):
            if not (near[state] or reduction.divergent[state]):
                reduction.divergent[state] = reduction.changed = unsettled = True
                filled(allowed[state * rows.actions :], rows.actions, False)
        if unsettled:
            prune(rows, into, allowed, safe)


def _keep_what_ends(rows: Rows, given: Ints, allowed: Flags, safe: Flags, policy: Ints) -> None:
    """Every state then still has some chance of getting nearer to an end, so it surely does."""
    taken = filled(flags(rows.states * rows.actions), rows.states * rows.actions, False)
    for state in range(rows.states):
        if given[state] != STOP:
            taken[given[state]] = allowed[given[state]]
    near = copied(flags(rows.states + 1), rows.states + 1, safe)
    steer(rows, separate(rows.states), incoming(rows, taken), taken, near, policy)


def _merged(rows: Rows, reduction: Reduction, allowed: Flags, safe: Flags) -> Rows:
    states, pairs, root = rows.states, rows.states * rows.actions, reduction.nodes.root
    reward, stop = floats(pairs), floats(states)
    for state in range(states):
        divergent = reduction.divergent[state]
        stop[state] = 0.0 if safe[state] or divergent else -math.inf
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            kept = divergent or (allowed[pair] and not reduction.idle[pair])
            reward[pair] = rows.reward[pair] if kept else -math.inf
    return replace(redirected(rows, root), reward=reward, stop=stop)


def redirected(rows: Rows, destination: Ints) -> Rows:
    """A move into a state leads to its `destination` instead."""
    successor = ints(rows.outcomes)
    for k in range(rows.outcomes):
        old = rows.successor[k]
        successor[k] = destination[old] if old < rows.states else old
    return replace(rows, successor=successor, contiguous=False, can_end=True)


def lifted(rows: Rows, reduction: Reduction, reduced: Ints, endless: Flags) -> Ints:
    """A policy of the original problem that earns as much. `endless` gets where it never ends."""
    states = rows.states
    for state in range(states):
        endless[state] = reduction.divergent[state] or reduced[reduction.nodes.root[state]] == STOP
    if not reduction.changed:
        return reduced
    policy, near = filled(ints(states), states, STOP), filled(flags(states + 1), states + 1, False)
    for state in range(states):
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            is_available = rows.reward[pair] > -math.inf
            if reduction.idle[pair] or (reduction.divergent[state] and is_available):
                policy[state] = pair
    for state in range(states):
        if reduced[state] != STOP:
            owner = reduced[state] // rows.actions
            policy[owner], near[owner] = reduced[state], True
    steer(rows, separate(states), incoming(rows, reduction.idle), reduction.idle, near, policy)
    return policy
