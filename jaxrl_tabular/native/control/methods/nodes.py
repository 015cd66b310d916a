"""Questions that depend only on which outcomes are possible."""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Ints,
    Record,
    copied,
    filled,
    flags,
    ints,
    scratch,
    spend,
)
from jaxrl_tabular.native.chains.graph import Components, Graph, accumulate, components
from jaxrl_tabular.native.chains.policies import all_states
from jaxrl_tabular.native.chains.rows import Rows

STOP = -1  # In a policy, which otherwise holds pairs


class Nodes(Record):
    """States may be merged. The root of a group has the pairs of all, and the others have none."""

    root: Ints
    partner: Ints  # The next state of the group, or -1

    def first(self, state: int) -> int:
        return state if self.root[state] == state else -1

    def is_alone(self, state: int) -> bool:
        return self.root[state] == state and self.partner[state] < 0


def separate(states: int) -> Nodes:
    return Nodes(root=all_states(states), partner=filled(ints(states), states, -1))


def merged_by(label: Ints, states: int) -> Nodes:
    """The states of one label are a group, whose root is the first."""
    nodes, last = separate(states), filled(ints(states), states, -1)
    for state in range(states):
        before, last[label[state]] = last[label[state]], state
        if before >= 0:
            nodes.root[state], nodes.partner[before] = nodes.root[before], state
    return nodes


def available(rows: Rows) -> Flags:
    allowed = flags(rows.states * rows.actions)
    for pair in range(rows.states * rows.actions):
        allowed[pair] = rows.reward[pair] > -math.inf
    return allowed


def _outcomes(rows: Rows, allowed: Flags) -> int:
    count = 0
    for pair in range(rows.states * rows.actions):
        length = rows.end[pair] - rows.begin[pair]
        count += length if allowed[pair] else 0
    spend(2 * count)
    return count


def components_under(rows: Rows, nodes: Nodes, allowed: Flags) -> Components:
    states = rows.states
    begin, seen = ints(states + 1), filled(ints(states + 1), states + 1, -1)
    target, end = ints(min(_outcomes(rows, allowed), states * states) + 1), 0
    for state in range(states):
        begin[state], seen[states], member = end, state, nodes.first(state)
        while member >= 0:
            for pair in range(member * rows.actions, (member + 1) * rows.actions):
                if not allowed[pair]:
                    continue
                successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
                for k in range(rows.end[pair] - rows.begin[pair]):
                    if seen[successor[k]] != state and probability[k] > 0:
                        seen[successor[k]], target[end] = state, successor[k]
                        end += 1
            member = nodes.partner[member]
    begin[states] = end
    return components(Graph(size=states, begin=begin, end=begin[1:], target=target))


def incoming(rows: Rows, allowed: Flags) -> Graph:
    """For each state, and for the end after them, the pairs that can lead there."""
    size, target = rows.states + 1, ints(_outcomes(rows, allowed))
    begin = filled(ints(size + 1), size, 0)
    for pair in range(rows.states * rows.actions):
        if allowed[pair]:
            successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
            for k in range(rows.end[pair] - rows.begin[pair]):
                if probability[k] > 0:
                    begin[successor[k]] += 1
    accumulate(begin, size)
    for pair in range(rows.states * rows.actions):
        if allowed[pair]:
            successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
            for k in range(rows.end[pair] - rows.begin[pair]):
                if probability[k] > 0:
                    begin[successor[k]] -= 1
                    target[begin[successor[k]]] = pair
    return Graph(size=size, begin=begin, end=begin[1:], target=target)


def steer(rows: Rows, nodes: Nodes, into: Graph, allowed: Flags, near: Flags, policy: Ints) -> None:
    """Spread `near`, which is [S + 1], to the states that `allowed` can bring into it.

    Each gets the pair that is likeliest to reach those that joined before it.
    """
    with scratch():
        queue, queued, length = ints(into.size), flags(into.size), 0
        for state in range(into.size):
            queued[state] = near[state]
            if near[state]:
                queue[length], length = state, length + 1
        done = 0
        while done < length:
            state, done = queue[done], done + 1
            if not near[state]:
                policy[state], near[state] = _likeliest(rows, nodes, allowed, near, state), True
            if length == into.size:
                continue
            for edge in range(into.begin[state], into.end[state]):
                owner = nodes.root[into.target[edge] // rows.actions]
                if allowed[into.target[edge]] and not queued[owner]:
                    queue[length], queued[owner] = owner, True
                    length += 1
    spend(2 * rows.work)


def _likeliest(rows: Rows, nodes: Nodes, allowed: Flags, near: Flags, state: int) -> int:
    choice, most, member = STOP, 0.0, nodes.first(state)
    while member >= 0:
        for pair in range(member * rows.actions, (member + 1) * rows.actions):
            chance = rows.chance(pair, near) if allowed[pair] else 0.0
            if chance > most:
                choice, most = pair, chance
        member = nodes.partner[member]
    return choice


def moves(rows: Rows, pair: int, state: int) -> bool:
    successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
    for k in range(rows.end[pair] - rows.begin[pair]):
        if probability[k] > 0 and successor[k] != state:
            return True
    return False


def prune(rows: Rows, into: Graph, allowed: Flags, safe: Flags) -> None:
    """Forbid each pair that can enter a state which is not `safe`, and has no move of its own."""
    with scratch():
        count, queue, length = filled(ints(rows.states), rows.states, 0), ints(rows.states), 0
        for state in range(rows.states):
            for pair in range(state * rows.actions, (state + 1) * rows.actions):
                if allowed[pair] and moves(rows, pair, state):
                    count[state] += 1
            if count[state] == 0 and not safe[state]:
                queue[length], length = state, length + 1
        while length > 0:
            state, length = queue[length - 1], length - 1
            for edge in range(into.begin[state], into.end[state]):
                pair = into.target[edge]
                owner = pair // rows.actions
                if allowed[pair] and owner != state:
                    allowed[pair], count[owner] = False, count[owner] - 1
                    if count[owner] == 0 and not safe[owner]:
                        queue[length], length = owner, length + 1
    spend(rows.work)


def end_components(rows: Rows, allowed: Flags) -> Ints:
    """The largest sets in which a policy can stay and go anywhere, as a label for each state.

    Only the pairs that stay in theirs are left `allowed`. A state in none has a label of its own.
    """
    states, alone = rows.states, separate(rows.states)
    into, label, unsettled = incoming(rows, allowed), ints(states), True
    nowhere = filled(flags(states), states, False)
    while unsettled:
        prune(rows, into, allowed, nowhere)
        with scratch():
            copied(label, states, components_under(rows, alone, allowed).label)
        unsettled = False
        for state in range(states):
            for edge in range(into.begin[state], into.end[state]):
                pair = into.target[edge]
                if allowed[pair] and label[pair // rows.actions] != label[state]:
                    allowed[pair], unsettled = False, True
    return label
