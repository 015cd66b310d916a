"""Modified policy iteration with no bounds, which brings a stored model's values near the answer.

A backup keeps the outcomes that the two players have chosen, and sweeps hold both choices fixed.
Nothing rests on its success, since the rounds that follow prove the bound or go on.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.contract.request import MOST_BACKUPS, Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.numerics import along_last, lookup
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.xla.backups import level
from jaxrl_tabular.xla.model import as_pairs
from jaxrl_tabular.xla.robust import pairs
from jaxrl_tabular.xla.robust.model import MOST_KEPT, Robust
from jaxrl_tabular.xla.rounds import MOST_FACTORED, Iterate, Stopping

_MOST_ROUNDS, _PATIENCE = 128, 48  # Changes may grow for so many rounds while news spreads.
_LEAST_SWEEPS, _MOST_SWEEPS = 4, 32
_FORCING = 0.1  # Sweeps aim to leave at most this share of a backup's changes.
_FLOOR = 64  # In roundings of the largest value. Changes that stall below it are noise.
_MANY_OUTCOMES = 2**16  # From here on, the results' narrower floats are worth compiling for.


class _Move(Struct):
    """What the players have chosen in a state. For all states, each has an axis of them."""

    advantage: Array
    next_state: Array  # [K]
    chance: Array  # [K] float32, discounted, and 0 for an ending


class _Turn(Struct):
    job: pairs.Job
    available: Array
    actions: Array | None  # [S], if they are given
    number: Array  # Of the round


class _Round(Struct):
    values: Array
    count: Array
    size: Array  # Of its backup's changes
    least_size: Array
    stale: Array  # Rounds since that fell
    decay: Array  # The log of the factor by which each of its sweeps shrank the changes
    is_short: Array  # Of the accuracy that is asked for
    goes_on: Array


def serves(model: Any, rule: Rule, request: Request) -> bool:
    if not isinstance(model, Robust) or rule.choice not in (Choice.GREEDY, Choice.ACTIONS):
        return False
    is_long = model.states > MOST_FACTORED or request.method == Method.VALUE_ITERATION
    fits = model.mdp.storage.is_stored and model.states * model.longest <= MOST_KEPT
    return is_long and fits and model.nature.is_whole and not model.shares_rows


def swept(
    model: Any, rule: Rule, request: Request, stopping: Stopping, values: Array
) -> tuple[Array, Array]:
    """The values, and the backups that they took. Value iteration has no sweeps."""
    has_sweeps = request.method != Method.VALUE_ITERATION
    most = jnp.minimum(stopping.limit, MOST_BACKUPS)
    most = jnp.minimum(most // 2, _MOST_ROUNDS) if has_sweeps else most
    stages, found = [values.dtype], _first_round(values)
    if model.result != values.dtype and math.prod(model.mdp.storage.shape) >= _MANY_OUTCOMES:
        stages.insert(0, model.result)
    for floats in stages:
        found = _rounds(model, rule, stopping, found, most, floats, has_sweeps)
    return found.values, found.count


def with_bonus(model: Any, rule: Rule, stopping: Stopping, start: Iterate) -> Iterate:
    """A better start for the rounds of a bracket, which must first back it up."""
    values = start.values[:, 0]
    found = _rounds(model, rule, stopping, _first_round(values), _MOST_ROUNDS, values.dtype, True)
    return start.replace(values=as_pairs(found.values), rounds=jnp.int32(0))


def _first_round(values: Array) -> _Round:
    zero, infinity, yes = jnp.int32(0), jnp.asarray(np.inf, values.dtype), jnp.bool_(True)
    return _Round(
        values=values,
        count=zero,
        size=infinity,
        least_size=infinity,
        stale=zero,
        decay=-infinity,
        is_short=yes,
        goes_on=yes,
    )


def _rounds(
    model: Robust,
    rule: Rule,
    stopping: Stopping,
    first: _Round,
    most: Any,
    floats: np.dtype,
    has_sweeps: bool,
) -> _Round:
    """Their backups are in these `floats`."""
    first = first.replace(least_size=first.least_size + np.inf, goes_on=model.valid)
    return lax.while_loop(
        lambda last: last.goes_on & last.is_short & (last.count < most),
        functools.partial(_next_round, model, rule, stopping, floats, has_sweeps),
        first,
    )


def _next_round(
    model: Robust, rule: Rule, stopping: Stopping, floats: np.dtype, has_sweeps: bool, last: _Round
) -> _Round:
    moves = _moves(model, rule, last.values, last.count, floats)
    change = model.unless_stopped(moves.advantage + stopping.bonus)
    size, allowed = _size(model, change), 0.9 * stopping.allowed(last.values)
    least_allowed = model.unless_stopped(allowed, np.inf).min()
    is_short = (size > least_allowed) & (abs(change) > allowed).any()
    total, decay = change, last.decay
    if has_sweeps:
        # Near the end, each backup's changes shrink by more than the last one's did.
        shrinking = jnp.minimum(size / last.size, 1)
        aim = jnp.maximum(_FORCING * shrinking, least_allowed / size / 4)
        count = jnp.fmin(jnp.fmax(jnp.ceil(jnp.log(aim) / last.decay), _LEAST_SWEEPS), _MOST_SWEEPS)
        total, change = _followed(moves, change, count.astype(jnp.int32))
        left = _size(model, change)
        decay = jnp.fmin(jnp.log(left / size) / count, -1 / _MOST_ROUNDS)
        is_short &= (jnp.maximum(left, shrinking * size) > least_allowed) | (last.size == np.inf)

    values = model.unless_stopped(last.values + total + level(model, change))
    largest, stale = abs(values).max(), jnp.where(size < last.least_size, 0, last.stale + 1)
    is_noise = (stale > 0) & (size < _FLOOR * np.finfo(floats).epsneg * largest)
    return _Round(
        values=jnp.where(is_sound := jnp.isfinite(values).all(), values, last.values),
        count=last.count + 1,
        size=size,
        least_size=jnp.minimum(size, last.least_size),
        stale=stale,
        decay=decay,
        is_short=is_short,
        goes_on=is_sound & ~is_noise & (stale < _PATIENCE),
    )


def _size(model: Robust, change: Array) -> Array:
    """The most that the next changes can be, once the `level` is added."""
    leak = (1 - model.discount) * level(model, change)
    return jnp.maximum(model.discount * change.max() - leak, leak - model.discount * change.min())


def _followed(moves: _Move, change: Array, count: Array) -> tuple[Array, Array]:
    """The sum of a backup's changes and those of so many sweeps; and the last of them.

    Their rounding is a share of the changes and not of the values, so float32 serves.
    """
    narrow = change.astype(jnp.float32)

    def sweep(total: Array) -> Array:
        return narrow + along_last(jnp.add, moves.chance * lookup(total, moves.next_state))

    before = lax.fori_loop(jnp.int32(1), count, lambda _, total: sweep(total), narrow)
    total = sweep(before)
    return total.astype(change.dtype), (total - before).astype(change.dtype)


def _moves(model: Robust, rule: Rule, values: Array, number: Array, floats: np.dtype) -> _Move:
    rounded = values.astype(floats)
    (job,) = model.jobs(jnp.stack([rounded, (values - rounded).astype(floats)], axis=1), None, None)
    actions = rule.actions if rule.is_given() else None
    available = model.available & ~model.stops[:, None]  # type: ignore[index]
    turn = _Turn(job=job, available=available, actions=actions, number=number)
    rows = model.actions if actions is None else 1
    return model.in_lanes(_best_move, turn, model.states, job.width, rows)


def _move(turn: _Turn, state: Array, action: Array) -> _Move:
    outlook, row = turn.job.outlook, pairs.outcomes(turn.job, state, action)
    returns = pairs.returns_of(turn.job, state, row).replace(errors=0)
    found = pairs.choice(turn.job, state, action, row.probability, returns)
    leak = (1 - outlook.discount) * lookup(outlook.centres, state)[0]
    chance = jnp.where(row.terminated, 0, outlook.discount * found.distribution)
    return _Move(
        advantage=jnp.where(lookup(turn.available, state, action), found.mean - leak, -np.inf),
        next_state=row.next_state,
        chance=chance.astype(jnp.float32),
    )


def _best_move(turn: _Turn, state: Array) -> _Move:
    """Ties are broken at random, so that sweeps carry news of a far reward in every direction."""

    def visit(best: _Move, action: Array) -> tuple[_Move, None]:
        own = _move(turn, state, action)
        is_better = own.advantage > best.advantage
        return jax.tree.map(lambda new, old: jnp.where(is_better, new, old), own, best), None

    none = jax.tree.map(jnp.zeros_like, jax.eval_shape(_move, turn, state, state))
    none = none.replace(advantage=none.advantage - np.inf)
    if turn.actions is not None:
        return visit(none, lookup(turn.actions, state))[0]
    count = turn.available.shape[1]
    first = _scrambled(state + 7919 * turn.number, count)

    def in_turn(best: _Move, offset: Array) -> tuple[_Move, None]:
        return visit(best, first + jnp.where(first + offset < count, offset, offset - count))

    return lax.scan(in_turn, none, jnp.arange(count, dtype=jnp.int32))[0]


def _scrambled(number: Array, count: int) -> Array:
    """A number below `count` that shows no pattern."""
    word = number.astype(jnp.uint32) * np.uint32(2654435761)
    word = (word ^ word >> 15) * np.uint32(2246822519) >> 16
    return (word * np.uint32(min(count, 2**16)) >> 16).astype(jnp.int32)
