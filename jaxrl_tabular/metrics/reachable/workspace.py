"""The arrays that the walk reads, and those that it works in."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import lookup, stored
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP

UNSEEN, DONE = np.int32(-1), np.int32(2**31 - 1)

# What a state shows of its component, in which the last of these counts. A finite optimum proves
# that a component with no way out either pays nothing or loses.
FREE, CANCELS, LOSES, OPEN, DOOMED = np.arange(5, dtype=np.int32)


class GreedyChain(Struct):
    mdp: MDP  # With an axis of runs in front, of length 1 if they share it
    run: Array
    q: Array  # [S, A], with -inf for the actions that are not available
    tolerance: Array


class Workspace(Struct):
    """The chain so far. A state is worth `scale * (reward + sum of weight * successor's value)`."""

    successor: Array  # Of each edge
    weight: Array
    first: Array  # A state's first edge, which also says how early it was found
    end: Array
    reward: Array
    stopping: Array  # The weight that ends, or that leaves the component
    scale: Array
    value: Array

    cursor: Array  # The edge that the walk takes next
    parent: Array
    low: Array  # The least `first` that the state is known to reach, or UNSEEN, or DONE
    pays: Array  # FREE, CANCELS or LOSES
    waiting: Array  # A stack of the states that the walk has left, until their component is whole
    floor: Array  # Its height when the state was found
    place: Array  # And when it was left

    left: Array  # The share of the value that still rests on its guess
    row: Array  # The weights of the state being eliminated, by place; otherwise 0

    @classmethod
    def types(cls, states: int, edges: Any) -> Self:
        def array(dtype: type, count: int = states) -> Any:
            return jax.ShapeDtypeStruct(
                (max(count, 64),), dtype
            )  # Else it would go into registers.

        whole = "first", "end", "cursor", "parent", "low", "pays", "waiting", "floor", "place"
        real = "reward", "stopping", "scale", "value", "left", "row"
        return cls(
            successor=array(np.int32, int(edges)),
            weight=array(np.float64, int(edges)),
            **dict.fromkeys(whole, array(np.int32)),
            **dict.fromkeys(real, array(np.float64)),
        )

    def kind(self, state: Array) -> Array:
        inside = lax.select(lookup(self.stopping, state) > 0, OPEN, lookup(self.pays, state))
        return lax.select(lookup(self.reward, state) == -jnp.inf, DOOMED, inside)

    def put(self, index: Any, **entries: Any) -> Self:
        return self.replace(
            **{name: stored(vars(self)[name], x, index) for name, x in entries.items()}
        )


def component_value(kind: Array, solved: Array) -> Array:
    """The value of a state whose component has this kind."""
    closed = jnp.where(kind == FREE, 0, jnp.where(kind == CANCELS, jnp.nan, -jnp.inf))
    return jnp.where(kind == OPEN, solved, closed)
