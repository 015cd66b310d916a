"""A buffer for the episode under way, and the learners that keep one."""

import copy
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import bitcast_to_float, bitcast_to_int, float_type
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.learners.parts.backlog import Backlog, Stretch
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task


class Overflow(Struct):
    """Where a full buffer is emptied into."""

    backlogs: tuple[Backlog, ...]  # One for each table
    is_endless: Array  # No episode ever ends, so a full buffer must stand for an ending.


class _Spilling(NamedTuple):
    position: Array  # The steps before it are left.
    backlogs: tuple[Backlog, ...]
    later: Stretch  # From that position on
    next_reward: Array  # The first in that stretch
    after_next: Array  # The discounted sum of its others


def _index_in(carrier: Array) -> Array:
    return bitcast_to_int(carrier).astype(jnp.uint32)


class Episode(Struct):
    rows: Array  # For each step its reward, an index and any notes, together in one cache line
    length: Array
    discount: Array
    overflow: Overflow | None  # None if it is known that it would stay empty

    def extended(self, transition: Transition, index: Array, *notes: Array) -> tuple[Self, Array]:
        """With one more step; and whether it must now be emptied, being over or full."""
        row = jnp.stack([transition.reward, bitcast_to_float(index, transition.reward), *notes])
        episode = self.replace(
            rows=self.rows.at[self.length].set(row, mode="clip"), length=self.length + 1
        )
        return episode, transition.done | (episode.length == len(self.rows))

    def emptied(self, where: Array) -> Self:
        return self.replace(length=jnp.where(where, 0, self.length))

    def backward(self, visit: Callable[..., Any], carry: Any, unseen: Return) -> Any:
        """`carry = visit(carry, return, index, *notes)` for each step, from the last to the first.

        `unseen` is the value of the state that the last step reached.
        """

        def step_back(state: Any) -> Any:
            position, later, carry = state
            reward, index, *notes = self.rows[position - 1]
            total = later.after(reward, self.discount)
            return (
                position - 1,
                total,
                visit(carry, total, _index_in(index), *notes),
            )

        return lax.while_loop(lambda state: state[0] > 0, step_back, (self.length, unseen, carry))[
            2
        ]

    def spilled(
        self,
        overflow: Overflow,
        done: Array,
        add: Callable[..., tuple[Backlog, ...]],
        has_ratios: bool = False,
    ) -> tuple[Self, tuple[Backlog, ...]]:
        """Of an episode that outgrows the buffer, move the steps to the backlogs.

        That is `backlogs = add(backlogs, stretch, index, *notes)` for each step. If it
        `has_ratios`, a step's last note is its importance ratio.
        """
        is_long = (overflow.backlogs[0].count > 0) | ~(done | overflow.is_endless)

        def step_back(carry: _Spilling) -> _Spilling:
            reward, index, *notes = self.rows[carry.position - 1]
            later, two_rewards = carry.later, reward + self.discount * carry.next_reward
            # By two steps at once, so that a step need not wait for the sum of the one after it.
            stretch = Stretch(
                reward=two_rewards + self.discount * self.discount * carry.after_next,
                discount=later.discount * self.discount,
                ratio=later.ratio * notes[-1] if has_ratios else later.ratio,
            )
            backlogs = add(carry.backlogs, stretch, _index_in(index), *notes)
            return _Spilling(carry.position - 1, backlogs, stretch, reward, later.reward)

        zero, one = jnp.zeros((), self.rows.dtype), jnp.ones((), self.rows.dtype)
        nothing, length = Stretch(zero, one, one), jnp.where(is_long, self.length, 0)
        first = _Spilling(length, overflow.backlogs, nothing, zero, zero)
        last = lax.while_loop(lambda carry: carry.position > 0, step_back, first)
        backlogs, whole = last.backlogs, last.later
        return self.emptied(is_long), tuple(backlog.merged(whole) for backlog in backlogs)


class _Room(enum.Enum):
    BUFFER_AND_OVERFLOW = enum.auto()
    BUFFER_ALONE = enum.auto()


class Episodic(Learner):
    """Learns from whole episodes, of which it holds `buffer_size` steps at a time."""

    buffer_size: int = static(default=1000)
    _room: _Room = dataclasses.field(
        default=_Room.BUFFER_AND_OVERFLOW, repr=False, metadata={"static": True}
    )

    def _check_buffer_size(self) -> None:
        size = checks.whole_number("buffer_size", self.buffer_size, least=1, most=2**31 - 1)
        vars(self)["buffer_size"] = size

    def _arguments(self) -> dict[str, Any]:
        return {name: x for name, x in super()._arguments().items() if name != "_room"}

    def _fitted(self, task: Task | None) -> Self:
        """An overflow takes several times the memory of its table, so few runs should have one."""
        fitted, room = copy.copy(self), _Room.BUFFER_AND_OVERFLOW
        if task is not None and task.is_known:
            is_short = task.time_limit is not None and int(task.time_limit) <= self.buffer_size
            if is_short or task.is_endless:
                room = _Room.BUFFER_ALONE
        vars(fitted)["_room"] = room
        return fitted

    def _first_episode(self, task: Task, notes: int, *tables: Array) -> Episode:
        overflow = None
        if self._room is _Room.BUFFER_AND_OVERFLOW:
            backlogs = tuple(Backlog.empty(table.size) for table in tables)
            overflow = Overflow(backlogs=backlogs, is_endless=jnp.asarray(task.is_endless))
        return Episode(
            rows=jnp.zeros((self.buffer_size, 2 + notes), float_type()),
            length=jnp.uint32(0),
            discount=task.discount,
            overflow=overflow,
        )
