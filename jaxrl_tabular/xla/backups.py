"""Plain Bellman backups of a stored model, in a `lax.while_loop`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import along_last, lookup
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.storage import Lists
from jaxrl_tabular.xla.listed import Listed, first_largest
from jaxrl_tabular.xla.model import Model

_MOST_UNCHECKED, _MOST_WAITING = 15, 1000  # Backups
_FAST = 0.8  # Backups that leave this share of the changes, or less, beat any linear solver.


class Backups(Struct):
    values: Array
    q: Array  # Of the last backup
    count: Array
    size: Array  # The largest change that the next would make
    goes_on: Array


def level(model: Model, residual: Array) -> Array:
    """What all states are sure to gain from the backups to come (MacQueen, 1966)."""
    sure = jnp.clip(0, residual.min(), residual.max())
    counts = (model.discount < 1) & ~model.can_terminate
    return jnp.where(counts, sure * model.discount / (1 - model.discount), 0)


def backed_up_repeatedly(
    model: Listed,
    values: Array,
    allowed: Callable[[Array], Array],
    least: Any,
    most: Any,
    *,
    order: Array | None = None,
    sweeps: int = 0,
) -> Backups:
    """Until the changes are `allowed` for the values. Beyond `least` backups, only while fast.

    With an `order` they are in place. `sweeps` under the greedy policy may go between them.
    """
    stops: Any = model.stops
    first_action = (jnp.arange(model.actions) == 0)[None]
    usable = jnp.where(stops[:, None], first_action, model.usable())
    reward = jnp.where(usable, jnp.where(stops[:, None], 0, model.reward), -np.inf)
    discount = model.unless_stopped(model.discount)[:, None]

    is_uneven = order is not None or sweeps > 0

    def back_up(values: Array) -> tuple[Array, Array]:
        if order is not None:
            discounted = model.moves.weighted(jnp.broadcast_to(discount, reward.shape))
            return back_up_in_place(discounted, reward, values, order)
        q = reward + discount * model.ahead(values)
        return along_last(jnp.maximum, q), q

    def unchecked(last: Backups) -> tuple[Array, Any, Any]:
        """The values, the backups that they took, and the steps that those looked ahead."""
        if sweeps:
            actions = first_largest(last.q)
            own, onward = lookup(reward, jnp.arange(model.states), actions), model.onward(actions)
            count = jnp.where(last.count > 0, sweeps, 0)
            return lax.fori_loop(0, count, lambda _, x: own + onward(x), last.values), 0, count
        # A check costs as much as a small model's backup, so they grow rarer.
        count = jnp.minimum(jnp.minimum(last.count // 4, _MOST_UNCHECKED), most - last.count - 1)
        return lax.fori_loop(0, count, lambda _, x: back_up(x)[0], last.values), count, count

    def checked(last: Backups) -> Backups:
        before, backups, steps = unchecked(last)
        values, q = back_up(before)
        change, count = values - before, last.count + backups + 1
        if order is None:
            to_come = level(model, change)
            values, change = values + to_come, model.discount * change
            change -= (1 - model.discount) * to_come
        size = abs(change).max()
        is_worthwhile = (count < least) | (size < _FAST ** (steps + 1) * last.size)
        # Below discount 1, only rounding keeps plain backups' changes from shrinking. At 1, they
        # can stay as they are while news spreads.
        may_wait = (model.discount == 1) & (count < _MOST_WAITING + model.states)
        shrinks = (size < last.size) | may_wait | is_uneven & (model.discount < 1)
        is_short = (abs(change) > allowed(values)).any()
        goes_on = is_short & shrinks & is_worthwhile & (count < most)
        return Backups(values=values, q=q, count=count, size=size, goes_on=goes_on)

    size, goes_on = jnp.asarray(np.inf, values.dtype), model.valid & (most > 0)
    first = Backups(values=values, q=reward, count=jnp.int32(0), size=size, goes_on=goes_on)
    return lax.while_loop(lambda last: last.goes_on, checked, first)


def back_up_in_place(
    moves: Lists, reward: Array, values: Array, order: Array
) -> tuple[Array, Array]:
    """One state at a time, each from the newest values. Gives V and the [S, A] Q.

    The probabilities of the `moves` are discounted already.
    """
    rows = [x[order] for x in (moves.padded("next_state"), moves.padded("probability"), reward)]

    def visit(carry: Any, row: Any) -> Any:
        # The last state's write comes first, since XLA copies an array that is read, then written.
        values, pending, value = carry
        state, next_state, probability, reward = row
        values = values.at[pending].set(value)
        q = reward + (probability * jnp.where(probability > 0, values[next_state], 0)).sum(axis=1)
        return (values, state, q.max()), q

    (values, pending, value), q = lax.scan(visit, (values, jnp.int32(0), values[0]), (order, *rows))
    return values.at[pending].set(value), jnp.empty_like(q).at[order].set(q)
