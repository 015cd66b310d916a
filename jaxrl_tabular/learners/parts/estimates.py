"""A table whose entries move toward targets."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import float_type, lookup, one_more, stored, two_sum, unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.parts.clock import Clock
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.schedules import counts_used, is_schedule
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task

_TOLERANCE = 1e-4  # Of a fixed point, as a share of the largest value
_ROUNDINGS_OF_A_TARGET = 5  # Three in a mean over actions, its discounting, and adding the reward
_LONGEST_HORIZON = 2.0**31  # What discount 1 counts as
_ROUNDINGS_OF_A_FADING = 6
_NEGLIGIBLE_STEP = 1e-12  # The ratio of a step to one below this could overflow.


def pair_entry(transition: Transition) -> Array:
    """The entry of an [S, A] table that the transition begins with."""
    actions = transition.next_legal.shape[-1]
    return (transition.state * actions + transition.action).astype(jnp.uint32)


def read(table: Array, entry: Array | None) -> Array:
    """An entry is a flat uint32 index, or None for the whole table."""
    return table if entry is None else lookup(table.reshape(-1), entry)


def write(table: Array, entry: Array | None, value: Any, where: Any = None) -> Array:
    if where is not None:
        value = jnp.where(where, value, read(table, entry))
    if entry is None:
        return value
    return stored(table.reshape(-1), value, entry).reshape(table.shape)


def _read_rarely(table: Array, entry: Array | None, where: Array) -> Array:
    """`read`, or 0. A kernel then touches no memory unless some run's `where` holds."""
    if entry is None:
        return jnp.where(where, table, 0)
    return table.reshape(-1).at[jnp.where(where, entry, table.size)].get(mode="fill", fill_value=0)


def _write_rarely(table: Array, entry: Array | None, value: Array, where: Array) -> Array:
    """`write` likewise."""
    if entry is None:
        return jnp.where(where, value, table)
    flat = table.reshape(-1).at[jnp.where(where, entry, table.size)].set(value, mode="drop")
    return flat.reshape(table.shape)


def least_plain_step(discount: Any, xp: Any = jnp) -> Any:
    """The step size below which plain arithmetic may miss the fixed point by `_TOLERANCE`.

    An entry V ignores errors below roundoff * V / step_size, and its target is off by a few times
    roundoff * V. The fixed point is off by the sum of both, times the horizon.
    """
    roundoff = float(np.finfo(float_type()).eps) / 2
    margin = _TOLERANCE / roundoff * xp.maximum(1 - discount, 1 / _LONGEST_HORIZON)
    return 1 / xp.maximum(margin - _ROUNDINGS_OF_A_TARGET, 0.5)  # Above 1 if no step is safe


class Estimates(Struct):
    """Where the step size calls for it, an entry keeps in `lost` what its updates round away.

    Errors are measured from `values` alone, which is also what is bootstrapped from. So whatever
    error is left adds up in `lost` until it moves the value.

    Each run decides for itself whether to use `lost`, so its bits do not depend on having it.
    """

    values: Array
    lost: Array | None
    updates: Array | None = None  # uint32, if the step size runs over visits
    least_plain_step: Array | None = None  # None if every step size is compensated

    @classmethod
    def of(cls, values: Array, step_size: Any, task: Task) -> Self:
        if is_schedule(step_size):
            counted = "visits" in counts_used(step_size)
            updates = jnp.zeros(values.shape, jnp.uint32) if counted else None
            return cls(values=values, lost=jnp.zeros_like(values), updates=updates)
        if not task.may_stall:
            return cls(values=values, lost=None)
        least = least_plain_step(lax.stop_gradient(jnp.asarray(task.discount, values.dtype)))
        return cls(values=values, lost=jnp.zeros_like(values), least_plain_step=least)

    def _compensates(self, size: Any) -> Array | None:
        """None if that does not depend on the size of the step."""
        return None if self.least_plain_step is None else size < self.least_plain_step

    def _lost_at(self, entry: Array | None, size: Any) -> Array | None:
        if (lost := self.lost) is None:
            return None
        wanted = self._compensates(size)
        return read(lost, entry) if wanted is None else _read_rarely(lost, entry, wanted)

    def at(self, entry: Array, size: Any) -> Self:
        """One entry, as a table with no axes."""
        return self.replace(
            values=read(self.values, entry),
            lost=self._lost_at(entry, size),
            updates=None if self.updates is None else read(self.updates, entry),
        )

    def with_entry(self, entry: Array | None, new: Self, size: Any, where: Any = None) -> Self:
        """The reverse of `at`. What `new` lacks is left alone."""
        lost, updates = self.lost, self.updates
        if lost is not None and new.lost is not None:
            if (wanted := self._compensates(size)) is None:
                lost = write(lost, entry, new.lost, where)
            else:
                lost = _write_rarely(lost, entry, new.lost, wanted & (where is None or where))
        if updates is not None and new.updates is not None:
            updates = write(updates, entry, new.updates, where)
        values = write(self.values, entry, new.values, where)
        return self.replace(values=values, lost=lost, updates=updates)

    def counted(
        self, entry: Array | None, step_size: Any, clock: Clock, where: Any = None
    ) -> tuple[Self, Any]:
        """Count an update of the entry, and give the step size for it."""
        if self.updates is None:
            return self, clock.read(step_size)
        earlier = read(self.updates, entry)
        updates = write(self.updates, entry, one_more(earlier), where)
        return self.replace(updates=updates), step_size(earlier)

    def error(self, target: Return, estimate: Array, size: Any) -> Array:
        plain = target.value - estimate
        if self.lost is None:
            return plain
        wanted = self._compensates(size)
        return plain + (target.lost if wanted is None else jnp.where(wanted, target.lost, 0))

    def shifted(self, entry: Array | None, change: Array, size: Any, where: Any = None) -> Self:
        """Add a `change`, which a step of this `size` has given."""
        value, lost = read(self.values, entry), self._lost_at(entry, size)
        value, lost = (value + change, None) if lost is None else two_sum(value, change + lost)
        return self.with_entry(entry, type(self)(values=value, lost=lost), size, where)

    def toward(
        self,
        entry: Array | None,
        target: Return,
        step_size: Any,
        clock: Clock,
        where: Any = None,
        weight: Any = None,
    ) -> Self:
        """Move by the step size times the error, and times any `weight`, but only `where`."""
        counted, size = self.counted(entry, step_size, clock, where)
        error = self.error(target, read(self.values, entry), size)
        if where is not None:
            error = jnp.where(where, error, 0)  # Else an illegal pair's would spoil derivatives.
        return counted.shifted(
            entry, size * (error if weight is None else weight * error), size, where
        )

    def repeatedly_toward(
        self, entry: Array, target: Return, times: Array, step_size: Any, clock: Clock
    ) -> Self:
        def move(_: Array, estimates: Self) -> Self:
            return estimates.toward(entry, target, step_size, clock)

        return lax.fori_loop(jnp.zeros_like(times), times, move, self)

    def fading(self, entry: Array, step_size: Any, clock: Clock, updates: Array) -> Any:
        """The weight of an update's target in the entry, over that of the next update's.

        The entry is to have this many more `updates` before that next one.
        """
        if self.updates is None:
            return 1 - clock.read(step_size)
        count = jnp.maximum(read(self.updates, entry).astype(updates.dtype) + updates, 1)
        size, next_size = (jnp.maximum(step_size(n), _NEGLIGIBLE_STEP) for n in (count - 1, count))
        fading = size * (1 - next_size) / next_size
        # In a sample average it is 1, and its roundings would add up over a long episode.
        is_one = jnp.abs(fading - 1) <= _ROUNDINGS_OF_A_FADING * unit_roundoff(fading)
        return fading + lax.stop_gradient(jnp.where(is_one, 1 - fading, 0))
