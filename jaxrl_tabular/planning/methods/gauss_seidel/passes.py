"""Modified policy iteration in place, one state at a time, in float64."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import larger, lookup, stored
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.methods.extrapolation import Trend

_MOST_BURSTS, _REDUCTION, _UNWATCHED = 8, 4, 3  # A burst ends with a pass that is watched.


class Work(Struct):
    """The values, and the rows of the last greedy policy."""

    values: Array  # [S + 1, 2], each with its `left`. Ending leads to the last, which is 0.
    successor: Array  # [S, K]
    chance: Array  # [S, K]
    terms: Array  # [S, 2]: what is added to the expected next value, and what multiplies it


class _Burst(Struct):
    values: Array
    shift: Array  # The multiple of `left` to add
    residual: Array
    aim: Array
    count: Array


def outcomes_of(mdp: MDP, *pair: Array) -> tuple[Array, Array]:
    """[K] places in `Work.values`, and their probabilities."""
    states = np.uint32(mdp.num_states)
    successor = jnp.clip(lookup(mdp.next_state, *pair), 0, mdp.num_states - 1).astype(jnp.uint32)
    return jnp.where(lookup(mdp.terminated, *pair), states, successor), lookup(
        mdp.probability, *pair
    )


def rewards_of(mdp: MDP, *pair: Array) -> Array:
    """[K], with 0 for an outcome that is only padding."""
    possible = lookup(mdp.probability, *pair) > 0
    return jnp.where(possible, lookup(mdp.reward, *pair), 0).astype(jnp.float64)


def mean_rewards(mdp: MDP, table: Array) -> tuple[Array, Array]:
    """Fill the [S, A] table, with -inf where an action is not available. Also gives the worst of
    the states' best rewards, if that is below 0."""

    def visit(state: Array, carry: Any) -> Any:
        def try_action(action: Array, carry: Any) -> Any:
            mean = (lookup(mdp.probability, state, action) * rewards_of(mdp, state, action)).sum()
            mean = jnp.where(lookup(mdp.legal, state, action), mean, -np.inf)
            return stored(carry[0], mean, state, action), larger(carry[1], mean)

        table, best = lax.fori_loop(0, mdp.num_actions, try_action, (carry[0], np.float64(-np.inf)))
        return table, jnp.where((best < carry[1]) & (best > -np.inf), best, carry[1])

    return lax.fori_loop(0, mdp.num_states, visit, (table, np.float64(0)))


def improve(
    mdp: MDP, reward: Array, work: Work, backward: Array
) -> tuple[Work, Array, Array, Array]:
    """One greedy pass. Gives the largest change and value, and how far the policy leads upward."""
    discount = mdp.discount.astype(jnp.float64)

    def visit(state: Array, carry: Any) -> Any:
        work, change, size, flow = carry

        def try_action(action: Array, carry: Any) -> Any:
            successor, chance = outcomes_of(mdp, state, action)
            ahead = (chance * lookup(work.values, successor, 0)).sum()
            q = lookup(reward, state, action) + discount * ahead
            return larger(q, carry[0]), lax.select(q > carry[0], action, carry[1])

        nothing = np.float64(-np.inf), np.int64(0)
        best, action = lax.fori_loop(0, mdp.num_actions, try_action, nothing)
        acts = best > -np.inf
        best, paid = (jnp.where(acts, x, 0) for x in (best, lookup(reward, state, action)))
        successor, chance = outcomes_of(mdp, state, action)
        chance = jnp.where(acts, chance, 0)

        # Staying in place is solved for at once.
        stays = successor == state
        scale = 1 / (1 - discount * jnp.where(stays, chance, 0).astype(jnp.float64).sum())
        change = larger(change, jnp.abs(best - lookup(work.values, state, 0)))
        work = Work(
            values=stored(work.values, jnp.stack([best, 1.0]), state),
            successor=stored(work.successor, successor, state),
            chance=stored(work.chance, jnp.where(stays, 0, chance), state),
            terms=stored(work.terms, jnp.stack([paid * scale, discount * scale]), state),
        )
        rise = jnp.where(successor > state, chance, jnp.where(stays, 0, -chance)).sum()
        return work, change, larger(size, jnp.abs(best)), flow + rise

    return _over_states(mdp.num_states, backward, visit, (work, *np.zeros(3)))


def evaluate(work: Work, backward: Array, enough: Array) -> Work:
    """Back up the policy until its residual has shrunk, or is `enough`, and then extrapolate."""

    def back_up(state: Array, values: Array) -> Array:
        successor, chance = lookup(work.successor, state), lookup(work.chance, state)
        paid, factor = lookup(work.terms, state)
        value, left = ((chance * lookup(values, successor, i)).sum() * factor for i in range(2))
        return stored(values, jnp.stack([paid + value, left]), state)

    def watch(state: Array, carry: Any) -> Any:
        old, trend, change, progress = carry
        values = back_up(state, old)
        before, after = lookup(old, state), lookup(values, state)
        change = larger(change, jnp.abs(after[0] - before[0]))
        return (
            values,
            trend.including(before, after),
            change,
            larger(progress, before[1] - after[1]),
        )

    def burst(last: _Burst) -> _Burst:
        each = functools.partial(_over_states, len(work.terms), backward)
        unwatched = jnp.minimum(last.count + 1, _UNWATCHED)
        values = lax.fori_loop(0, unwatched, lambda _, values: each(back_up, values), last.values)
        values, trend, change, progress = each(watch, (values, Trend.empty(), *np.zeros(2)))
        residual = jnp.fmin(change, (trend.above + trend.below) * progress)
        # Of the shifts that may be right, the smallest can make no value worse.
        least, most = -trend.below, trend.above
        shift = jnp.clip(0, jnp.minimum(least, most), jnp.maximum(least, most))
        return _Burst(
            values=values,
            shift=jnp.where(jnp.isfinite(shift), shift, 0),
            residual=residual,
            aim=jnp.where(last.count == 0, larger(residual / _REDUCTION, enough), last.aim),
            count=last.count + 1,
        )

    zero, unknown = jnp.float64(0), jnp.float64(np.inf)
    start = _Burst(values=work.values, shift=zero, residual=unknown, aim=zero, count=jnp.int32(0))
    end = lax.while_loop(lambda x: (x.residual > x.aim) & (x.count < _MOST_BURSTS), burst, start)

    def move(state: Array, values: Array) -> Array:
        value, left = lookup(values, state)
        return stored(values, value + end.shift * left, state, 0)

    return work.replace(values=lax.fori_loop(0, len(work.terms), move, end.values))


def _over_states(count: int, backward: Array, visit: Any, carry: Any) -> Any:
    def visit_next(turn: Array, carry: Any) -> Any:
        return visit(jnp.where(backward, count - 1 - turn, turn).astype(jnp.uint32), carry)

    return lax.fori_loop(0, count, visit_next, carry)
