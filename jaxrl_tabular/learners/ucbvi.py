"""Optimistic value iteration."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks, elementary
from jaxrl_tabular.core.numerics import lookup
from jaxrl_tabular.learners.parts.evidence import Evidence
from jaxrl_tabular.learners.parts.induction import Ahead, Backup, RowBackup, Rows
from jaxrl_tabular.learners.parts.replanning import Replanning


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

    def backup(self, evidence: Evidence, key: Array) -> Backup:
        task, (least, most) = evidence.task, evidence.task.reward_range
        spread = self.bonus * jnp.sqrt(elementary.log(1 + evidence.visits.sum()) / 2)

        def of_rows(rows: Rows) -> RowBackup:
            visits = rows(evidence.counts).astype(spread.dtype)
            samples = jnp.maximum(visits, 1)
            chances = rows(evidence.arrivals).astype(spread.dtype) / samples[..., None]
            if chances.shape[-1] == 1:  # Dividing takes much of the time.
                chances = jnp.ones_like(chances)
            successors = jax.tree.map(rows, evidence.successors)
            rewards = jnp.where(visits == 0, jnp.inf, rows(evidence.rewards.values))
            rewards = jnp.where(rows(task.legal), rewards, -jnp.inf)
            radius = spread / jnp.sqrt(samples)

            def q_of(ahead: Ahead) -> Array:
                ceiling = most + ahead.greatest
                width = ceiling - (least + ahead.least)
                q = rewards + ahead.weighted(chances, successors) + width * radius
                return jnp.where(q > ceiling, ceiling, q)

            return q_of

        return of_rows

    def is_indifferent(self, evidence: Evidence, state: Array) -> Array:
        return (lookup(evidence.counts, state) == 0).all()

    def reads_every_state(self, evidence: Evidence, visited: Array, has_grown: Array) -> Array:
        """The range of the values is known if a pair is unseen, and no state is worse than the end.

        None is while each state has an action whose mean reward is at least 0.
        """
        task, means = evidence.task, evidence.rewards.values
        can_earn = (lookup(task.legal, visited) & (lookup(means, visited) >= 0)).any(axis=1).all()
        has_seen_all = lax.cond(
            has_grown, lambda: ((evidence.visits > 0) | ~task.legal).all(), lambda: jnp.bool_(False)
        )
        return has_seen_all | ~can_earn | ~task.can_terminate | (task.reward_range[1] < 0)
