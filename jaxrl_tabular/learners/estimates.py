"""A table whose entries move toward targets."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.learners.clock import Clock
from jaxrl_tabular.learners.schedules import counts_used, is_schedule
from jaxrl_tabular.numerics import lookup, one_more, stored, two_sum
from jaxrl_tabular.sampler import Transition
from jaxrl_tabular.structs import Struct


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


class Estimates(Struct):
    values: Array
    lost: Array | None  # To rounding. A falling step size soon makes changes smaller than that.
    updates: Array | None  # uint32, if the step size runs over visits

    @classmethod
    def of(cls, values: Array, step_size: Any) -> Self:
        counted = "visits" in counts_used(step_size)
        return cls(
            values=values,
            lost=jnp.zeros_like(values) if is_schedule(step_size) else None,
            updates=jnp.zeros(values.shape, jnp.uint32) if counted else None,
        )

    def counted(
        self, entry: Array | None, step_size: Any, clock: Clock, where: Any = None
    ) -> tuple[Self, Any]:
        """Count an update of the entry, and give the step size for it."""
        if self.updates is None:
            return self, clock.read(step_size)
        earlier = read(self.updates, entry)
        updates = write(self.updates, entry, one_more(earlier), where)
        return self.replace(updates=updates), step_size(earlier)

    def shifted(self, entry: Array | None, change: Array, where: Any = None) -> Self:
        value = read(self.values, entry)
        if self.lost is None:
            return self.replace(values=write(self.values, entry, value + change, where))
        value, lost = two_sum(value, change + read(self.lost, entry))
        return self.replace(
            values=write(self.values, entry, value, where),
            lost=write(self.lost, entry, lost, where),
        )

    def toward(
        self, entry: Array | None, target: Array, step_size: Any, clock: Clock, where: Any = None
    ) -> Self:
        """Move by the step size times the error, but only `where`."""
        counted, size = self.counted(entry, step_size, clock, where)
        error = target - read(self.values, entry)
        if self.lost is not None:
            error -= read(self.lost, entry)
        if where is not None:
            error = jnp.where(where, error, 0)  # Else an illegal pair's would spoil derivatives.
        return counted.shifted(entry, size * error, where)
