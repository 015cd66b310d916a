"""Models as outcome lists, [K, A, S]. An outcome that ends leads to state S, one past the last."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import (
    pairwise_depth,
    pairwise_sum,
    split_product,
    two_sum,
    unit_roundoff,
)
from jaxrl_tabular.model.mdp import MDP, tidied
from jaxrl_tabular.planning.model import Model, chosen


class Outcomes(Model):
    next_state: Array
    probability: Array
    reward: Array

    @classmethod
    def of(cls, mdp: MDP, roundings: int = 1) -> Self:
        """Call it under jit."""
        tidy, states = tidied(mdp), len(mdp.start)  # A block of a model keeps the whole start.
        return cls.from_lists(
            states,
            next_state=jnp.where(tidy.terminated, states, tidy.next_state).T,
            probability=tidy.probability.T,
            reward=tidy.reward.T,
            legal=tidy.legal.T,
            discount=tidy.discount,
            roundoff=unit_roundoff(mdp.probability),
            roundings=roundings,
        )

    @classmethod
    def from_lists(
        cls, states: int, *, next_state: Array, probability: Array, reward: Array, **rest: Any
    ) -> Self:
        coarse = jnp.round(probability * 2.0**20) / 2.0**20  # These add up without rounding.
        return cls(
            next_state=next_state,
            probability=probability,
            reward=reward,
            mean_reward=pairwise_sum(probability * reward),
            ending=pairwise_sum(probability * (next_state == states)),
            excess=jnp.abs(pairwise_sum(coarse) - 1 + pairwise_sum(probability - coarse)),
            reward_size=pairwise_sum(probability * jnp.abs(reward)),
            outcomes=len(probability),
            **rest,
        )

    def under(self, actions: Array) -> Self:
        arrays = "next_state", "probability", "reward", *self.PER_PAIR
        return self.replace(
            **{name: chosen(getattr(self, name), actions)[..., None, :] for name in arrays}
        )

    def successors(self, values: Array, at_end: Any = 0) -> Array:
        """[K, A, S, ...]: `values`, which is [S, ...], in the state after each outcome."""
        reached = values.at[self.next_state].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(_widened(self.next_state == len(values), reached), at_end, reached)

    def expect(self, per_outcome: Array) -> Array:
        return pairwise_sum(_widened(self.probability, per_outcome) * per_outcome)

    def ahead(self, values: Array) -> Array:
        return self.expect(self.successors(values))

    def pushed(self, visits: Array) -> Array:
        """[S]: where one step of a model with one action takes `visits`, less what ends."""
        flow = self.probability * visits[None, None]
        return jnp.zeros_like(visits).at[self.next_state].add(flow, mode="drop")

    @property
    def pays_nothing(self) -> Array:
        """[A, S]: whether the mean reward is 0, and not merely lost in the rounding of its sum."""

        def add(carry: Any, term: Array) -> Any:
            total, lost = two_sum(carry[0], term)
            return (total, carry[1] + lost), None

        zeros = jnp.zeros_like(self.mean_reward)
        total, lost = lax.scan(add, (zeros, zeros), self.probability * self.reward)[0]
        return total == -lost

    def risks(self, states: Array, at_end: bool = False) -> Array:
        """[A, S, ...]: whether the action can lead into the set `states`, which is [S, ...]."""
        return self.expect(self.successors(states, at_end)) > 0

    def action_values(self, values: Array) -> Array:
        """Q from V, which may hold -inf."""
        lost = values == -jnp.inf
        q = super().action_values(jnp.where(lost, 0, values))
        return jnp.where(self.risks(lost) & (self.discount > 0), -jnp.inf, q)

    def advantage(self, values: Array, own: Array | None = None) -> tuple[Array, Array]:
        """`own` is the values of these states, if they are only a block of the model."""
        own = values if own is None else own
        successors, roundoff = self.successors(values), self.roundoff
        head, rest = split_product(self.discount, successors)
        change, lost_in_change = two_sum(head, -own[None, None])
        surprise, lost_in_surprise = two_sum(change, self.reward)
        surprise += rest + lost_in_change + lost_in_surprise

        outcomes, size = self.outcomes, jnp.abs(own)[None, None]
        # Rounding a probability matters only as far as its outcome differs from the others.
        roundings = 2 + self.roundings + pairwise_depth(outcomes)
        noise = self.expect(
            (roundings * roundoff + self.excess[None]) * jnp.abs(surprise)
            + (roundoff + self.excess[None]) * jnp.abs(self.reward)
            + (self.drift[None] + roundoff / 128) * jnp.abs(successors)
            + roundoff / 128 * size
        )
        flushed = 8 * outcomes * jnp.finfo(values.dtype).tiny
        return self.expect(surprise), 1.01 * noise + flushed


def _widened(array: Array, like: Array) -> Array:
    """`array` with trailing axes of length 1, up to the rank of `like`."""
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))
