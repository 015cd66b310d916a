"""Greedy passes over some states, which keep the equations of the policy up to date."""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    filled,
    floats,
    ints,
    spend,
    unordered,
)
from jaxrl_tabular.native.chains.chain import Chain, empty_chain
from jaxrl_tabular.native.chains.rows import ROUNDOFF, Rows
from jaxrl_tabular.native.control.methods.nodes import STOP, Nodes
from jaxrl_tabular.native.control.methods.planner import Planner

_CLEAR_GAIN = 2.0**-30  # Of the values. A smaller one is compared with what rounding can do.
_GAIN_ROUNDINGS = 8


class Choices(Planner):
    """One pair for each state."""

    policy: Ints
    nodes: Nodes

    def owner(self, state: int) -> int:
        return self.nodes.root[state]

    def best(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        best, member = stop, self.nodes.first(state)
        while member >= 0:
            for pair in unordered(member * rows.actions, (member + 1) * rows.actions):
                best = max(best, per_pair[pair])
            member = self.nodes.partner[member]
        return best

    def of_policy(self, rows: Rows, state: int, per_pair: Floats, stop: float) -> float:
        return stop if self.policy[state] == STOP else per_pair[self.policy[state]]

    def reward_size(self, rows: Rows, state: int) -> float:
        return self.of_policy(rows, state, rows.size, 0.0)


class Part(Record):
    """Some states, numbered from 0, and their policy's equations. All others' values are final."""

    members: Ints
    size: int
    place: Ints  # Of each state among them, or -1
    chain: Chain
    b: Floats
    x: Floats
    work: int  # Of a pass
    keeps_chain: bool
    in_place: bool
    downward: bool
    myopic: bool  # Whether the values are all alike, so that a pass need read no outcome
    seen: Floats  # The values at the start of the last pass
    highest: float  # Of these states' values
    top: float  # No value is above it.
    rise: float  # The sum of each pass's largest change of a value
    runner_up: Floats  # The best Q of the other actions when last tried, less `rise` by then
    slack: float  # No residual is more than so many times what is allowed.
    switched: bool


def part_of(rows: Rows, planner: Choices, members: Ints, size: int, place: Ints) -> Part:
    begin, edges, work = ints(size), 0, 0
    for i in range(size):
        place[members[i]], begin[i], longest, member = i, edges, 0, planner.nodes.first(members[i])
        while member >= 0:
            for pair in range(member * rows.actions, (member + 1) * rows.actions):
                longest = max(longest, rows.end[pair] - rows.begin[pair])
                work += rows.end[pair] - rows.begin[pair] + 4
            member = planner.nodes.partner[member]
        edges += longest
    return Part(
        members=members,
        size=size,
        place=place,
        chain=replace(empty_chain(size, edges), begin=begin),
        b=floats(size),
        x=floats(size),
        work=min(work, rows.work),
        keeps_chain=True,
        in_place=False,
        downward=False,
        myopic=False,
        seen=filled(floats(size), size, 0.0),
        highest=0.0,
        top=math.inf,
        rise=0.0,
        runner_up=filled(floats(size), size, math.inf),
        slack=math.inf,
        switched=False,
    )


def _set_row(rows: Rows, planner: Choices, part: Part, i: int) -> None:
    chain, state = part.chain, part.members[i]
    pair, end = planner.policy[state], chain.begin[i]
    b, leak, moving = rows.stop[state], 1.0, 0.0
    if pair != STOP:
        successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
        b, leak, share = rows.reward[pair], 1 - rows.discount, rows.discount / rows.total(pair)
        unchanged = part.size if part.size == rows.states else 0  # Numbers that need no look-up
        for k in range(rows.end[pair] - rows.begin[pair]):
            weight, other = share * probability[k], successor[k]
            target = other if other < unchanged else part.place[other]
            if target < 0:
                leak, b = leak + weight, b + weight * planner.progress.values[other]
            else:
                chain.target[end], chain.weight[end] = target, weight
                weight = 0.0 if target == i else weight
                end += 1 if weight > 0 else 0
                moving += weight
    chain.end[i], chain.leak[i], chain.diagonal[i], part.b[i] = end, leak, leak + moving, b


def set_rows(rows: Rows, planner: Choices, part: Part, start: int, end: int) -> float:
    for i in range(start, end):
        part.x[i] = planner.progress.values[part.members[i]]
        _set_row(rows, planner, part, i)
    return 0.0


def note_rise(rows: Rows, planner: Choices, part: Part) -> None:
    """No Q has risen by more than the discount times what any value has (Hastings, 1976)."""
    most = top = 0.0 if rows.can_end or part.size < rows.states else -math.inf
    for i in range(part.size):
        value = planner.progress.values[part.members[i]]
        most = value - part.seen[i] if value - part.seen[i] > most else most
        top, part.seen[i] = value if value > top else top, value
    part.rise, part.highest = part.rise + rows.discount * most, top
    part.top = top if part.size == rows.states and part.slack < math.inf else math.inf
    spend(part.size)


def rounding_of(rows: Rows, pair: int, state: int, values: Floats) -> float:
    """About what the last digits of the values can do to an advantage. Staying does nothing."""
    own = abs(values[state])
    if pair == STOP:
        return _GAIN_ROUNDINGS * ROUNDOFF * own
    size = rows.size[pair] + (1 - rows.discount) * own
    successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
    for k in range(rows.end[pair] - rows.begin[pair]):
        if successor[k] != state:
            size += probability[k] * (abs(values[successor[k]]) + own)
    return _GAIN_ROUNDINGS * ROUNDOFF * size


def improve(rows: Rows, planner: Choices, part: Part, start: int, end: int) -> float:
    """Gives the largest residual, over what its state is allowed.

    It passes over a state whose other actions cannot have caught up, and over an action that the
    best next state could not save.
    """
    progress, values, worst = planner.progress, planner.progress.values, 0.0
    rise = part.rise + _CLEAR_GAIN * abs(part.rise)
    for turn in range(start, end):
        i = part.size - 1 - turn if part.downward else turn
        state = part.members[i]
        own, current = values[state], planner.policy[state]
        allowed = progress.allowed[state] + progress.relative * abs(own)
        assured = own - part.slack * allowed  # No more than the Q of the state's own action
        if part.runner_up[i] + rise < assured:
            worst = max(worst, part.slack)
            continue
        choice, member, second = STOP, planner.nodes.first(state), -math.inf
        residual = best = rows.stop[state] - own
        cutoff = assured - rows.discount * part.top if part.top < math.inf else -math.inf
        while member >= 0:
            for pair in range(member * rows.actions, (member + 1) * rows.actions):
                advantage = rows.reward[pair]
                if part.myopic:
                    advantage -= (1 - rows.discount + rows.discount * rows.ending[pair]) * own
                elif advantage > cutoff or pair == current:
                    advantage = rows.advantage(pair, values, own)
                elif advantage > -math.inf:
                    advantage += rows.discount * part.top - own
                residual = advantage if pair == current else residual
                choice = pair if advantage > best else choice
                lesser = advantage if advantage < best else best
                best = advantage if advantage > best else best
                second = lesser if lesser > second else second
            member = planner.nodes.partner[member]
        gain = best - residual
        if gain > allowed / 2 and _is_gain(rows, values, state, choice, current, best, gain):
            planner.policy[state], residual, part.switched = choice, best, True
            if part.keeps_chain:
                _set_row(rows, planner, part, i)
        part.runner_up[i] = own + (second if residual == best else best) - part.rise
        part.x[i], worst = own + residual, max(worst, abs(residual) / allowed)
        if part.in_place:
            values[state] = own + residual
    return worst


def _is_gain(
    rows: Rows, values: Floats, state: int, new: int, old: int, best: float, gain: float
) -> bool:
    if gain > _CLEAR_GAIN * (abs(values[state]) + abs(best)):
        return True
    return gain > rounding_of(rows, new, state, values) + rounding_of(rows, old, state, values)


def settle_alone(rows: Rows, planner: Choices, state: int) -> int:
    """A component of one state has a closed form. Gives a loop that does not lose, or `STOP`."""
    values, member = planner.progress.values, planner.nodes.first(state)
    choice, best, loop = STOP, rows.stop[state], STOP
    while member >= 0:
        for pair in range(member * rows.actions, (member + 1) * rows.actions):
            if rows.reward[pair] > -math.inf:
                successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
                total = ahead = leaving = 0.0
                for k in range(rows.end[pair] - rows.begin[pair]):
                    total += probability[k]
                    if successor[k] != state:
                        ahead += probability[k] * values[successor[k]]
                        leaving += probability[k]
                leak = (1 - rows.discount) * total + rows.discount * leaving
                value = (rows.reward[pair] * total + rows.discount * ahead) / leak
                if leak == 0 and rows.reward[pair] >= 0:
                    loop = pair
                elif value > best:
                    choice, best = pair, value
        member = planner.nodes.partner[member]
    values[state], planner.policy[state] = best, choice
    spend(8 * rows.actions)
    return loop
