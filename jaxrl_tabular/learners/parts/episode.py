"""A buffer for the episode under way."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import bitcast_to_float, bitcast_to_int, float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.model.sampler import Transition


class Episode(Struct):
    rows: Array  # For each step its reward, an index and any notes, together in one cache line
    length: Array
    discount: Array

    @classmethod
    def empty(cls, capacity: int, discount: Array, notes: int = 0) -> Self:
        rows = jnp.zeros((capacity, 2 + notes), float_type())
        return cls(rows=rows, length=jnp.uint32(0), discount=discount)

    def extended(self, transition: Transition, index: Array, *notes: Array) -> tuple[Self, Array]:
        """With one more step; and whether it must now be learned from, being over or full."""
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
                visit(carry, total, bitcast_to_int(index).astype(jnp.uint32), *notes),
            )

        return lax.while_loop(lambda state: state[0] > 0, step_back, (self.length, unseen, carry))[
            2
        ]
