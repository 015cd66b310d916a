"""Gains that differ among states, with true bounds.

Every policy ends up in an end component, and within one the best gain is a single number. So each
is solved alone, and then merged into one state that may stop and be paid its gain. The best total
reward of that model is the best gain (de Alfaro, 1997).
"""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Ints,
    Record,
    filled,
    flags,
    floats,
    ints,
    scratch,
)
from jaxrl_tabular.contract.goal import GAIN_OFFSET, Goal
from jaxrl_tabular.native.chains.graph import Components, grouped
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.control.bounds.accuracy import least_scale
from jaxrl_tabular.native.control.bounds.gain import proved_gain, to_scale
from jaxrl_tabular.native.control.bounds.plateaus import prove
from jaxrl_tabular.native.control.methods.gain import sweep_gain
from jaxrl_tabular.native.control.methods.nodes import (
    STOP,
    Nodes,
    available,
    components_under,
    end_components,
    incoming,
    merged_by,
    separate,
    steer,
)
from jaxrl_tabular.native.control.methods.policy_iteration import greedy_planner


class Ends(Record):
    """The end components."""

    count: int  # If it is 1, the other fields may not be set.
    parts: Components  # Each state that is in none is a part too.
    inside: Flags  # The pairs that stay in theirs

    def first_inside(self, rows: Rows, state: int) -> int:
        """Or `STOP`, if the state is in no end component."""
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if self.inside[pair]:
                return pair
        return STOP


class Multichain(Record):
    gains: Floats
    errors: Floats
    policy: Ints
    iterations: int
    converged: bool


def ends_of(rows: Rows) -> Ends:
    inside = available(rows)
    ends = Ends(count=1, parts=components_under(rows, separate(rows.states), inside), inside=inside)
    if ends.parts.count > 1:
        ends.count, ends.parts = 0, grouped(end_components(rows, inside), rows.states, rows.states)
        for part in range(rows.states):
            if ends.parts.size(part) > 0:
                first = ends.parts.members[ends.parts.first[part]]
                ends.count += 0 if ends.first_inside(rows, first) == STOP else 1
    return ends


def best_gains(rows: Rows, ends: Ends, infeasible: Flags, goal: Goal) -> Multichain:
    states, nodes = rows.states, merged_by(ends.parts.label, rows.states)
    merged, staying = _unshared(rows), filled(ints(states), states, STOP)
    own, scales = _solved_apart(rows, merged.successor, ends, goal, staying)
    _merge(rows, ends, nodes, infeasible, merged)
    offset = GAIN_OFFSET * least_scale(rows)
    choice, near = filled(ints(states), states, STOP), filled(flags(states + 1), states + 1, False)
    for state in range(states):
        near[state] = staying[state] != STOP or infeasible[state]
        if staying[state] != STOP and nodes.root[state] == state:
            choice[state] = ends.first_inside(rows, state)
            size = own.errors[state] if goal.tolerance > 0 else scales[state]
            _pay_for_stopping(
                merged, choice[state], own.gains[state] + offset, size, own.errors[state]
            )
    if not merged.rounding.reward < math.inf:
        return replace(own, errors=filled(own.errors, states, math.inf), converged=False)
    usable = available(merged)
    steer(merged, nodes, incoming(merged, usable), usable, near, choice)

    planner = greedy_planner(merged, nodes, choice, goal.limit)
    proof = prove(merged, planner, goal)
    least = math.inf  # Rounding must not take a gain of 0 below it.
    for state in range(states):
        least = min(least, own.gains[state]) if staying[state] != STOP else least
    for state in range(states):
        own.gains[state] = max(planner.progress.values[nodes.root[state]] - offset, least)
        own.errors[state] = proof.errors[nodes.root[state]] + 3 * rows.rounding.stored * offset
    _leave_where_better(rows, ends, nodes, planner.policy, own.policy)
    own.iterations = max(own.iterations, planner.progress.iterations)
    own.converged = proof.converged
    return own


def _unshared(rows: Rows) -> Rows:
    """With no reward, and with room for other successors of each outcome."""
    pairs, outcomes = rows.states * rows.actions, 0
    for pair in range(pairs):
        outcomes = max(outcomes, rows.end[pair])
    return replace(
        rows,
        outcomes=outcomes,
        successor=filled(ints(outcomes), outcomes, 0),
        is_shared=False,
        contiguous=False,
        is_certain=False,
        reward=filled(floats(pairs), pairs, -math.inf),
        size=filled(floats(pairs), pairs, 0.0),
        ending=filled(floats(pairs), pairs, 0.0),
        stop=filled(floats(rows.states), rows.states, 0.0),
        rounding=replace(rows.rounding, reward=0.0),
        can_end=True,
    )


def _solved_apart(
    rows: Rows, successor: Ints, ends: Ends, goal: Goal, staying: Ints
) -> tuple[Multichain, Floats]:
    """For each state, the best of its own end component; and the scale of that gain.

    `staying` gets the pairs that earn it. Elsewhere the policy takes any.
    """
    states, parts = rows.states, ends.parts
    place, scales = ints(states), floats(states)
    found = Multichain(
        gains=filled(floats(states), states, math.nan),
        errors=floats(states),
        policy=ints(states),
        iterations=0,
        converged=False,
    )
    for i in range(states):
        state = parts.members[i]
        place[state] = i - parts.first[parts.label[state]]
        found.policy[state] = state * rows.actions + rows.first_with_outcomes(state)
    finer = replace(goal, tolerance=goal.tolerance / 4, aim=goal.aim / 2)
    for part in range(states):
        members, size = parts.members[parts.first[part] :], parts.size(part)
        if size == 0 or ends.first_inside(rows, members[0]) == STOP:
            continue
        with scratch():
            own = _within(rows, successor, ends, part, place)
            planner = greedy_planner(own, separate(size), ints(size), goal.limit)
            proved = proved_gain(own, planner, finer, to_scale(sweep_gain, own, planner, finer))
            found.iterations = max(found.iterations, planner.progress.iterations)
            for i in range(size):
                state, action = members[i], planner.policy[i] - i * rows.actions
                staying[state] = found.policy[state] = state * rows.actions + action
                found.gains[state], found.errors[state] = proved.gain, proved.bound
                scales[state] = proved.scale
    return found, scales


def _within(rows: Rows, successor: Ints, ends: Ends, part: int, place: Ints) -> Rows:
    """One end component as a model, whose states are numbered by `place`."""
    members, states = ends.parts.members[ends.parts.first[part] :], ends.parts.size(part)
    pairs, work = states * rows.actions, 0
    begin, end, reward, size = ints(pairs), ints(pairs), floats(pairs), floats(pairs)
    for own in range(pairs):
        pair = members[own // rows.actions] * rows.actions + own % rows.actions
        begin[own] = end[own] = rows.begin[pair]
        reward[own], size[own] = -math.inf, 0.0
        if ends.inside[pair]:
            end[own], reward[own], size[own] = rows.end[pair], rows.reward[pair], rows.size[pair]
        reached, count = rows.successors(pair), end[own] - begin[own]
        for k in range(count):  # An outcome of probability 0 may point anywhere.
            is_member = reached[k] < rows.states and ends.parts.label[reached[k]] == part
            successor[begin[own] + k] = place[reached[k]] if is_member else 0
        work += count + 4
    return replace(
        rows,
        states=states,
        begin=begin,
        end=end,
        successor=successor,
        is_shared=False,
        contiguous=False,
        is_certain=False,
        reward=reward,
        size=size,
        stop=filled(floats(states), states, -math.inf),
        work=work,
    )


def _merge(rows: Rows, ends: Ends, nodes: Nodes, infeasible: Flags, merged: Rows) -> None:
    """The pairs that are not inside an end component pay nothing, and lead to the roots."""
    for state in range(rows.states):
        if infeasible[state]:
            continue
        merged.stop[state] = -math.inf if nodes.root[state] == state else 0.0
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            reached, own = rows.successors(pair), merged.successors(pair)
            for k in range(rows.end[pair] - rows.begin[pair]):
                own[k] = nodes.root[min(reached[k], rows.states - 1)]
            if rows.reward[pair] > -math.inf and not ends.inside[pair]:
                merged.reward[pair] = 0.0


def _pay_for_stopping(merged: Rows, pair: int, gain: float, size: float, error: float) -> None:
    """The pair now ends the episode. The gain's error counts as the rounding of its reward."""
    filled(merged.successors(pair), merged.end[pair] - merged.begin[pair], merged.states)
    merged.reward[pair], merged.size[pair], merged.ending[pair] = gain, size, 1.0
    merged.rounding.reward = max(merged.rounding.reward, error / size)


def _leave_where_better(rows: Rows, ends: Ends, nodes: Nodes, choice: Ints, policy: Ints) -> None:
    """Where a root has chosen a way out, the other states of its end component head for that."""
    states = rows.states
    near = filled(flags(states + 1), states + 1, False)
    for state in range(states):
        pair = choice[nodes.root[state]]
        near[state] = pair == STOP or ends.inside[pair] or pair // rows.actions == state
        if near[state] and pair != STOP and not ends.inside[pair]:
            policy[state] = pair
    steer(rows, separate(states), incoming(rows, ends.inside), ends.inside, near, policy)
