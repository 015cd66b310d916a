"""Outcomes that are all in memory. It works on NumPy's arrays and on JAX's."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.numerics import float_type, lookup, namespace
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.model.storage.protocol import Draws, Storage, packed

COLUMNS = "next_state", "probability", "reward", "terminated"
BYTES_TO_LIST = 48  # An outcome's columns, and a planner's work on them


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


class Lists(Storage):
    """The four columns are *per outcome*: arrays that broadcast against one another."""

    next_state: Any
    probability: Any
    reward: Any
    terminated: Any

    is_stored: ClassVar[bool] = True
    is_listed: ClassVar[bool] = True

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
    def with_reward(self, reward: Any) -> "Lists":
        """With these [S, A] or [S, A, K] rewards."""

    @abstractmethod
    def draws(self, rows: Array) -> Draws:
        """A table that draws in a compiled loop from `rows`, which are [per outcome, width]."""

    def listed(self) -> Self:
        return self

    def available(self, legal: Any) -> Any:
        ruled_out = self.reward == -np.inf
        if isinstance(ruled_out, np.ndarray) and not ruled_out.any():
            return legal
        # If all of a pair's rewards are -inf, its probabilities may be anything.
        return legal & self.total(~ruled_out) & ~self.total((self.probability > 0) & ruled_out)

    def is_valid(self, available: Array, terminal: Array) -> Array:
        used, possible = self.spread(available), self.probability > 0
        inside = (self.next_state >= 0) & (self.next_state < len(terminal))
        goes_on_in_terminal = lookup(terminal, self.next_state) & ~self.terminated
        is_sound = inside & jnp.isfinite(self.reward) & ~goes_on_in_terminal
        faulty = used & (~(self.probability >= 0) | possible & ~is_sound)
        is_whole = sums_to_one(self.total(self.probability), self.shape[2])
        return ~faulty.any() & (is_whole | ~available).all()

    def extent(self, available: Any) -> tuple[Any, Any]:
        xp, possible = namespace(self, available), self.spread(available) & (self.probability > 0)
        least = xp.where(possible, self.reward, np.inf).min()
        greatest = xp.where(possible, self.reward, -np.inf).max()
        return xp.stack([least, greatest]), (possible & self.terminated).any()

    def drawn(self, available: Any, refused: Any, successors: int | None = None) -> Draws:
        xp, used = namespace(self, available, refused), self.spread(available)
        probability = xp.where(used, self.probability, self.is_first).astype(float_type())
        reward = xp.where(probability > 0, self.reward, 0)
        instead = self.spread(xp.broadcast_to(refused[:, None], available.shape))
        reward = xp.where(used, reward, instead).astype(float_type())
        next_state = xp.clip(self.next_state, 0, (successors or len(available)) - 1)
        rows = packed(next_state, self.terminated | ~used, reward)
        return self.replace(probability=probability).draws(rows)

    def arguments(self) -> dict[str, Any]:
        return {column: self.padded(column) for column in COLUMNS}

    def onward(self, used: Array) -> Self:
        goes_on = self.spread(used) & ~self.terminated
        return self.replace(probability=jnp.where(goes_on, self.probability, 0))

    def mean_reward(self, used: Array) -> Array:
        """Padding may hold anything."""
        probability = jnp.where(self.spread(used), self.probability, 0)
        counts = (probability > 0) | jnp.isfinite(self.reward)
        return self.total(probability * jnp.where(counts, self.reward, 0))

    def ahead(self, values: Array) -> Array:
        reached = values.at[self.next_state].get(mode="clip", wrap_negative_indices=False)
        return self.total(self.probability * reached)

    def weighted(self, weights: Array) -> Self:
        """With each probability times its pair's entry of [S, A] `weights`."""
        return self.replace(probability=self.probability * self.spread(weights))

    def under(self, actions: Array) -> Self:
        """Such that only the pairs of these [S] actions count in a sum over a state's actions."""
        taken = actions[:, None] == jnp.arange(self.shape[1], dtype=actions.dtype)[None]
        return self.weighted(taken)

    def owners(self) -> Array:
        """Per outcome, the state that it leaves."""
        states = jnp.arange(self.shape[0], dtype=jnp.int32)[:, None]
        return self.spread(jnp.broadcast_to(states, self.shape[:2]))

    def summed_by_state(self) -> Array:
        """[S, S]: the probabilities from each state to each, over all actions."""
        empty = jnp.zeros(self.shape[:1] * 2, self.probability.dtype)
        return empty.at[self.owners(), self.next_state].add(self.probability, mode="drop")

    def entries(self, used: Any) -> Entries:
        """The possible outcomes of the [S, A] pairs that are `used`."""
        own = jax.tree.map(np.asarray, self)
        index = np.nonzero(own.spread(np.asarray(used)) & (own.probability > 0))
        columns = (np.broadcast_to(getattr(own, x), own.probability.shape) for x in COLUMNS)
        return Entries(*own.pairs_of(*index), *(column[index] for column in columns))
