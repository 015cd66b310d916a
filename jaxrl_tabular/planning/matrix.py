"""A dense model as one matrix, whose backup is a matrix product and needs no gather."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import (
    midrange,
    pairwise_sum,
    split_product,
    two_sum,
    unit_roundoff,
)
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.model import Model

_GROUPS = 8  # Each is summed apart, which shortens the chain of roundings.


class Matrix(Model):
    probability: Array  # [S, A, S]

    @classmethod
    def of(cls, mdp: MDP, roundings: int, excess: Array) -> Self:
        """From a model with a `matrix_excess`. Call it under jit."""
        reward = mdp.reward[..., 0].T
        legal = mdp.legal.T & (reward != -jnp.inf)
        return cls(
            probability=mdp.probability,
            legal=legal,
            discount=mdp.discount,
            mean_reward=jnp.where(legal, reward, 0),
            reward_size=jnp.where(legal, jnp.abs(reward), 0),
            outcomes=1,  # The product's own error is counted apart.
            ending=jnp.zeros_like(reward),
            excess=jnp.full_like(reward, 1.01 * excess),
            roundoff=unit_roundoff(mdp.probability),
            roundings=roundings,
        )

    def ahead(self, values: Array) -> Array:
        # The level is kept out of the product, whose rounding grows with the number of states.
        level, rows = midrange(values), self.probability.reshape(-1, len(values))
        group = np.arange(len(values))[:, None] % _GROUPS == np.arange(_GROUPS)[None]
        columns = jnp.where(group, (values - level)[:, None], 0)
        product = pairwise_sum(jnp.dot(rows, columns, precision=lax.Precision.HIGHEST).T)
        return level + product.reshape(len(values), -1).T

    def under(self, actions: Array) -> Self:
        states = jnp.arange(len(actions))
        return self.replace(
            probability=self.probability[states, actions][:, None],
            **{name: getattr(self, name)[actions, states][None] for name in self.PER_PAIR},
        )

    def advantage(self, values: Array) -> tuple[Array, Array]:
        level, roundoff = midrange(values), self.roundoff
        head, rest = split_product(self.discount, level)
        change, lost = two_sum(head, -values)
        relief = self.discount * self.ahead(values - level)
        advantage = change[None] + self.mean_reward + (rest + lost)[None] + relief
        sizes = jnp.abs(self.mean_reward) + jnp.abs(change)[None]
        noise = (
            self._product_error(values)
            + (4 * roundoff + self.excess) * sizes
            + (self.drift + roundoff / 128) * jnp.abs(values).max()
        )
        return advantage, 1.01 * noise + 8 * len(values) * jnp.finfo(values.dtype).tiny

    def backup_error(self, values: Array) -> Array:
        return super().backup_error(values) + self._product_error(values)

    def _product_error(self, values: Array) -> Array:
        """A library's dot product may add in any order."""
        return (
            ((len(values) / _GROUPS + self.roundings + 12) * self.roundoff + self.excess)
            * jnp.ptp(values)
            / 2
        )
