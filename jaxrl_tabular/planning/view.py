"""Outcome lists that are read from the MDP's own arrays, so that a large model is never copied."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import pairwise_sum, unit_roundoff
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.model import Model, chosen
from jaxrl_tabular.planning.outcomes import Outcomes

_OUTCOMES_PER_BLOCK = 2**15  # What is computed from a block stays in the cache.
_BY_STATE = "next_state", "probability", "reward", "terminated", "legal"


class View(Model):
    mdp: MDP
    available: Array  # [A, S]

    @classmethod
    def of(cls, mdp: MDP, roundings: int = 1) -> Self:
        """Call it under jit."""

        def summary(block: Outcomes, part: MDP, _: Any) -> dict[str, Array]:
            return {name: getattr(block, name) for name in Model.PER_PAIR} | {
                "available": part.available.T
            }

        return cls(
            mdp=mdp,
            **_by_blocks(mdp, roundings, summary),
            discount=mdp.discount,
            outcomes=mdp.next_state.shape[2],
            roundoff=unit_roundoff(mdp.probability),
            roundings=roundings,
        )

    def ahead(self, values: Array) -> Array:
        def term(next_state: Array, probability: Array, terminated: Array) -> Array:
            reached = values.at[next_state].get(mode="clip", wrap_negative_indices=False)
            return probability * jnp.where(terminated, 0, reached)

        lists = self.mdp.next_state, self.mdp.probability, self.mdp.terminated
        if self.outcomes <= 8:  # XLA makes this one loop, with nothing stored in between.
            total = pairwise_sum(
                [term(*(x[..., k] for x in lists)) for k in range(self.outcomes)]
            ).T
        else:
            total = pairwise_sum(term(*lists).T)
        return jnp.where(self.available, total, 0)

    def under(self, actions: Array) -> Self:
        pair = jnp.arange(len(actions), dtype=jnp.int32) * self.mdp.num_actions + actions

        def pick(array: Array) -> Array:
            rows = array.reshape(-1, *array.shape[2:])
            return rows.at[pair].get(mode="promise_in_bounds", wrap_negative_indices=False)[:, None]

        return self.replace(
            mdp=self.mdp.with_arrays(**{name: pick(getattr(self.mdp, name)) for name in _BY_STATE}),
            **{
                name: chosen(getattr(self, name), actions)[None]
                for name in (*self.PER_PAIR, "available")
            },
        )

    def advantage(self, values: Array) -> tuple[Array, Array]:
        def of_block(
            block: Outcomes, _: MDP, rows: Callable[[Array], Array]
        ) -> tuple[Array, Array]:
            return block.advantage(values, rows(values))

        return _by_blocks(self.mdp, self.roundings, of_block)


def _by_blocks(mdp: MDP, roundings: int, compute: Callable[..., Any]) -> Any:
    """[A, S] arrays, put together from those that `compute` gives for blocks of states."""
    states = mdp.num_states
    size = min(states, max(_OUTCOMES_PER_BLOCK // mdp.next_state[0].size, 16))

    def block_at(first: Any) -> Any:
        def rows(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, first, size)

        part = mdp.with_arrays(**{name: rows(getattr(mdp, name)) for name in _BY_STATE})
        return compute(Outcomes.of(part, roundings), part, rows)

    if size == states:
        return block_at(0)

    def fill(number: Array, whole: Any) -> Any:
        first = number * size  # The last block is moved back to fit, when read and when written.
        return jax.tree.map(
            lambda w, x: lax.dynamic_update_slice_in_dim(w, x, first, 1), whole, block_at(first)
        )

    empty = jax.tree.map(
        lambda x: jnp.empty((len(x), states), x.dtype), jax.eval_shape(block_at, 0)
    )
    return lax.fori_loop(0, -(-states // size), fill, empty)
