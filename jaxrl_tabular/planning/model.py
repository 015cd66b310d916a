"""What the planners need of an MDP. The state axis is last, so that arithmetic vectorises."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.numerics import pairwise_depth
from jaxrl_tabular.core.structs import Struct, static


class Model(Struct, ABC):
    """Arrays are [A, S] unless marked."""

    PER_PAIR: ClassVar = "legal", "mean_reward", "reward_size", "ending", "excess"

    legal: Array
    discount: Array  # []
    mean_reward: Array
    reward_size: Array  # The mean magnitude of the reward
    ending: Array  # The chance that the episode ends
    excess: Array  # How far the probabilities are from summing to 1
    outcomes: int = static()  # In each sum
    roundoff: float = static()  # Of the inputs, which is at least that of the arithmetic
    roundings: Any  # That each probability has been through

    @abstractmethod
    def ahead(self, values: Array) -> Array:
        """The expected value of the next state, counting 0 where the episode ends."""

    @abstractmethod
    def under(self, actions: Array) -> "Model":
        """The model with only these [S] actions."""

    @abstractmethod
    def advantage(self, values: Array) -> tuple[Array, Array]:
        """Q - V, to far more digits than V has, and how far it can be from the exact model's."""

    def advantage_at_zero(self) -> tuple[Array, Array]:
        """The same where V is 0, which takes no pass over the outcomes."""
        flushed = 8 * self.outcomes * jnp.finfo(self.excess.dtype).tiny
        return self.mean_reward, (self.sum_roundoff + 2 * self.excess) * self.reward_size + flushed

    def backup_error(self, values: Array) -> Array:
        """How far `discount * ahead(values) - values` can be from the exact model's."""
        return (self.drift + self.excess + self.sum_roundoff) * jnp.abs(values).max()

    @property
    def sum_roundoff(self) -> Any:
        """The relative error of a sum over outcomes, and of the few operations around it."""
        return (pairwise_depth(self.outcomes) + self.roundings + 12) * self.roundoff

    @property
    def leak(self) -> Array:
        """The chance that a step is the last to count, as if the discount ended episodes too."""
        return 1 - self.discount + self.discount * self.ending

    @property
    def drift(self) -> Array:
        """How uncertain a backup is for each unit of value, through the discount and the sums.

        Below 1 the bound also holds if rows that miss 1 by a rounding are taken at their word; at 1
        that reading would make loops grow or fade.
        """
        error = discount_error(self.discount, self.roundoff)
        return jnp.where(self.discount == 1, 0, error + self.excess)

    def best(self, per_action: Array) -> Array:
        return _tournament(jnp.where(self.legal, per_action, -jnp.inf))[0]

    def greedy(self, per_action: Array) -> Array:
        return _tournament(jnp.where(self.legal, per_action, -jnp.inf))[1]

    def action_values(self, values: Array) -> Array:
        """Q from finite V."""
        return self.mean_reward + self.discount * self.ahead(values)


def discount_error(discount: Array, roundoff: float) -> Array:
    """Half the spacing of floats below 1, or all of it for the last one, where 1 - 1e-20 lands."""
    return roundoff * jnp.where(discount >= 1 - roundoff, 1, jnp.minimum(discount, 0.5))


def _tournament(rows: Array) -> tuple[Array, Array]:
    """The largest of a few long rows, and the first row that has it. XLA's reductions are slow."""
    if len(rows) > 16:
        return rows.max(axis=0), jnp.argmax(rows, axis=0).astype(jnp.int32)
    best, index = rows[0], jnp.zeros(rows.shape[1:], jnp.int32)
    for number in range(1, len(rows)):
        best, index = jnp.maximum(best, rows[number]), jnp.where(rows[number] > best, number, index)
    return best, index


def chosen(per_action: Array, actions: Array) -> Array:
    """[..., S] from [..., A, S]."""
    if (count := per_action.shape[-2]) > 16:
        index = actions.reshape((1,) * (per_action.ndim - 1) + (-1,))
        return jnp.take_along_axis(per_action, index, -2, mode="promise_in_bounds")[..., 0, :]
    result = per_action[..., 0, :]
    actions = jnp.broadcast_to(actions, result.shape)
    for number in range(1, count):
        result = jnp.where(actions == number, per_action[..., number, :], result)
    return result
