"""Value iteration on a stored model: plain Bellman backups, in a `lax.while_loop`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import along_last
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.storage import Lists
from jaxrl_tabular.xla.listed import Listed
from jaxrl_tabular.xla.model import Model

_MOST_UNCHECKED = 15
_FAST = 0.8  # Backups that leave this share of the changes, or less, beat any linear solver.


class Backups(Struct):
    values: Array
    count: Array
    excess: Array  # The largest change of the last, over what its state is allowed
    size: Array  # The largest of those changes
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
    order: Array | None,
) -> Backups:
    """Until the changes are `allowed` for the values. Beyond `least` backups, only while fast.

    With an `order` they are in place.
    """
    stops: Any = model.stops
    first_action = (jnp.arange(model.actions) == 0)[None]
    usable = jnp.where(stops[:, None], first_action, model.usable())
    reward = jnp.where(usable, jnp.where(stops[:, None], 0, model.reward), -np.inf)
    moves = model.moves.weighted(jnp.where(usable & ~stops[:, None], model.discount, 0))

    def back_up(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        if order is None:
            return last[1], along_last(jnp.maximum, reward + moves.ahead(last[1]))
        return last[1], back_up_in_place(moves, reward, last[1], order)[0]

    def checked_block(last: Backups) -> Backups:
        # A check costs as much as a small model's backup, so they grow rarer.
        count = jnp.minimum(jnp.minimum(last.count // 4, _MOST_UNCHECKED) + 1, most - last.count)
        before, values = lax.fori_loop(0, count, back_up, (last.values,) * 2)
        change = values - before
        if order is None:
            to_come = level(model, change)
            values, change = (
                values + to_come,
                model.discount * change - (1 - model.discount) * to_come,
            )
        excess, size = abs(change / allowed(values)).max(), abs(change).max()
        is_worthwhile = (last.count + count < least) | (size < _FAST**count * last.size)
        count += last.count
        # Below discount 1, only rounding keeps the changes from shrinking.
        shrinks = (size < last.size) | (model.discount == 1) | (order is not None)
        goes_on = (excess > 1) & shrinks & is_worthwhile & (count < most)
        return Backups(values=values, count=count, excess=excess, size=size, goes_on=goes_on)

    infinity = jnp.asarray(np.inf, values.dtype)
    goes_on = model.valid & (most > 0)
    first = Backups(
        values=values, count=jnp.int32(0), excess=infinity, size=infinity, goes_on=goes_on
    )
    return lax.while_loop(lambda last: last.goes_on, checked_block, first)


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
