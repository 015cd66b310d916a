"""A depth-first walk over the states that a greedy policy reaches.

It finds their strongly connected components (Tarjan, 1972), each after all those that it leads to,
so that each can be solved alone. Most are single states.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import larger, lookup
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.metrics.reachable import components
from jaxrl_tabular.metrics.reachable.workspace import (
    CANCELS,
    DONE,
    FREE,
    LOSES,
    UNSEEN,
    GreedyChain,
    Workspace,
    component_value,
)


class _Walk(Struct):
    space: Workspace
    state: Array
    edges: Array
    height: Array  # Of `space.waiting`
    budget: Array


def walk_from_start(chain: GreedyChain, space: Workspace, budget: int, skipped: Array) -> Workspace:
    """From guesses in `space.value` to values. One more state, the last, leads to the starts."""
    mdp, root, zero = chain.mdp, len(chain.q), jnp.int32(0)

    def add_start(state: Array, carry: tuple[Workspace, Array]) -> tuple[Workspace, Array]:
        space, edges = carry
        chance = lookup(mdp.start, chain.run, state)
        return space.put(edges, successor=state, weight=chance).put(state, low=UNSEEN), edges + (
            chance > 0
        )

    space, edges = lax.fori_loop(zero, jnp.int32(root), add_start, (space, zero))
    edges = jnp.where(skipped, 0, edges)
    space = space.put(root, first=0, cursor=0, end=edges, low=0, floor=0, parent=-1)
    space = space.put(root, pays=FREE, reward=0, stopping=0, scale=1)

    def step(walk: _Walk) -> _Walk:
        return lax.cond(
            lookup(walk.space.cursor, walk.state) < lookup(walk.space.end, walk.state),
            lambda walk: _follow_edge(chain, walk),
            lambda walk: _leave(chain, walk),
            walk,
        )

    walk = _Walk(
        space=space, state=jnp.int32(root), edges=edges, height=zero, budget=jnp.int64(budget)
    )
    return lax.while_loop(lambda walk: walk.state >= 0, step, walk).space


def _follow_edge(chain: GreedyChain, walk: _Walk) -> _Walk:
    """An edge to a new state is followed again on the way back."""
    edge = lookup(walk.space.cursor, walk.state)
    low = lookup(walk.space.low, successor := lookup(walk.space.successor, edge))

    def note(walk: _Walk) -> _Walk:
        """An edge out of the component becomes part of the reward."""
        space, state, outside = walk.space, walk.state, low == DONE
        weight = lookup(space.weight, edge)
        leaving = jnp.where(outside, weight, 0)
        earned = jnp.where(outside, weight * lookup(space.value, successor), 0)
        space = space.put(
            edge, successor=lax.select(outside, state, successor), weight=weight - leaving
        )
        return walk.replace(
            space=space.put(
                state,
                cursor=edge + 1,
                low=lax.min(lookup(space.low, state), low),
                reward=lookup(space.reward, state) + earned,
                stopping=lookup(space.stopping, state) + leaving,
            )
        )

    return lax.cond(low == UNSEEN, lambda walk: _enter(chain, walk, successor), note, walk)


def _enter(chain: GreedyChain, walk: _Walk, state: Array) -> _Walk:
    """List the outcomes of all the best actions. Staying in place only scales the others."""
    mdp = chain.mdp
    actions, outcomes = mdp.next_state.shape[2:]
    discount = lookup(mdp.discount, chain.run).astype(jnp.float64)

    def compare(action: Array, carry: Any) -> Any:
        best, first, last = carry
        action, value = action.astype(jnp.int32), lookup(chain.q, state, action)
        return (
            larger(value, best),
            jnp.where(value > best, action, first),
            jnp.where(value >= best, action, last),
        )

    def add_action(action: Array, carry: Any) -> Any:
        def add_outcome(outcome: Array, carry: Any) -> Any:
            space, edges, (reward, size, stopping, moving) = carry
            successor, chance, paid, ends = (
                lookup(array, chain.run, state, action, outcome)
                for array in (mdp.next_state, mdp.probability, mdp.reward, mdp.terminated)
            )
            chance = jnp.where(lookup(chain.q, state, action) == best, chance, 0).astype(
                jnp.float64
            )
            paid, onward = jnp.where(chance > 0, chance * paid, 0), jnp.where(ends, 0, discount)
            weight = jnp.where(successor == state, 0, chance * onward)
            sums = reward + paid, size + jnp.abs(paid), stopping + chance * (1 - onward)
            space = space.put(edges, successor=successor, weight=weight)
            return space, edges + (weight > 0), (*sums, moving + weight)

        return lax.fori_loop(0, outcomes, add_outcome, carry)

    nobody = jnp.array(-jnp.inf, chain.q.dtype), jnp.int32(0), jnp.int32(0)
    best, first, last = lax.fori_loop(0, actions, compare, nobody)
    nothing = walk.space, walk.edges, (jnp.float64(0),) * 4
    space, edges, (reward, size, stopping, moving) = lax.fori_loop(
        first, last + 1, add_action, nothing
    )
    pays = lax.select(jnp.abs(reward) > 1e-5 * size, LOSES, lax.select(size > 0, CANCELS, FREE))
    space = space.put(state, first=walk.edges, cursor=walk.edges, low=walk.edges, end=edges)
    space = space.put(state, reward=reward, stopping=stopping, scale=1 / (stopping + moving))
    space = space.put(state, parent=walk.state, floor=walk.height, pays=pays)
    return walk.replace(space=space, state=state, edges=edges)


def _leave(chain: GreedyChain, walk: _Walk) -> _Walk:
    space, state, height = walk.space, walk.state, walk.height
    whole, floor = (
        lookup(space.low, state) == lookup(space.first, state),
        lookup(space.floor, state),
    )

    def settle_alone(walk: _Walk) -> _Walk:
        space = walk.space
        value = component_value(
            space.kind(state), lookup(space.reward, state) * lookup(space.scale, state)
        )
        return walk.replace(space=space.put(state, value=value, low=DONE))

    def wait(walk: _Walk) -> _Walk:
        space = walk.space.put(height, waiting=state).put(state, place=height, left=1)
        return lax.cond(
            whole, settle, lambda same: same, walk.replace(space=space, height=height + 1)
        )

    def settle(walk: _Walk) -> _Walk:
        # The errors of the components along a path add up.
        tolerance = chain.tolerance * (walk.height - floor) / (2 * len(chain.q))
        members = components.Members(floor=floor, height=walk.height)
        space, budget = components.solve(walk.space, members, tolerance, walk.edges, walk.budget)
        return walk.replace(space=space, height=floor, budget=budget)

    back = walk.replace(state=lookup(space.parent, state))
    return lax.cond(whole & (height == floor), settle_alone, wait, back)
