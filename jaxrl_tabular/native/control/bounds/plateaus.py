"""Bounds at discount 1 where a policy could dawdle almost for ever on states of one value.

That is usual where only reaching a goal pays. Any error for each step then adds up without limit,
so the two sides are proved apart. The policy's own values are the lower bound. The upper one is the
optimum of a model in which each such plateau is one state: moving about on it freely can only help,
and takes no steps.
"""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import Ints, copied, filled, flags, floats, ints, spend
from jaxrl_tabular.contract.goal import SLACK, STRICT, Goal
from jaxrl_tabular.native.chains.policies import all_states
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.control.bounds.accuracy import (
    LAST_ATTEMPT,
    Proof,
    is_met_everywhere,
    least_scales,
    refine,
    wanted_bounds,
)
from jaxrl_tabular.native.control.bounds.errors import bound_errors
from jaxrl_tabular.native.control.bounds.residuals import measure
from jaxrl_tabular.native.control.methods.episodic import redirected
from jaxrl_tabular.native.control.methods.nodes import (
    STOP,
    Nodes,
    incoming,
    merged_by,
    moves,
    steer,
)
from jaxrl_tabular.native.control.methods.policy_iteration import Greedy, greedy_planner

# Values that differ by this share are level. A policy can cross a step of d about 1 / d times, each
# time with the arithmetic's error, so the root of that error is the best.
_LEVEL = 2.0**-27
_MOST_MERGES = 4


def prove(rows: Rows, planner: Greedy, goal: Goal) -> Proof:
    """At discount 1, more digits would only lead the policy to dawdle on a plateau."""
    progress = planner.progress
    proof = refine(rows, planner, goal, 1, 1 if rows.discount == 1 else LAST_ATTEMPT)
    if proof.converged or rows.discount < 1 or progress.culprit >= 0:
        return proof
    proof = _bound_across_plateaus(rows, planner, goal)
    progress.stuck = False
    return proof if proof.converged else refine(rows, planner, goal, 2, LAST_ATTEMPT)


def _bound_across_plateaus(rows: Rows, planner: Greedy, goal: Goal) -> Proof:
    states, values = rows.states, planner.progress.values
    residuals = measure(rows, planner)
    scales = least_scales(rows, planner, residuals)
    bounds = wanted_bounds(rows, goal, scales)
    own, evaluation = planner.only(rows, rows.reward), planner.fresh(rows)
    copied(evaluation.progress.values, states, values)
    bound_errors(own, evaluation, measure(own, evaluation), bounds)

    # Better values can show more states to be level.
    merged, relaxed = rows, planner
    for _ in range(_MOST_MERGES):
        nodes = _plateaus(merged, relaxed)
        merged = _merged(merged, relaxed, nodes)
        policy = _way_out(merged, nodes, relaxed.policy)
        relaxed = greedy_planner(merged, nodes, policy, goal.limit)
        above = refine(merged, relaxed, goal, LAST_ATTEMPT, LAST_ATTEMPT)
        if above.errors[0] < math.inf:
            break
    for state in range(states):
        root = nodes.root[state]
        gap = relaxed.progress.values[root] + above.errors[root] - values[state]
        gap = SLACK * (gap + rows.rounding.stored * abs(values[state]))
        if planner.owner(state) == state:
            bounds.errors[state] = max(bounds.errors[state], gap)
    converged = is_met_everywhere(rows, goal, bounds.errors, scales, STRICT)
    return Proof(errors=bounds.errors, residuals=residuals, converged=converged)


def _leader(above: Ints, state: int) -> int:
    while above[state] != state:
        above[state] = above[above[state]]
        state = above[state]
    return state


def _plateaus(rows: Rows, planner: Greedy) -> Nodes:
    """Joins the level states between which a step pays nothing."""
    states, values = rows.states, planner.progress.values
    above = copied(ints(states), states, planner.nodes.root)
    for pair in range(states * rows.actions):
        if rows.reward[pair] != 0:
            continue
        state = planner.owner(pair // rows.actions)
        successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
        for k in range(rows.end[pair] - rows.begin[pair]):
            other = successor[k]
            level = abs(values[other] - values[state]) <= _LEVEL * abs(values[state])
            if level and other < states and probability[k] > 0:
                above[_leader(above, other)] = _leader(above, state)
    label = all_states(states)
    for state in range(states):
        label[state] = _leader(above, state)
    spend(2 * rows.work)
    return merged_by(label, states)


def _merged(rows: Rows, planner: Greedy, nodes: Nodes) -> Rows:
    states, pairs = rows.states, rows.states * rows.actions
    merged = redirected(rows, nodes.root)
    reward, stop = copied(floats(pairs), pairs, rows.reward), filled(floats(states), states, 0.0)
    for state in range(states):
        root = nodes.root[state]
        if root == state:
            stop[root] = -math.inf
        if rows.stop[state] == 0 and planner.owner(state) == state:
            stop[root] = 0.0
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if reward[pair] == 0 and not moves(merged, pair, root):
                reward[pair] = -math.inf
    return replace(merged, reward=reward, stop=stop)


def _way_out(rows: Rows, nodes: Nodes, earlier: Ints) -> Ints:
    """A policy that surely ends, among the pairs of one that did so before the merging."""
    states, pairs = rows.states, rows.states * rows.actions
    taken, near = filled(flags(pairs), pairs, False), flags(states + 1)
    policy = filled(ints(states), states, STOP)
    near[states] = True
    for state in range(states):
        near[state] = rows.stop[state] == 0
        if earlier[state] != STOP:
            taken[earlier[state]] = rows.reward[earlier[state]] > -math.inf
    steer(rows, nodes, incoming(rows, taken), taken, near, policy)
    return policy
