"""Backward induction in a learned model: over all states, or over those within reach."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.in_kernel import in_kernel
from jaxrl_tabular.core.numerics import float_type, larger, lookup, stored
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.learners.parts.exploration import best_actions, best_value
from jaxrl_tabular.model.task import Task


class Ahead(Struct):
    """The discounted values of the next step. The end, state S, is worth 0."""

    values: Array  # Those of the S + 1 states begin at `offset`.
    offset: Any
    least: Array  # Of all states, and of the end if there is one
    greatest: Array
    size: int = static()

    def weighted(self, weights: Array, successors: Array | None) -> Array:
        """The sum over the last axis. Without `successors`, that is an axis of all states."""
        if successors is not None:
            return (weights * lookup(self.values, successors + self.offset)).sum(axis=-1)
        values = self.values
        if len(values) > self.size:
            values = lookup(values.reshape(-1, self.size), self.offset // self.size)
        return (weights * lax.broadcast_to_rank(values, weights.ndim)).sum(axis=-1)


Rows = Callable[[Any], Any]  # It takes the rows of some states from an array with S in front.
RowBackup = Callable[[Ahead], Array]  # Q in some states, with -inf for illegal actions
Backup = Callable[[Rows], RowBackup]  # What no step changes is computed by the first call.


def _step_back(task: Task, backup: RowBackup, values: Array) -> Array:
    """[S, A] from the [S] values of the next step."""
    values = task.discount * values
    end = jnp.where(task.can_terminate, 0, values[0])
    ahead = Ahead(
        values=jnp.pad(values, (0, 1)),
        offset=jnp.uint32(0),
        least=jnp.minimum(values.min(), end),
        greatest=jnp.maximum(values.max(), end),
        size=task.num_states + 1,
    )
    return backup(ahead)


def every_step(task: Task, backup: Backup, horizon: int) -> Array:
    """Q, [H, S, A]."""
    of_all = backup(lambda x: x[: task.num_states])

    def step_back(values: Array, _: None) -> tuple[Array, Array]:
        q = _step_back(task, of_all, values)
        return q.max(axis=1), q

    last = jnp.zeros(task.num_states, float_type())
    return lax.scan(step_back, last, length=horizon, reverse=True)[1]


def one_step(task: Task, backup: Backup, steps_left: Array) -> Array:
    """Q, [S, A], with so many steps to go."""
    of_all = backup(lambda x: x[: task.num_states])

    def step_back(_: Array, q: Array) -> Array:
        return _step_back(task, of_all, q.max(axis=1))

    return lax.fori_loop(0, steps_left, step_back, jnp.zeros(task.legal.shape, float_type()))


class Windows(Struct):
    """For each step of an episode, a range of states. Ranges only grow."""

    first: Array  # [H] uint32
    end: Array  # [H] uint32, one past the last

    @classmethod
    def empty(cls, horizon: int, states: int) -> Self:
        return cls(first=jnp.full(horizon, states, jnp.uint32), end=jnp.zeros(horizon, jnp.uint32))

    def including(self, time: Array | int, first: Array, end: Array) -> Self:
        return self.replace(
            first=stored(self.first, jnp.minimum(lookup(self.first, time), first), time),
            end=stored(self.end, jnp.maximum(lookup(self.end, time), end), time),
        )

    def closed(self, reach: Callable[[Array], tuple[Array, Array]]) -> Self:
        """So that each holds what the one before can lead to. `reach` gives a state's range."""

        def widen(time: Array, windows: Self) -> Self:
            def include(state: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
                first, end = reach(state)
                return jnp.minimum(span[0], first), jnp.maximum(span[1], end)

            span = lax.fori_loop(*windows.at(time - 1), include, windows.at(time))
            return windows.including(time, *span)

        return lax.fori_loop(jnp.uint32(1), jnp.uint32(len(self.first)), widen, self)

    def at(self, time: Array) -> tuple[Array, Array]:
        return lookup(self.first, time), lookup(self.end, time)

    def best_actions(self, task: Task, backup: Backup, best: Array) -> Array:
        """`best`, which is [H, S, A] flags, with new rows in these windows, which are closed."""

        def from_whole_table(best: Array) -> Array:
            q, states = every_step(task, backup, len(best)), jnp.arange(task.num_states, dtype="u4")
            is_within = (self.first[:, None] <= states[None]) & (states[None] < self.end[:, None])
            return is_within[..., None] & ~(q < q.max(axis=2, keepdims=True))

        state_by_state = functools.partial(self._state_by_state, task, backup)
        return lax.cond(in_kernel(), state_by_state, from_whole_table, best)

    def _state_by_state(self, task: Task, backup: Backup, best: Array) -> Array:
        """Backs up only the states in the windows.

        The range of the values ahead takes some state outside a window to earn the most possible,
        and none to lose. A learner that reads that range must leave no state out otherwise.
        """
        horizon, states, actions = best.shape
        size, most = states + 1, task.reward_range[1]
        zero = jnp.zeros((), float_type())
        least_of_end, greatest_of_end = (
            jnp.where(task.can_terminate, zero, x) for x in (jnp.inf, -jnp.inf)
        )

        def step_back(count: Array, carry: tuple[Ahead, Array]) -> tuple[Ahead, Array]:
            (later, best), time = carry, horizon - 1 - count
            first, end = self.at(time)
            offset = size - later.offset  # Two rows of values take turns.

            def back_up(state: Array, carry: tuple[Ahead, Array]) -> tuple[Ahead, Array]:
                now, best = carry
                q = backup(lambda x: lookup(x, state))(later.replace(values=now.values))
                value = task.discount * best_value(q)
                now = now.replace(
                    values=stored(now.values, value, offset + state),
                    least=lax.select(value < now.least, value, now.least),
                    greatest=larger(value, now.greatest),
                )
                rows = best.reshape(-1, actions)
                return now, stored(rows, best_actions(q), time * states + state).reshape(best.shape)

            ceiling = task.discount * (most + later.greatest)
            outside = jnp.where(end == first + states, -jnp.inf, ceiling)
            now = later.replace(
                offset=offset, least=least_of_end, greatest=jnp.maximum(outside, greatest_of_end)
            )
            return lax.fori_loop(first, end, back_up, (now, best))

        values = jnp.zeros(2 * size, float_type())
        last = Ahead(values=values, offset=jnp.uint32(0), least=zero, greatest=zero, size=size)
        return lax.fori_loop(jnp.uint32(0), jnp.uint32(horizon), step_back, (last, best))[1]
