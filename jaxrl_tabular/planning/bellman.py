"""The Bellman operator, laid out with the outcome axis first and the state axis last."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.mdp import MDP, tidied
from jaxrl_tabular.numerics import pairwise_sum
from jaxrl_tabular.structs import Struct


class Bellman(Struct):
    """The backup of an agent that follows `policy` with probability `share`, else acts greedily.

        V(s) <- max_a [(1 - share) Q(s, a) + share * sum_b policy(b | s) Q(s, b)]

    With no policy it is the optimality operator; with no share it evaluates the policy.
    """

    next_state: Array  # [K, A, S]
    probability: Array  # [K, A, S]
    reward: Array  # [K, A, S]
    terminated: Array  # [K, A, S]
    legal: Array  # [A, S]
    discount: Array  # []
    policy: Array | None  # [A, S]
    share: Array | None  # []

    @classmethod
    def of(cls, mdp: MDP, policy: Array | None = None, share: Array | None = None) -> Self:
        """From a model and an [S, A] policy. Call it under jit."""
        mdp = tidied(mdp)
        return cls(
            next_state=mdp.next_state.T,
            probability=mdp.probability.T,
            reward=mdp.reward.T,
            terminated=mdp.terminated.T,
            legal=mdp.legal.T,
            discount=mdp.discount,
            policy=None if policy is None else policy.T,
            share=share,
        )

    def successors(self, values: Array) -> Array:
        """[K, A, S]: the value after each outcome, which is 0 once the episode has ended."""
        reached = values.at[self.next_state].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return jnp.where(self.terminated, 0, reached)

    def expect(self, per_outcome: Array) -> Array:
        return pairwise_sum(self.probability * per_outcome)

    def action_values(self, values: Array) -> Array:
        """[A, S]: Q from V. Illegal actions hold 0."""
        return self.expect(self.reward + self.discount * self.successors(values))

    def blend(self, per_action: Array) -> Array:
        """Average [A, S] over the policy's share, giving a row for each greedy choice."""
        if self.policy is None:
            return per_action
        followed = pairwise_sum(self.policy * per_action)[None]
        if self.share is None:
            return followed
        return (1 - self.share) * per_action + self.share * followed

    def best(self, per_choice: Array) -> Array:
        """[S]: the largest of the rows that `blend` gave."""
        if self.policy is not None and self.share is None:
            return per_choice[0]
        return jnp.where(self.legal, per_choice, -jnp.inf).max(axis=0)

    def backup(self, values: Array) -> Array:
        return self.best(self.blend(self.action_values(values)))
