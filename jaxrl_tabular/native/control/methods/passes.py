"""Greedy passes over some states, which keep the equations of the policy up to date."""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    filled,
    floats,
    in_parallel,
    ints,
    spend,
    unordered,
)
from jaxrl_tabular.native.chains.chain import Chain, empty_chain
from jaxrl_tabular.native.chains.rows import LONG_ROW, ROUNDOFF, Rows
from jaxrl_tabular.native.chains.schedule import Schedule, arranged, in_order, unarranged
from jaxrl_tabular.native.control.methods.nodes import STOP, Nodes
from jaxrl_tabular.native.control.methods.planner import Planner

_CLEAR_GAIN = 2.0**-30  # Of the values. A smaller one is compared with what rounding can do.
_GAIN_ROUNDINGS = 8
_CERTAIN_GROUP = 32
_WORTH_PRUNING = 64  # The work of one state
_WORK_FOR_A_PAIR = 4  # Besides its outcomes


class Choices(Planner):
    """One pair for each state."""

    policy: Ints
    nodes: Nodes

    def owner(self, state: int) -> int:
        return self.nodes.root[state]

    def is_greedy(self) -> bool:
        return True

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
    schedule: Schedule  # Of a pass in place
    is_divided: bool  # Whether that has been given stretches where it can be
    downward: bool
    gain_down: float  # What a pass in place in that direction promises, as the sum of its changes
    gain_up: float
    myopic: bool  # Whether the values are all alike, so that a pass need read no outcome
    seen: Floats  # The values at the start of the last pass
    highest: float  # Of these states' values
    top: float  # No value is above it.
    rise: float  # The sum of each pass's largest change of a value
    runner_up: Floats  # The best Q of the other actions when last tried, less `rise` by then
    group: int  # So many actions have enough outcomes to be worth the same for themselves; or 0.
    last_q: Floats  # That of each group of each state
    slack: float  # No residual is more than so many times what is allowed.
    switched: bool


def part_of(rows: Rows, planner: Choices, members: Ints, size: int, place: Ints) -> Part:
    begin, works = ints(size), floats(size)
    in_parallel(_survey, size, size * rows.actions, rows, planner, members, place, begin, works)
    edges, work = 0, 0.0
    for i in range(size):
        begin[i], edges, work = edges, edges + begin[i], work + works[i]
    group = 0
    if work > (LONG_ROW + _WORK_FOR_A_PAIR) * size * rows.actions:
        group = 1
    elif rows.is_certain and rows.actions >= _CERTAIN_GROUP:
        group = _CERTAIN_GROUP
    groups = size * _groups(rows.actions, group)
    return Part(
        members=members,
        size=size,
        place=place,
        chain=replace(empty_chain(size, edges), begin=begin),
        b=floats(size),
        x=works,
        work=min(int(work), rows.work),
        keeps_chain=True,
        in_place=False,
        schedule=in_order(size),
        is_divided=False,
        downward=False,
        gain_down=math.inf,
        gain_up=math.inf,
        myopic=False,
        seen=filled(floats(size), size, 0.0),
        highest=0.0,
        top=math.inf,
        rise=0.0,
        runner_up=filled(floats(size), size, math.inf),
        group=group,
        last_q=filled(floats(groups), groups, math.inf),
        slack=math.inf,
        switched=False,
    )


def _survey(
    rows: Rows,
    planner: Choices,
    members: Ints,
    place: Ints,
    lengths: Ints,
    works: Floats,
    start: int,
    end: int,
) -> float:
    """Finds each state's place, the length of its longest row, and the work of a backup."""
    for i in range(start, end):
        longest, work, member = 0, 0, planner.nodes.first(members[i])
        while member >= 0:
            for pair in range(member * rows.actions, (member + 1) * rows.actions):
                longest = max(longest, rows.end[pair] - rows.begin[pair])
                work += rows.end[pair] - rows.begin[pair] + _WORK_FOR_A_PAIR
            member = planner.nodes.partner[member]
        place[members[i]], lengths[i], works[i] = i, longest, work
    return 0.0


def forget_other_actions(rows: Rows, part: Part) -> None:
    filled(part.runner_up, part.size, math.inf)
    filled(part.last_q, part.size * _groups(rows.actions, part.group), math.inf)


def divide(rows: Rows, planner: Choices, part: Part) -> None:
    """Gives the part a schedule with several stretches, if its moves allow one."""
    schedule = unarranged(part.size)
    in_parallel(_mark_seams, schedule.stretches, part.work // 4, rows, planner, part, schedule)
    part.schedule, part.is_divided = arranged(schedule, False), True


def _mark_seams(
    rows: Rows, planner: Choices, part: Part, schedule: Schedule, start: int, end: int
) -> float:
    """The members are in order, so a stretch of them lies within a range of the states."""
    for stretch in range(start, end):
        first, last = schedule.first(stretch), schedule.first(stretch + 1)
        lowest, highest = part.members[first], part.members[last - 1]
        for i in range(first, last):
            member = planner.nodes.first(part.members[i])
            while member >= 0 and not schedule.is_hub(rows.actions):
                for pair in range(member * rows.actions, (member + 1) * rows.actions):
                    successor, count = rows.successors(pair), rows.end[pair] - rows.begin[pair]
                    if schedule.is_hub(count):
                        schedule.in_seam[i] = True
                        continue
                    for k in range(count):
                        if not lowest <= successor[k] <= highest and part.place[successor[k]] >= 0:
                            schedule.in_seam[part.place[successor[k]]] = True
                member = planner.nodes.partner[member]
            if member >= 0:
                schedule.in_seam[i] = True
    return 0.0


def _set_row(rows: Rows, planner: Choices, part: Part, i: int) -> None:
    chain, state, values = part.chain, part.members[i], planner.progress.values
    pair, end = planner.policy[state], chain.begin[i]
    b, leak, moving = rows.stop[state], 1.0, 0.0
    if pair != STOP:
        successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
        b, leak, share = rows.reward[pair], 1 - rows.discount, rows.discount / rows.total(pair)
        unchanged = part.size if part.size == rows.states else 0  # Numbers that need no look-up
        count, targets, weights = rows.end[pair] - rows.begin[pair], chain.target, chain.weight
        if rows.contiguous and count == unchanged and _has_no_zero(probability, count, share):
            end, moving = end + count - 1, _copy_full_row(probability, share, chain, i)
            count = 0
        for k in range(count):
            weight, other = share * probability[k], successor[k]
            target = other if other < unchanged else part.place[other]
            if target < 0:
                leak, b = leak + weight, b + weight * values[other]
            elif target != i and weight > 0:
                targets[end], weights[end] = target, weight
                end, moving = end + 1, moving + weight
    chain.end[i], chain.leak[i], chain.diagonal[i], part.b[i] = end, leak, leak + moving, b


def _has_no_zero(probability: Floats, count: int, share: float) -> bool:
    zeros = 0
    for k in unordered(0, count):
        zeros += 0 if share * probability[k] > 0 else 1
    return zeros == 0


def _copy_full_row(probability: Floats, share: float, chain: Chain, state: int) -> float:
    """An edge to every other state. Gives the sum of their weights."""
    target, weight = chain.target[chain.begin[state] :], chain.weight[chain.begin[state] :]
    total = 0.0
    for skipped in range(2):  # The states below this one, and then those above it
        first, last = state if skipped > 0 else 0, chain.size - 1 if skipped > 0 else state
        for k in unordered(first, last):
            term = share * probability[k + skipped]
            target[k], weight[k] = k + skipped, term
            total += term
    return total


def set_rows(rows: Rows, planner: Choices, part: Part, start: int, end: int) -> float:
    for i in range(start, end):
        part.x[i] = planner.progress.values[part.members[i]]
        if part.keeps_chain:
            _set_row(rows, planner, part, i)
    return 0.0


def _note_rise(rows: Rows, part: Part) -> None:
    """No Q has risen by more than the discount times what any value has (Hastings, 1976)."""
    most = top = 0.0 if rows.can_end or part.size < rows.states else -math.inf
    for i in unordered(0, part.size):
        value = part.x[i]
        most = max(most, value - part.seen[i])
        top = max(top, value)
        part.seen[i] = value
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


def improve(rows: Rows, planner: Choices, part: Part) -> float:
    """A pass from the values that are also in `x`. Gives the largest relative residual."""
    _note_rise(rows, part)
    part.switched, schedule = False, part.schedule
    if not part.in_place:
        return in_parallel(_improve_turns, part.size, part.work, rows, planner, part)
    worst = in_parallel(_improve_stretches, schedule.stretches, part.work, rows, planner, part)
    for turn in range(schedule.stretches):
        first, last = schedule.seam_at(turn, part.downward)
        worst = max(worst, _improve_turns(rows, planner, part, first, last))
    _note_gain(part)
    return worst


def _note_gain(part: Part) -> None:
    """The other direction's promise grows while it waits, so it gets one pass in five at least."""
    gain = 0.0
    for i in unordered(0, part.size):
        gain += abs(part.x[i] - part.seen[i])
    if part.downward:
        part.gain_down, part.gain_up = gain, 2 * max(part.gain_up, gain / 16)
    else:
        part.gain_down, part.gain_up = 2 * max(part.gain_down, gain / 16), gain


def _improve_stretches(rows: Rows, planner: Choices, part: Part, start: int, end: int) -> float:
    worst = 0.0
    for stretch in range(start, end):
        first, last = part.schedule.first(stretch), part.schedule.seam[stretch]
        worst = max(worst, _improve_turns(rows, planner, part, first, last))
    return worst


def _improve_turns(rows: Rows, planner: Choices, part: Part, start: int, end: int) -> float:
    """It passes over a state whose other actions cannot have caught up.

    Likewise, a bound takes the place of the advantage of an action that cannot have, or that the
    best next state could not save.
    """
    progress, values, worst = planner.progress, planner.progress.values, 0.0
    rise, onward = part.rise + _CLEAR_GAIN * abs(part.rise), rows.discount * part.top
    # Among a few short rows, a branch that is hard to predict costs more than it saves.
    prunes = part.top < math.inf and part.work > _WORTH_PRUNING * part.size
    for turn in range(start, end):
        i = part.schedule.order[start + end - 1 - turn if part.downward else turn]
        state = part.members[i]
        own, current = values[state], planner.policy[state]
        allowed = progress.allowed[state] + progress.relative * abs(own)
        assured = own - part.slack * allowed  # No more than the Q of the state's own action
        if part.runner_up[i] + rise < assured:
            worst = max(worst, part.slack)
            continue
        choice, member, second = STOP, planner.nodes.first(state), -math.inf
        residual = best = rows.stop[state] - own
        cutoff = assured - onward if prunes else -math.inf
        if part.group > 0 and not part.myopic and planner.nodes.is_alone(state):
            choice, residual, best, second = _rank_groups(rows, planner, part, i, assured, cutoff)
            member = -1
        while member >= 0:
            for pair in range(member * rows.actions, (member + 1) * rows.actions):
                advantage = rows.reward[pair]
                if part.myopic:
                    advantage -= (1 - rows.discount + rows.discount * rows.ending[pair]) * own
                elif advantage > cutoff or pair == current:
                    advantage = rows.advantage(pair, values, own)
                elif advantage > -math.inf:
                    advantage += onward - own
                residual = advantage if pair == current else residual
                choice = pair if advantage > best else choice
                lesser = advantage if advantage < best else best
                best = advantage if advantage > best else best
                second = lesser if lesser > second else second
            member = planner.nodes.partner[member]
        gain = best - residual
        if gain > allowed / 2 and _is_gain(rows, values, state, choice, current, best, gain):
            planner.policy[state], residual = choice, best
            if not part.switched:  # Threads would pass the record back and forth at each write.
                part.switched = True
            if part.keeps_chain:
                _set_row(rows, planner, part, i)
        part.runner_up[i] = own + (second if residual == best else best) - part.rise
        part.x[i], worst = own + residual, max(worst, abs(residual) / allowed)
        if part.in_place:
            values[state] = own + residual
    return worst


def _rank_groups(
    rows: Rows, planner: Choices, part: Part, i: int, assured: float, cutoff: float
) -> tuple[int, float, float, float]:
    """The best pair; and the advantages of the current one, of the best, and of the next best.

    It tries only the groups of actions that can have caught up.
    """
    values, state, group = planner.progress.values, part.members[i], part.group
    own, current, first = values[state], planner.policy[state], state * rows.actions
    stop, rise = rows.stop[state] - own, part.rise + _CLEAR_GAIN * abs(part.rise)
    residual = stop if current == STOP else rows.advantage(current, values, own)
    choice, best, second = current, residual, -math.inf
    if current != STOP:
        choice, best, second = STOP if stop > best else current, max(best, stop), min(best, stop)
    groups, leader = _groups(rows.actions, group), -1
    for number in range(groups):
        pair, last_q = first + number * group, part.last_q[i * groups + number :]
        last = min(pair + group, first + rows.actions)
        advantage, is_own = last_q[0] + rise - own, pair <= current < last
        if is_own or not last_q[0] + rise < assured:
            if group > 1:
                advantage = rows.best_certain(pair, current if is_own else last, values, own)
                if is_own:
                    advantage = max(advantage, rows.best_certain(current + 1, last, values, own))
            elif is_own or rows.reward[pair] == -math.inf:
                advantage = -math.inf
            elif rows.reward[pair] > cutoff:
                advantage = rows.advantage(pair, values, own)
            else:
                advantage = rows.reward[pair] + rows.discount * part.top - own
            last_q[0] = own + (max(advantage, residual) if is_own else advantage) - part.rise
        leader = pair if advantage > best else leader
        lesser = advantage if advantage < best else best
        best = advantage if advantage > best else best
        second = lesser if lesser > second else second
    if leader < 0:
        return choice, residual, best, second
    if group == 1:
        return leader, residual, best, second
    choice, most = current, residual
    for pair in range(leader, min(leader + group, first + rows.actions)):
        advantage = rows.certain_advantage(pair, values, own)
        choice = pair if advantage > most else choice
        most = advantage if advantage > most else most
    return choice, residual, most, most


def _groups(actions: int, group: int) -> int:
    return (actions + group - 1) // group if group > 0 else 0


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
