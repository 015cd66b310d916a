"""What the policy that is greedy for a Q table earns from the start, with ties shared evenly.

Only the states that it reaches are read and solved.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.chains.iteration import ROUNDING_FLOOR, Target
from jaxrl_tabular.chains.long_run import gains, inflow, is_trusted, long_run
from jaxrl_tabular.chains.policies import Followed, closed_states, doomed_states, follow_within
from jaxrl_tabular.chains.rows import Rows, Table, read_states, table_of, unread
from jaxrl_tabular.chains.solver import NEGLIGIBLE, analyse, no_experience, reach, solve, solver_of
from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.compiler.routines import Floats, Ints, filled, floats, ints
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.estimate import checked_goal
from jaxrl_tabular.planning.operators import greedy_policy
from jaxrl_tabular.planning.optimise import evaluated

_ACCURACY = 1e-6  # At discount 1, as a share of a state's scale
_FAR_OFF = 1e6  # In tolerances. The rounding of such a guess would count.


def greedy_choice(mdp: MDP, q: Array) -> Array:
    """[S, A] probabilities"""
    return greedy_policy(jnp.where(mdp.available, q, -jnp.inf), share_ties=True)


def start_value(mdp: MDP, values: Array) -> Array:
    return (mdp.start * jnp.where((mdp.start == 0) & jnp.isinf(values), 0, values)).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def greedy_value(
    average: bool, mdp: MDP, q: Array, guess: Array, tolerance: Array
) -> tuple[Array, Array]:
    """The start value or the gain, within `tolerance`; and [S] values to `guess` next time.

    A tolerance of NaN gives NaN at once. At discount 1 the optimum must be known to be below +inf,
    which proves that every loop either pays nothing or loses.
    """
    types = (jax.ShapeDtypeStruct(shape, guess.dtype) for shape in ((), guess.shape))
    given = mdp.start, q.astype(guess.dtype), guess, jnp.asarray(tolerance, guess.dtype)
    status, (value, values) = run(_score, table_of(mdp), average, *given, *types)
    return jnp.where(status == 1, value, jnp.nan), values


@greedy_value.defjvp
def _differentiate(average: bool, primals: Any, tangents: Any) -> Any:
    def earned(mdp: MDP) -> Array:
        policy = greedy_choice(mdp, jax.lax.stop_gradient(primals[1]))
        return start_value(mdp, evaluated(mdp, checked_goal(mdp, None), policy).values)

    value, values = greedy_value(average, *primals)
    change = jnp.zeros_like(value) if average else jax.jvp(earned, primals[:1], tangents[:1])[1]
    return (value, values), (change, jnp.zeros_like(values))


def _score(
    table: Table,
    average: bool,
    start: Floats,
    q: Floats,
    guess: Floats,
    tolerance: float,
    value: Floats,
    values: Floats,
) -> int:
    states = table.states
    for state in range(states):
        values[state] = guess[state] if abs(guess[state]) < _FAR_OFF * tolerance else 0.0
    if not tolerance >= 0:
        return 0
    table.discount = 1.0 if average else table.discount
    rows, weights = unread(table), floats(states * table.actions)
    members, place = ints(states), ints(states + 1)
    size = _reached(table, rows, start, q, weights, members, place)
    if not rows.valid:
        return 0
    followed, x = follow_within(rows, weights, members, size, place), floats(size)
    if average:
        found = long_run(followed.chain, inflow(followed.chain), no_experience())
        x = gains(found, followed.reward)
        solved = is_trusted(found)
    elif rows.discount == 1:
        solved = _total(followed, x)
    else:
        for i in range(size):
            x[i] = values[members[i]]
        allowed = filled(floats(size), size, (1 - rows.discount) * tolerance / 2 + NEGLIGIBLE)
        target = Target(absolute=allowed, relative=ROUNDING_FLOOR, slack=1.0)
        solved = reach(
            solver_of(followed.chain, no_experience()), followed.reward, x, target, False
        )
    total = 0.0
    for i in range(size):
        values[members[i]] = x[i]
        total += start[members[i]] * x[i] if start[members[i]] > 0 else 0.0
    value[0] = total
    return 0 + solved


def _reached(
    table: Table, rows: Rows, start: Floats, q: Floats, weights: Floats, members: Ints, place: Ints
) -> int:
    """Lists them in order, and gives their number."""
    states, found, done = rows.states, 0, 0
    for state in range(states):
        place[state], members[found] = (start[state] > 0) - 1, state
        found += start[state] > 0
    place[states] = 0
    while done < found:
        state, done = members[done], done + 1
        read_states(table, rows, state, state + 1)
        first, best, ties = state * rows.actions, -math.inf, 0
        for pair in range(first, first + rows.actions):
            if rows.reward[pair] > -math.inf and q[pair] >= best:
                best, ties = q[pair], 1 + ties * (q[pair] == best)
        for pair in range(first, first + rows.actions):
            weights[pair] = 0.0
            if rows.reward[pair] > -math.inf and q[pair] == best:
                weights[pair] = 1 / ties
                successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
                for k in range(rows.end[pair] - rows.begin[pair]):
                    if place[successor[k]] < 0 and probability[k] > 0:
                        place[successor[k]], members[found], found = 0, successor[k], found + 1
    size, place[states] = 0, -1
    for state in range(states + 1):
        if place[state] >= 0:
            members[size], place[state], size = state, size, size + 1
        else:
            place[state] = found
    return size


def _total(followed: Followed, x: Floats) -> bool:
    chain, solver = followed.chain, solver_of(followed.chain, no_experience())
    parts = analyse(solver)
    closed = closed_states(chain, parts)
    doomed = doomed_states(followed, parts, closed)
    for i in range(chain.size):
        followed.reward[i] = 0.0 if doomed[i] else followed.reward[i]
    solved = solve(solver, followed.reward, x, False, _ACCURACY)
    for i in range(chain.size):
        x[i] = -math.inf if doomed[i] else x[i]
    return solved
