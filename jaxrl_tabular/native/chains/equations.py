"""The routine that solves the equations of `planning.equations`, or their transpose."""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    copied,
    filled,
    floats,
    in_batch,
    in_parallel,
    unusual,
    usual,
)
from jaxrl_tabular.contract.estimate import Status
from jaxrl_tabular.native.chains.batch import from_kept, solve_in_lanes
from jaxrl_tabular.native.chains.policies import follow, mean_under
from jaxrl_tabular.native.chains.reading import Table, read_endless
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.solver import no_experience, solve, solver_of

_ROUNDINGS = 16  # Of the model's floats: the error that iteration may leave


def solve_equations(
    table: Table, given: Floats, transpose: bool, by_state: Floats, answer: Floats
) -> int:
    by_pair, pair_answer = by_state[table.states :], answer[table.states :]
    rows, states, actions = read_endless(table), table.states, table.actions
    weights, reward = floats(states * actions), floats(states * actions)
    copied(reward, states * actions, by_pair)
    b, x = copied(floats(states + 1), states, by_state), filled(floats(states + 1), states + 1, 0.0)
    for state in range(states):
        total = 0.0
        for pair in range(state * actions, (state + 1) * actions):
            weights[pair] = given[pair] if rows.reward[pair] > -math.inf else 0.0
            total += weights[pair]
        for pair in range(state * actions, (state + 1) * actions):
            weights[pair] = weights[pair] / total if total > 0 else 0.0
            if transpose and reward[pair] != 0 and rows.reward[pair] > -math.inf:
                rows.push(pair, reward[pair] * rows.discount / rows.total(pair), b)
                b[state] -= reward[pair]
        if not transpose:
            b[state] += mean_under(rows, weights, state, reward)
    if unusual(not rows.valid):
        return Status.INVALID
    solver = solver_of(follow(rows, weights).chain, no_experience())
    if not solve(solver, b, x, transpose, _ROUNDINGS * table.roundoff):
        return Status.FELL_SHORT
    copied(answer, states, x)
    if transpose:
        for state in range(states):
            for pair in range(state * actions, (state + 1) * actions):
                pair_answer[pair] = reward[pair] + weights[pair] * x[state]
    else:
        in_parallel(_write_advantages, states, rows.work, rows, reward, x, pair_answer)
    return Status.CONVERGED


def solve_transposed_again(
    table: Table,
    states: int,
    actions: int,
    given: Floats,
    factors: Floats,
    by_state: Floats,
    answer: Floats,
) -> int:
    """A batch takes the `factors` that `evaluate` has kept, and reads no model."""
    if not in_batch():
        return solve_equations(table, given, True, by_state, answer)
    by_pair, is_by_state = by_state[states:], True
    for pair in range(states * actions):
        is_by_state = is_by_state and by_pair[pair] == 0
    usual(factors[0] > 0 and is_by_state)
    x = copied(floats(states), states, by_state)
    solve_in_lanes(from_kept(states, factors), x, x, True)
    for state in range(states):
        answer[state], total = x[state], 0.0
        for pair in range(state * actions, (state + 1) * actions):
            total += given[pair]
        share = x[state] / total if total > 0 else 0.0
        for pair in range(state * actions, (state + 1) * actions):
            answer[states + pair] = given[pair] * share
    return Status.CONVERGED


def _write_advantages(
    rows: Rows, reward: Floats, values: Floats, advantage: Floats, start: int, end: int
) -> float:
    for state in range(start, end):
        own = values[state]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            total = reward[pair]
            if rows.reward[pair] > -math.inf:
                change, _ = rows.change(pair, values, own)
                total += rows.discount * change - (1 - rows.discount) * own
            advantage[pair] = total
    return 0.0
