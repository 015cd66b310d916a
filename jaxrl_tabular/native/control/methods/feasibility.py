"""Takes the infeasible states out of a model, so that the methods meet only finite values.

The pairs that risk one become unavailable, and the state itself stops for nothing. At discount 0
nothing that follows counts, so only the dead ends are infeasible.
"""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    copied,
    filled,
    flags,
    ints,
    scratch,
    unusual,
    usual,
)
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.control.methods.nodes import available, incoming


def rule_out_infeasible(rows: Rows) -> Flags:
    """Gives the states in which every action risks a dead end, as [S + 1]."""
    return _spread_back(rows, False, rows.reward)


def rule_out_infeasible_under(rows: Rows, weights: Floats) -> Flags:
    """Gives those from which the policy risks one. It no longer acts there."""
    infeasible = _spread_back(rows, True, weights)
    if unusual(rows.has_dead_end):
        for state in range(rows.states):
            if infeasible[state]:
                filled(weights[state * rows.actions :], rows.actions, 0.0)
    return infeasible


def _spread_back(rows: Rows, follows: bool, weights: Floats) -> Flags:
    states = rows.states
    infeasible = filled(flags(states + 1), states + 1, False)
    if usual(not rows.has_dead_end):
        return infeasible
    copied(infeasible, states, rows.dead_end)
    if rows.discount == 0:
        return infeasible
    with scratch():
        into, queue, length = incoming(rows, available(rows)), ints(states), 0
        safe_actions = ints(states)
        for state in range(states):
            safe_actions[state] = rows.count_available(state)
            if infeasible[state]:
                queue[length], length = state, length + 1
        while length > 0:
            state, length = queue[length - 1], length - 1
            for edge in range(into.begin[state], into.end[state]):
                pair = into.target[edge]
                if rows.reward[pair] == -math.inf:
                    continue
                owner, rows.reward[pair] = pair // rows.actions, -math.inf
                safe_actions[owner] -= 1
                is_taken = follows and weights[pair] > 0
                if not infeasible[owner] and (is_taken or safe_actions[owner] == 0):
                    infeasible[owner], rows.stop[owner] = True, 0.0
                    queue[length], length = owner, length + 1
    return infeasible


def stand_in_for_infeasible(rows: Rows, infeasible: Flags) -> bool:
    """Where nothing may stop, each becomes a copy of the first feasible state, if there is one."""
    first = 0
    while first < rows.states and infeasible[first]:
        first += 1
    if first == rows.states:
        return False
    for state in range(rows.states):
        if infeasible[state]:
            own, other, count = state * rows.actions, first * rows.actions, rows.actions
            copied(rows.begin[own:], count, rows.begin[other:])
            copied(rows.end[own:], count, rows.end[other:])
            copied(rows.reward[own:], count, rows.reward[other:])
            copied(rows.size[own:], count, rows.size[other:])
            rows.stop[state] = -math.inf
    rows.is_certain = False  # These pairs now have the outcomes of others.
    return True
