"""Optimistic value iteration."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core import checks, elementary
from jaxrl_tabular.learners.parts.replanning import Evidence, Replanning


class UCBVI(Replanning):
    """UCBVI (Azar, Osband and Munos, 2017) with Hoeffding's bonus, for n visits in T steps:

        Q(s, a) = mean(r + discount * V(s')) + bonus * width * sqrt(log(1 + T) / (2 n))

    `width` is the range of r + discount * V. No Q exceeds the best reward plus the best discounted
    V, which is also the Q of a pair not yet seen.
    """

    bonus: Any = 1.0
    exploration_fields = ("bonus",)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["bonus"] = checks.not_negative("bonus", self.bonus)

    def plan(self, evidence: Evidence, key: Array) -> Array:
        visits, (least, most) = evidence.visits, evidence.task.reward_range
        samples = jnp.maximum(visits, 1)
        chances = evidence.arrivals.astype(visits.dtype) / samples[..., None]
        radius = self.bonus * jnp.sqrt(elementary.log(1 + visits.sum()) / (2 * samples))

        def backup(ahead: Array) -> Array:
            possible = jnp.where(evidence.task.can_terminate, ahead, ahead.at[-1].set(ahead[0]))
            ceiling = most + possible.max()
            width = ceiling - (least + possible.min())
            q = evidence.rewards.values + (chances * ahead[None, None]).sum(axis=2) + width * radius
            return jnp.where(visits > 0, jnp.minimum(q, ceiling), ceiling)

        return self.induct(evidence.task, backup)
