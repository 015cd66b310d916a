"""Turns an undiscounted problem into one in which every policy worth following ends.

Two things stand in the way. Where a policy can idle for ever at no cost, the Bellman equation has
many solutions; so each such set of states becomes a tree of free choices among the ways out of it,
one of which is to stop for nothing. And where no policy can surely end or idle, the value is -inf,
provided that every loop there loses. Those states get a free stop too, and are solved apart, which
proves that or finds a loop that does not.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.planning import graph
from jaxrl_tabular.planning.outcomes import Outcomes


class Reduction(Struct):
    original: Outcomes
    model: Outcomes  # With two more actions, which lead down the trees or stop
    idle: Array  # [A, S]: the actions that stay in their set and pay nothing
    root: Array  # [S]: the state of `model` that has this state's value
    doomed: Array  # [S]

    @classmethod
    def of(cls, model: Outcomes, reward_error: Any) -> Self:
        """Below discount 1 nothing idles or is doomed. An uncertain reward does not count as 0."""
        count, undiscounted = model.legal.shape[1], model.discount == 1
        free = model.legal & model.pays_nothing & (reward_error == 0) & undiscounted
        idle, label = graph.end_components(model, free)
        idles = idle.any(axis=0)
        doomed = ~graph.can_surely_reach(model, idles | ~undiscounted)

        # Each set is a binary heap, laid over its members in order.
        members = jnp.argsort(label, stable=True).astype(jnp.int32)
        first, end = (jnp.searchsorted(label[members], label, side) for side in ("left", "right"))
        place = jnp.empty_like(members).at[members].set(jnp.arange(count, dtype=jnp.int32))
        below = (2 * place - first)[None] + jnp.array([[1], [2]], jnp.int32)
        children = jnp.where(below < end[None], members[jnp.minimum(below, count - 1)], count)
        root = members[first]

        escapes = doomed[None, None] & ~model.successors(doomed, False)
        next_state = jnp.where(escapes, count, model.successors(root, count))
        added = len(next_state), 2, count
        certain = jnp.zeros(added, model.reward.dtype).at[0].set(1)
        legal = model.legal & ~idle & (doomed[None] | ~model.risks(doomed))
        reduced = Outcomes.from_lists(
            count,
            next_state=jnp.concatenate([next_state, jnp.broadcast_to(children, added)], axis=1),
            probability=jnp.concatenate([model.probability, certain], axis=1),
            reward=jnp.concatenate([model.reward, 0 * certain], axis=1),
            legal=jnp.concatenate([legal, jnp.broadcast_to(idles | doomed, (2, count))]),
            discount=model.discount,
            roundoff=model.roundoff,
            roundings=model.roundings,
        )
        return cls(original=model, model=reduced, idle=idle, root=root, doomed=doomed)

    def values(self, reduced: Array) -> Array:
        return jnp.where(self.doomed, -jnp.inf, reduced[self.root])

    def policy(self, reduced: Array) -> tuple[Array, Array]:
        """A policy of the original problem that earns as much, and where it never ends."""
        original, states = self.original, jnp.arange(len(reduced), dtype=jnp.int32)
        descends = reduced >= len(self.idle)
        child = jnp.where(descends, self.model.under(reduced).next_state[0, 0], states)
        way_out = graph.until_stable(
            lambda at: jnp.where(at < len(states), child[at], at), self.root
        )
        leaves, stays = way_out == states, way_out == len(states)
        anything = original.greedy(self.idle.astype(original.reward.dtype))
        policy = graph.steer(original, self.idle, leaves, jnp.where(leaves, reduced, anything))
        return policy, stays | self.doomed
