"""A buffer for the episode under way."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.numerics import float_type
from jaxrl_tabular.sampler import Transition
from jaxrl_tabular.structs import Struct


class Episode(Struct):
    notes: Any  # Arrays with a row for each step
    rewards: Array
    length: Array
    discount: Array

    @classmethod
    def empty(cls, capacity: int, note: Any, discount: Array) -> Self:
        return cls(
            notes=jax.tree.map(lambda x: jnp.zeros(capacity, x.dtype), note),
            rewards=jnp.zeros(capacity, float_type()),
            length=jnp.uint32(0),
            discount=discount,
        )

    def extended(self, note: Any, transition: Transition) -> tuple[Self, Array]:
        """With one more step; and whether it must now be learned from, being over or full."""
        episode = self.replace(
            notes=jax.tree.map(lambda rows, x: rows.at[self.length].set(x), self.notes, note),
            rewards=self.rewards.at[self.length].set(transition.reward),
            length=self.length + 1,
        )
        return episode, transition.done | (episode.length == len(self.rewards))

    def emptied(self, where: Array) -> Self:
        return self.replace(length=jnp.where(where, 0, self.length))

    def backward(
        self,
        visit: Callable[[Any, Any, Array], Any],
        carry: Any,
        last: Transition,
        following: Array,
    ) -> Any:
        """`carry = visit(carry, note, return)` for each step, from the last to the first.

        Unless `last` terminated, `following` stands in for the rewards that were not seen.
        """

        def step_back(state: Any) -> Any:
            position, later, carry = state
            position -= 1
            total = self.rewards[position] + later
            note = jax.tree.map(lambda rows: rows[position], self.notes)
            return position, self.discount * total, visit(carry, note, total)

        start = self.length, last.discount * following, carry
        return lax.while_loop(lambda state: state[0] > 0, step_back, start)[2]
