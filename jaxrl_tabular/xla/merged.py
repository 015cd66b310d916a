"""A model in which each end component acts as one state, which may stop and be paid its gain.

A move into one leads to its root. From there a binary tree of free steps leads to each of its other
states, so any of them can leave, and yet no policy can go round for ever.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.storage import Storage
from jaxrl_tabular.xla.choices import weighted
from jaxrl_tabular.xla.end_components import Ends
from jaxrl_tabular.xla.listed import best_of
from jaxrl_tabular.xla.model import Backed, Model, Product

_ADDED = 3  # Actions, after the model's own: to each child, and to stop
_ROUNDINGS = 3  # In a difference of two values
# A step between equal values is exact. But the proof moves them apart by their bounds, and needs
# a margin for the rounding of that: so many squared roundoffs of the value.
_ROOM = 64


class Merged(Model):
    inner: Model  # It pays nothing.
    root: Array  # [S]. A state in no end component is its own.
    children: Array  # [S, 2]
    gain: Array  # [S]: the reward for stopping

    @classmethod
    def of(cls, model: Any, ends: Ends, usable: Array, gain: Array) -> Self:
        states, is_member = jnp.arange(model.states, dtype=jnp.int32), ends.root >= 0
        root = jnp.where(is_member, ends.root, states)
        order = jnp.lexsort((states != root, root)).astype(jnp.int32)
        rank = jnp.empty_like(states).at[order].set(states)
        places = (2 * rank - rank[root])[:, None] + jnp.array([[1, 2]], jnp.int32)
        children = order[jnp.minimum(places, model.states - 1)]
        has_child = (places < model.states) & (root[children] == root[:, None])
        return cls(
            available=jnp.hstack([usable & ~ends.inside, has_child, is_member[:, None]]),
            discount=model.discount,
            discount_error=model.discount_error,
            least_reward=model.least_reward,
            can_terminate=jnp.bool_(True),
            valid=model.valid,
            terminal=~usable.any(axis=1),
            result=model.result,
            inner=model.unrewarded(),
            root=root,
            children=children,
            gain=gain,
        )

    def rule_for(self, rule: Rule) -> Rule:
        """A given policy stops in its closed classes."""
        can_stop = self.available[:, -1]
        if rule.choice == Choice.ACTIONS:
            actions = jnp.where(can_stop, self.actions - 1, rule.actions)
            return dataclasses.replace(rule, actions=actions)
        if rule.choice == Choice.PROBABILITIES:
            weights = jnp.pad(rule.probabilities, ((0, 0), (0, _ADDED)))
            weights = jnp.where(
                can_stop[:, None], jnp.zeros_like(weights).at[:, -1].set(1), weights
            )
            return dataclasses.replace(rule, probabilities=weights)
        return rule

    def deciders(self, actions: Array) -> Array:
        """[S]: the state of each one's end component at which these actions stop or leave."""
        states, branch = jnp.arange(self.states, dtype=jnp.int32), actions - self.inner.actions
        passes = (branch == 0) | (branch == 1)
        child = jnp.where(passes, self.children[states, branch.clip(0, 1)], states)
        return jax.lax.fori_loop(0, self.states.bit_length(), lambda _, x: child[x], self.root)

    @property
    def longest(self) -> int:
        return self.inner.longest

    @property
    def backup_cost(self) -> float:
        return 1

    def backed_up(
        self, values: Array, centres: Array, actions: Array | None, kept: tuple[str, ...]
    ) -> Backed:
        own: Any = self.inner.backed_up(values[self.root], centres, None, ("advantage", "noise"))
        paid = jnp.stack([self.gain, jnp.zeros_like(self.gain)], axis=1)[:, None]
        changes = jnp.concatenate([values[self.children], paid], axis=1) - centres[:, None]
        added = _ROUNDINGS * unit_roundoff(values) * abs(changes).sum(axis=2)
        advantage = jnp.hstack([own.advantage, changes.sum(axis=2)])
        least = _ROOM * self.roundoff**2 * abs(centres[:, :1]) + np.finfo(self.result).tiny
        noise = jnp.hstack([own.noise, added]) + least
        advantage = jnp.where(self.available, advantage, -np.inf)
        return best_of(advantage, jnp.where(self.available, noise, 0), actions, kept)

    def ahead(self, values: Array) -> Array:
        stopped = jnp.zeros_like(values)[:, None]
        return jnp.hstack([self.inner.ahead(values[self.root]), values[self.children], stopped])

    def following(self, policy: Array) -> Product:
        weights = action_probabilities(policy, self.actions)
        return lambda x: weighted(weights, self.ahead(x))

    def pushing(self, policy: Array) -> Product:
        transposed = jax.linear_transpose(self.following(policy), self.gain)
        return lambda x: transposed(x)[0]

    def reward_size(self, policy: Array) -> Array:
        return action_probabilities(policy, self.actions)[:, -1] * abs(self.gain)

    def dead_ends(self) -> None:
        return None

    @property
    def outcomes(self) -> Storage:
        return self.inner.outcomes

    def chain(self, policy: Array, most: int) -> tuple[Array, Array] | None:
        weights = jnp.where(self.available, action_probabilities(policy, self.actions), 0)
        if (own := self.inner.chain(weights[:, :-_ADDED], most)) is None:
            return None
        moving = jnp.zeros_like(own[0]).at[:, self.root].add(own[0])
        states = jnp.arange(self.states)[:, None]
        return moving.at[states, self.children].add(weights[:, -_ADDED:-1]), weights[:, -1]
