"""A policy's equations as a linear map of JAX, which has a transpose and derivatives of any order.

For a bonus b in each state and a reward r for each pair, the unknowns are V and the advantages:

    advantage = r + discount P V - V        V = b + the policy's mean of (r + discount P V)

Near discount 1, V is large and the advantages are small differences. The solver takes them in
float64, so a derivative that depends on them alone keeps its digits in float32.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.chains import matrix_free
from jaxrl_tabular.chains.expectations import unlisted
from jaxrl_tabular.chains.policies import follow, mean_under
from jaxrl_tabular.chains.rows import Rows, Table, read_endless, table_of
from jaxrl_tabular.chains.solver import no_experience, solve, solver_of
from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.compiler.routines import Floats, copied, filled, floats, in_parallel
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.model.mdp import MDP

Sides = tuple[Array, Array]  # [S] and [S, A]
_ROUNDINGS = 16  # Of the model's floats: the error that iteration may leave


def solution(mdp: MDP, weights: Array, bonus: Array, reward: Array, *, free: bool) -> Sides:
    """V and the advantages, or NaN. A row of [S, A] `weights` sums to 1, or is 0 and stops.

    If the weights are not `free`, a derivative takes it as known that their sums stay at 1.
    """
    available, total = mdp.available, weights.sum(axis=1)
    storage = mdp.storage.onward(available)
    missing = (total == 0) + free * (lax.stop_gradient(total) - total)

    # The two parts are one vector, since JAX can transpose a solve only with respect to all of it.
    def sides(unknown: Array) -> Array:
        values, advantage = _parts(unknown, weights)
        change = mdp.discount * storage.ahead(values) - values[:, None]
        by_state = missing * values - (weights * advantage).sum(axis=1)
        return jnp.append(by_state, advantage - jnp.where(available, change, 0))

    unknown = lax.custom_linear_solve(
        sides,
        jnp.append(bonus, reward),
        lambda _, given: _solved(mdp, weights, given, transpose=False),
        lambda _, given: _solved(mdp, weights, given, transpose=True),
    )
    return _parts(unknown, weights)


def visits(mdp: MDP, weights: Any, source: Any) -> Sides:
    """The discounted visits to each state and pair from `source`, or NaN: the transposed map."""
    if checks.is_traced(mdp, weights, source):
        return _differentiable_visits(mdp.unnamed(), weights, source)
    given = np.append(source, np.zeros_like(weights))
    return _parts(_solved(mdp, weights, given, transpose=True), weights)


@jax.jit
def _differentiable_visits(mdp: MDP, weights: Array, source: Array) -> Sides:
    def values(bonus: Array, reward: Array) -> Array:
        return solution(mdp, jnp.where(mdp.available, weights, 0), bonus, reward, free=True)[0]

    return jax.linear_transpose(values, source, weights)(source)


def _parts(vector: Any, weights: Any) -> Sides:
    return vector[: len(weights)], vector[len(weights) :].reshape(weights.shape)


def _solved(mdp: MDP, weights: Any, given: Any, *, transpose: bool) -> Any:
    if not mdp.storage.is_listed:
        return matrix_free.solved(unlisted(mdp), mdp.available, weights, given, transpose)
    like = jax.ShapeDtypeStruct(given.shape, given.dtype)
    status, (answer,) = run(_solve, table_of(mdp), weights, transpose, given, like)
    return namespace(answer).where(status == 1, answer, math.nan)


def _solve(table: Table, given: Floats, transpose: bool, by_state: Floats, answer: Floats) -> int:
    by_pair, pair_answer = by_state[table.states :], answer[table.states :]
    rows, states, actions = read_endless(table), table.states, table.actions
    weights, reward = (
        floats(states * actions),
        copied(floats(states * actions), states * actions, by_pair),
    )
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
    if not rows.valid:
        return 0
    solver = solver_of(follow(rows, weights).chain, no_experience())
    if not solve(solver, b, x, transpose, _ROUNDINGS * table.roundoff):
        return 0
    for state in range(states):
        answer[state] = x[state]
        for pair in range(state * actions, (state + 1) * actions if transpose else 0):
            pair_answer[pair] = reward[pair] + weights[pair] * x[state]
    if not transpose:
        in_parallel(_write_advantages, states, rows.work, rows, reward, x, pair_answer)
    return 1


def _write_advantages(
    rows: Rows, reward: Floats, values: Floats, advantage: Floats, start: int, end: int
) -> float:
    for state in range(start, end):
        own = values[state]
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            total = reward[pair]
            if rows.reward[pair] > -math.inf:
                total += (
                    rows.discount * rows.change(pair, values, own)[0] - (1 - rows.discount) * own
                )
            advantage[pair] = total
    return 0.0
