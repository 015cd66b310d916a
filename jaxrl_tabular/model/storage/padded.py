"""Lists of one length: each column is [S, A, K]."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import along_last, lookup, namespace
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.alias import Categorical, alias_columns
from jaxrl_tabular.model.storage.lists import Lists, Strides
from jaxrl_tabular.model.storage.protocol import Row


class AliasDraws(Struct):
    choice: Categorical  # [S, A], over the K outcomes
    rows: Array

    def draw(self, key: Array, state: Array, action: Array) -> Array:
        return lookup(self.rows, state, action, self.choice.sample(key, state, action))

    def carrying(self, table: Array) -> Self:
        """With its pair's entry of an [S, A] table as the third and fourth word of each row."""
        xp = checks.namespace_for((self.rows, table))
        words = xp.broadcast_to(xp.asarray(table)[:, :, None, None], self.rows.shape)
        return self.replace(rows=xp.concatenate([self.rows, words], axis=-1))


class Padded(Lists):
    @property
    def shape(self) -> tuple[int, ...]:
        return self.probability.shape[-3:]

    @property
    def is_first(self) -> Array:
        return namespace(self).arange(self.shape[2])[None, None] == 0

    @property
    def strides(self) -> Strides:
        return Strides(width=self.shape[2])

    def total(self, per_outcome: Any, dtype: Any = None) -> Any:
        if per_outcome.dtype == bool:
            return per_outcome.any(axis=-1)
        if isinstance(per_outcome, np.ndarray):
            return per_outcome.sum(axis=-1, dtype=dtype)
        return along_last(jnp.add, per_outcome)

    def spread(self, per_pair: Any) -> Any:
        return per_pair[..., None]

    def pairs_of(self, *index: Any) -> tuple[Any, Any]:
        return index[0], index[1]

    def padded(self, column: str) -> Array:
        array, shape = getattr(self, column), self.probability.shape
        return array if array.shape == shape else namespace(array).broadcast_to(array, shape)

    def row(self, state: Array, action: Array, width: int) -> Row:
        columns = (lookup(getattr(self, name), state, action) for name in Row._fields)
        return Row(*(jnp.broadcast_to(x, self.shape[2:]) for x in columns))

    def with_reward(self, reward: Any) -> Self:
        xp = jnp if isinstance(reward, Array) else np
        return self.replace(reward=xp.broadcast_to(reward.reshape(*self.shape[:2], -1), self.shape))

    def under(self, actions: Array) -> Self:
        """It keeps one action, so a product with it does no work for the others."""
        states = jnp.arange(len(actions))
        return jax.tree.map(
            lambda x: lookup(x, states, actions)[:, None] if x.shape[1] > 1 else x, self
        )

    def draws(self, rows: Array) -> AliasDraws:
        return AliasDraws(choice=Categorical(columns=alias_columns(self.probability)), rows=rows)
