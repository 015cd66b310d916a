"""The states that are worth -inf, by a search back from the dead ends through the factors."""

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
from jaxrl_tabular.native.chains.graph import Graph, accumulate
from jaxrl_tabular.native.factored.matrices import Matrix
from jaxrl_tabular.native.factored.model import Model
from jaxrl_tabular.native.factored.policies import Policy


class _Front(Record):
    """What the search has just reached, among the arguments or the results of one matrix."""

    places: Ints
    count: int

    def add(self, place: int) -> None:
        self.places[self.count] = place
        self.count += 1


def infeasible_states(model: Model, policy: Policy, follows: bool) -> Flags:
    """Where every action risks a dead end; or if it `follows` the policy, where one of its does.

    The policy no longer acts there. At discount 0 nothing that follows counts.
    """
    states, transition = model.states, model.transition
    lost = copied(flags(states), states, model.dead_end)
    if not model.has_dead_end or model.discount == 0:
        return lost
    transition.make_transposes()
    with scratch():
        safe, widest = ints(states), transition.widest
        into = _states_by_afterstate(model, policy, follows, safe)
        seen = filled(flags(transition.count * widest), transition.count * widest, False)
        front, reached = _Front(places=ints(widest), count=0), _Front(places=ints(widest), count=0)
        for state in range(states):
            if lost[state]:
                front.add(state)
        while front.count > 0:
            for i in range(transition.count):
                _step_back(transition.transposes[i], front, seen[i * widest :], reached)
                front, reached = reached, front
            reached.count = 0
            for i in range(front.count):
                for edge in range(into.begin[front.places[i]], into.end[front.places[i]]):
                    state = into.target[edge]
                    safe[state] -= 1
                    if not lost[state] and (follows or safe[state] == 0):
                        lost[state], policy.count[state] = True, 0
                        reached.add(state)
            front, reached = reached, front
    spend(transition.edges + 2 * states * model.actions)
    return lost


def _step_back(transposed: Matrix, front: _Front, seen: Flags, reached: _Front) -> None:
    reached.count = 0
    for i in range(front.count):
        row, line = transposed.row_of(front.places[i]), transposed.line_of(front.places[i])
        for entry in range(transposed.begin[row], transposed.begin[row + 1]):
            place = line + transposed.column[entry] * transposed.inner
            if not seen[place]:
                seen[place] = True
                reached.add(place)


def _states_by_afterstate(model: Model, policy: Policy, follows: bool, counts: Ints) -> Graph:
    """An edge for each action that is available, or is taken. `counts` gets each state's."""
    size, actions = model.transition.afterstates, model.actions
    begin, used = filled(ints(size + 1), size, 0), ints(actions)
    for state in range(model.states):
        counts[state] = _afterstates_of(model, policy, follows, state, used)
        for i in range(counts[state]):
            begin[used[i]] += 1
    accumulate(begin, size)
    target = ints(begin[size])
    for state in range(model.states):
        for i in range(_afterstates_of(model, policy, follows, state, used)):
            begin[used[i]] -= 1
            target[begin[used[i]]] = state
    return Graph(size=size, begin=begin, end=begin[1:], target=target)


def _afterstates_of(model: Model, policy: Policy, follows: bool, state: int, into: Ints) -> int:
    if follows:
        copied(into, policy.count[state], policy.afterstate[state * policy.width :])
        return policy.count[state]
    count = 0
    for pair in range(state * model.actions, (state + 1) * model.actions):
        if model.reward[pair] > -math.inf:
            into[count], count = model.after(pair), count + 1
    return count
