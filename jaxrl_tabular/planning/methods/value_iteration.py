"""Bellman backups of all states at once, as array code for any device."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import along_last
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.operators import Backup

_MOST_UNCHECKED = 15
_NEARLY = 2.0**-12  # Changes that differ by this share of the values leave only the last digits.


class Backups(Struct):
    values: Array
    count: Array
    settled: Array  # Whether they have done all that they can


class _Check(Struct):
    values: Array
    count: Array
    low: Array  # The range of the last backup's changes
    high: Array
    largest: Array  # Of the values
    goes_on: Array


@cached_jit
def back_up(mdp: MDP, values: Array, tolerance: Array, relative: Array, most: Array) -> Backups:
    """Until the range of the changes is small (MacQueen, 1966), or rounding stops it shrinking.

    At discount 1 there are none.
    """
    backup, discount = Backup.of(mdp), mdp.discount
    usable = backup.available | ~backup.available.any(axis=1, keepdims=True)
    backup = backup.replace(reward=jnp.where(usable, backup.reward, -jnp.inf))
    # Where episodes end, the end is one more state, whose change is 0.
    ends = mdp.storage.listed().terminated.any()

    def one(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return pair[1], along_last(jnp.maximum, backup.q(pair[1]))

    def step(last: _Check) -> _Check:
        # A check costs as much as a small model's backup, so they grow rarer.
        count = jnp.minimum(jnp.minimum(last.count // 8, _MOST_UNCHECKED) + 1, most - last.count)
        before, values = lax.fori_loop(0, count, one, (last.values,) * 2)
        change = jnp.append(values - before, jnp.where(ends, 0, values[0] - before[0]))
        terms = jnp.stack([-change, change, jnp.abs(jnp.append(values, 0))])
        fall, high, largest = terms.max(axis=1)
        aim = jnp.where(tolerance > 0, tolerance, 2 * relative * largest) * (1 - discount)
        shrinks = (aim < high + fall) & (high + fall < last.high - last.low)
        count += last.count
        goes_on = shrinks & (count < most)
        return _Check(
            values=values, count=count, low=-fall, high=high, largest=largest, goes_on=goes_on
        )

    zero = jnp.zeros((), values.dtype)
    first = _Check(
        values=values,
        count=jnp.int32(0),
        low=zero,
        high=zero + jnp.inf,
        largest=zero,
        goes_on=discount < 1,
    )
    last = lax.while_loop(lambda last: last.goes_on, step, first)
    near = last.high - last.low <= jnp.maximum(_NEARLY * last.largest, tolerance)
    to_come = jnp.where(near & ~ends, (last.low + last.high) / 2 * discount / (1 - discount), 0)
    return Backups(
        values=last.values + to_come, count=last.count, settled=near & (last.count < most)
    )


def back_up_in_place(mdp: MDP, values: Array, order: Array) -> tuple[Array, Array]:
    """One state at a time, each from the newest values. Gives V and the [S, A] Q."""
    backup = Backup.of(mdp)
    onward = backup.storage.listed().padded("probability")
    rows = [array[order] for array in (mdp.next_state, onward, backup.reward, backup.available)]
    acts = mdp.legal.any(axis=1)

    def visit(carry: Any, row: Any) -> Any:
        # The last state's write comes first, since XLA copies an array that is read, then written.
        values, pending, value = carry
        state, next_state, probability, reward, available = row
        values = values.at[pending].set(value)
        reached = jnp.where(mdp.discount * probability > 0, values[next_state], 0)
        q = reward + mdp.discount * (probability * reached).sum(axis=1)
        q = jnp.where(available, q, -jnp.inf)
        return (values, state, jnp.where(acts[state], q.max(), 0)), q

    (values, pending, value), q = lax.scan(visit, (values, jnp.int32(0), values[0]), (order, *rows))
    return values.at[pending].set(value), jnp.empty_like(q).at[order].set(q)
