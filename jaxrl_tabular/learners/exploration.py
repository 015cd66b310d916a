"""Ways to choose an action from a row of Q."""

from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular import checks
from jaxrl_tabular.learners.protocol import EpsilonGreedyQ, Target
from jaxrl_tabular.structs import Struct


class Exploration(Struct, ABC):
    @abstractmethod
    def select(self, q: Array, key: Array) -> Array:
        """An action from the [A] values `q`, in which -inf marks the illegal ones."""

    @abstractmethod
    def on_policy_target(self) -> Target:
        """What a learner reaches if it evaluates this very behaviour."""


class EpsilonGreedy(Exploration):
    """With chance `epsilon` any legal action, and otherwise a best one, each equally likely."""

    epsilon: Any = 0.1

    def __post_init__(self) -> None:
        vars(self)["epsilon"] = checks.fraction("epsilon", self.epsilon)

    def select(self, q: Array, key: Array) -> Array:
        coin, die = jax.random.bits(key, (2,), jnp.uint32)
        # 31 bits, so that an epsilon of 1 has a threshold above every draw.
        explore = coin >> 1 < jnp.round(self.epsilon * 2.0**31).astype(jnp.uint32)
        # Written so that a NaN, in a run that has diverged, leaves every legal action in.
        candidate = (q != -jnp.inf) & (explore | ~(q < q.max()))
        rank = jnp.cumsum(candidate, dtype=jnp.uint32)
        return (rank <= lax.mulhi(die, rank[-1])).sum(dtype=jnp.int32)

    def on_policy_target(self) -> Target:
        return EpsilonGreedyQ(epsilon=self.epsilon)
