"""Bellman backups of all states at once, as array code for any device."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.operators import Backup

_STALL = 4  # A change of so few roundings of the largest value shows nothing.


class Backups(Struct):
    values: Array
    count: Array
    settled: Array  # Whether more would not help


@cached_jit
def back_up(mdp: MDP, values: Array, tolerance: Array, relative: Array, most: Array) -> Backups:
    """Until the range of the changes is small (MacQueen, 1966). At discount 1, not at all."""
    backup, storage, discount = Backup.of(mdp), mdp.storage, mdp.discount
    ends = (backup.available & storage.total((storage.probability > 0) & storage.terminated)).any()
    ends |= ~backup.available.any(axis=1).all()

    def step(last: tuple[Backups, Array]) -> tuple[Backups, Array]:
        before = last[0].values
        values = backup.best(before)
        change, largest = values - before, jnp.abs(values).max()
        low, high = change.min(), change.max()
        # Where episodes end, the end is one more state, whose change is 0.
        low, high = (
            jnp.where(ends, jnp.minimum(low, 0), low),
            jnp.where(ends, jnp.maximum(high, 0), high),
        )
        aim = jnp.where(tolerance > 0, tolerance / 2, relative * largest) * (1 - discount)
        unsettled = (high - low) / 2 > jnp.maximum(aim, _STALL * unit_roundoff(values) * largest)
        now = Backups(values=values, count=last[0].count + 1, settled=~unsettled)
        return now, jnp.where(ends, 0, low / 2 + high / 2)

    def goes_on(last: tuple[Backups, Array]) -> Array:
        return ~last[0].settled & (last[0].count < most) & (discount < 1)

    first = Backups(values=values, count=jnp.int32(0), settled=jnp.bool_(False))
    last, common = lax.while_loop(goes_on, step, (first, jnp.zeros((), values.dtype)))
    to_come = jnp.where(last.settled, common * discount / (1 - discount), 0)
    return last.replace(values=last.values + to_come)


def back_up_in_place(mdp: MDP, values: Array, order: Array) -> tuple[Array, Array]:
    """One state at a time, each from the newest values. Gives V and the [S, A] Q."""
    backup = Backup.of(mdp)
    onward = jnp.where(backup.available[..., None] & ~mdp.terminated, mdp.probability, 0)
    rows = [array[order] for array in (mdp.next_state, onward, backup.reward, backup.available)]

    def visit(carry: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
        # The last state's write comes first, since XLA copies an array that is read, then written.
        values, pending, value = carry
        state, next_state, probability, reward, available = row
        values = values.at[pending].set(value)
        q = reward + mdp.discount * (probability * values[next_state]).sum(axis=1)
        q = jnp.where(available, q, -jnp.inf)
        return (values, state, jnp.where(available.any(), q.max(), 0)), q

    (values, pending, value), q = lax.scan(visit, (values, jnp.int32(0), values[0]), (order, *rows))
    return values.at[pending].set(value), jnp.empty_like(q).at[order].set(q)
