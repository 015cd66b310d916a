"""What the library needs of a model's outcomes. It works on NumPy's arrays and on JAX's."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.structs import Struct

COLUMNS = "next_state", "probability", "reward", "terminated"


class Entries(NamedTuple):
    """Outcomes as flat arrays, in the order of their pairs."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


class Strides(NamedTuple):
    """Where a pair's outcomes lie in the flat columns, for compiled code."""

    width: int  # Pair i has those from i * width on; or if this is 0, from `offsets[i]` on.
    offsets: Any = np.zeros(1, np.int32)
    shares_successors: bool = False  # Outcome k of every pair leads to state k, and none ends.
    one_reward: bool = False  # `reward` has an entry for each pair, and not for each outcome.


class Draws(Protocol):
    def draw(self, key: Array, state: Array, action: Array) -> Array:
        """The row of a random outcome of each pair, from one 32-bit word of `key` for each."""


class Storage(Struct, ABC):
    """The four columns are *per outcome*: arrays that broadcast against one another."""

    next_state: Any
    probability: Any
    reward: Any
    terminated: Any

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """S, A and the length K of the longest list."""

    @property
    @abstractmethod
    def is_first(self) -> Array:
        """Per outcome, whether it is the first of its pair. Every pair has one."""

    @property
    @abstractmethod
    def strides(self) -> Strides: ...

    @abstractmethod
    def total(self, per_outcome: Any, dtype: Any = None) -> Any:
        """[S, A] sums. Booleans give whether any is true."""

    @abstractmethod
    def spread(self, per_pair: Any) -> Any:
        """Per outcome, from [S, A]."""

    @abstractmethod
    def pairs_of(self, *index: Any) -> tuple[Any, Any]:
        """The states and actions of the outcomes at an index of `probability`."""

    @abstractmethod
    def padded(self, column: str) -> Array:
        """[S, A, K]"""

    @abstractmethod
    def with_reward(self, reward: Any) -> "Storage":
        """With these [S, A] or [S, A, K] rewards."""

    @abstractmethod
    def draws(self, rows: Array) -> Draws:
        """A table that draws in a compiled loop from `rows`, which are [per outcome, width]."""

    def arguments(self) -> dict[str, Any]:
        """The keywords with which `MDP` makes it again."""
        return {column: self.padded(column) for column in COLUMNS}

    def onward(self, used: Array) -> Self:
        """With probability 0 for endings, and outside the [S, A] pairs that are `used`."""
        goes_on = self.spread(used) & ~self.terminated
        return self.replace(probability=jnp.where(goes_on, self.probability, 0))

    def mean_reward(self, used: Array) -> Array:
        """[S, A], and 0 outside the pairs that are `used`. Padding may hold anything."""
        probability = jnp.where(self.spread(used), self.probability, 0)
        counts = (probability > 0) | jnp.isfinite(self.reward)
        return self.total(probability * jnp.where(counts, self.reward, 0))

    def ahead(self, values: Array) -> Array:
        """[S, A]: the sum of probability times the next state's value, which is finite."""
        reached = values.at[self.next_state].get(mode="clip", wrap_negative_indices=False)
        return self.total(self.probability * reached)

    def entries(self, used: Any) -> Entries:
        """The possible outcomes of the [S, A] pairs that are `used`."""
        own = jax.tree.map(np.asarray, self)
        index = np.nonzero(own.spread(np.asarray(used)) & (own.probability > 0))
        columns = (np.broadcast_to(getattr(own, x), own.probability.shape) for x in COLUMNS)
        return Entries(*own.pairs_of(*index), *(column[index] for column in columns))
