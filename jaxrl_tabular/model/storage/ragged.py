"""Lists of any lengths, end to end: each column is flat, and memory grows with the outcomes."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import lookup, namespace
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.alias import integer_weights
from jaxrl_tabular.model.storage.lists import COLUMNS, Lists, Strides
from jaxrl_tabular.model.storage.protocol import Row

_BLOCK = 256  # A long list is summed in blocks, so that its roundings do not add up.


class SearchedDraws(Struct):
    """Draws by bisection, since alias tables of one size would be padded lists again."""

    ends: Array  # [S, A, 2] uint32: each pair's first outcome, and its last that can be drawn
    below: Array  # Per outcome, uint32: the weight of those before it in its list
    rows: Array
    longest: int = static()

    def draw(self, key: Array, state: Array, action: Array) -> Array:
        ends = lookup(self.ends, state, action)
        found, last = ends[..., 0], ends[..., 1]
        word = jax.random.bits(key, found.shape, jnp.uint32)
        for bit in reversed(range((self.longest - 1).bit_length())):
            further = jnp.minimum(found + np.uint32(1 << bit), last)
            found = jnp.where(lookup(self.below, further) <= word, further, found)
        return lookup(self.rows, found)


class Ragged(Lists):
    offsets: Any  # [S * A + 1]: where each pair's list begins
    pair: Any  # Per outcome: state * A + action
    num_actions: int = static()
    longest: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.offsets.shape[-1] - 1) // self.num_actions, self.num_actions, self.longest

    @property
    def _position(self) -> Array:
        return namespace(self.pair).arange(len(self.pair), dtype=np.int32) - self._own(self.offsets)

    def _own(self, per_pair: Any) -> Any:
        return namespace(per_pair, self.pair).take(per_pair, self.pair, mode="clip")

    @property
    def is_first(self) -> Array:
        return self._position == 0

    @property
    def strides(self) -> Strides:
        return Strides(width=0, offsets=self.offsets)

    def total(self, per_outcome: Any, dtype: Any = None) -> Any:
        if per_outcome.ndim > 1:
            return jax.vmap(Ragged.total)(self, per_outcome)
        if per_outcome.dtype == bool:
            return self._largest(per_outcome)
        if namespace(per_outcome, self.offsets) is np:
            return np.add.reduceat(per_outcome, self.offsets[:-1], dtype=dtype).reshape(
                self.shape[:2]
            )
        if self.longest > _BLOCK:
            block = jnp.arange(len(self.pair), dtype=np.int32) - self._position % _BLOCK
            per_outcome = jax.ops.segment_sum(per_outcome, block, len(block), True)
        sums = jax.ops.segment_sum(per_outcome, self.pair, len(self.offsets) - 1, True)
        return sums.reshape(self.shape[:2])

    def _largest(self, per_outcome: Any) -> Any:
        if namespace(per_outcome, self.offsets) is np:
            return np.maximum.reduceat(per_outcome, self.offsets[:-1]).reshape(self.shape[:2])
        largest = jax.ops.segment_max(per_outcome, self.pair, len(self.offsets) - 1, True)
        return largest.reshape(self.shape[:2])

    def spread(self, per_pair: Any) -> Any:
        return self._own(per_pair.reshape(-1))

    def pairs_of(self, *index: Any) -> tuple[Any, Any]:
        return np.divmod(self.pair[index], self.num_actions)

    def padded(self, column: str) -> Array:
        if self.pair.ndim > 1:
            return jax.vmap(lambda one: one.padded(column))(self)
        states, actions, longest = self.shape
        require_memory(
            16 * states * actions * longest,
            f"{column} as a padded array of shape {self.shape}",
            "mdp.replace takes rewards of shape [states, actions] too",
        )
        array = getattr(self, column)
        table = jnp.zeros((states * actions, longest), array.dtype)
        return table.at[self.pair, self._position].set(array).reshape(self.shape)

    def row(self, state: Array, action: Array, width: int) -> Row:
        pair = state * self.num_actions + action
        places = lookup(self.offsets, pair) + jnp.arange(width, dtype=jnp.int32)
        row = Row(*(lookup(getattr(self, name), places) for name in Row._fields))
        is_own = places < lookup(self.offsets, pair + 1)
        return row._replace(probability=jnp.where(is_own, row.probability, 0))

    def with_reward(self, reward: Any) -> Self:
        if reward.ndim == 2:
            return self.replace(reward=self.spread(reward))
        rows = namespace(reward, self.pair).reshape(reward, (-1, self.longest))
        return self.replace(reward=rows[self.pair, self._position])

    def arguments(self) -> dict[str, Any]:
        if checks.is_traced(self.offsets):
            return super().arguments()
        lengths = np.diff(np.asarray(self.offsets)).reshape(self.shape[:2])
        return {column: getattr(self, column) for column in COLUMNS} | {"lengths": lengths}

    def draws(self, rows: Array) -> SearchedDraws:
        xp, first = namespace(self), self.offsets[:-1]
        index = xp.arange(len(self.pair), dtype=np.int32)

        def running(terms: Array) -> Array:
            """Sums within each list. Those before it cancel, even where they have wrapped."""
            sums = xp.cumsum(terms, dtype=np.uint32)
            return sums - self._own((sums - terms)[first])

        def total(terms: Array) -> Array:
            return self._own(running(terms)[self.offsets[1:] - 1])

        def last_of(chosen: Array) -> Array:
            return self._largest(xp.where(chosen, index, -1))

        most = self.probability == self.spread(self._largest(self.probability))
        likeliest = index == self.spread(last_of(most))
        weight = integer_weights(self.probability, likeliest, running, total)
        ends = xp.stack([first.reshape(self.shape[:2]), last_of(likeliest | (weight > 0))], -1)
        return SearchedDraws(
            ends=ends.astype(np.uint32),
            below=running(weight) - weight,
            rows=rows,
            longest=self.longest,
        )
