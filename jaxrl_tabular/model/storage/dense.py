"""A matrix: outcome k of every pair leads to state k, so a backup is a product with no gather."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.model.storage.lists import Strides
from jaxrl_tabular.model.storage.padded import Padded


class Dense(Padded):
    """Nothing ends. `next_state` and `terminated` are [1, 1, S], and `reward` may be [S, A, 1]."""

    @property
    def strides(self) -> Strides:
        one_reward = self.reward.shape[-1] == 1
        return Strides(width=self.shape[2], shares_successors=True, one_reward=one_reward)

    def with_reward(self, reward: Any) -> Self:
        return self.replace(reward=reward.reshape(*self.shape[:2], -1))

    def summed_by_state(self) -> Array:
        return self.probability.sum(axis=1)

    def ahead(self, values: Array) -> Array:
        return jnp.dot(self.probability, values, precision=lax.Precision.HIGHEST)
