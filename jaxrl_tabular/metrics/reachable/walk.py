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
    Given,
    Room,
    fated,
)


class _Walk(Struct):
    room: Room
    state: Array
    edges: Array
    height: Array  # Of `room.waiting`
    budget: Array


def walk_from_start(given: Given, room: Room, budget: int, skipped: Array) -> Room:
    """From guesses in `room.value` to values. One more state, the last, leads to the starts."""
    mdp, root, zero = given.mdp, len(given.q), jnp.int32(0)

    def add_start(state: Array, carry: tuple[Room, Array]) -> tuple[Room, Array]:
        room, edges = carry
        chance = lookup(mdp.start, given.run, state)
        return room.put(edges, target=state, weight=chance).put(state, low=UNSEEN), edges + (
            chance > 0
        )

    room, edges = lax.fori_loop(zero, jnp.int32(root), add_start, (room, zero))
    edges = jnp.where(skipped, 0, edges)
    room = room.put(root, first=0, cursor=0, end=edges, low=0, floor=0, parent=-1)
    room = room.put(root, pays=FREE, reward=0, stopping=0, scale=1)

    def step(walk: _Walk) -> _Walk:
        return lax.cond(
            lookup(walk.room.cursor, walk.state) < lookup(walk.room.end, walk.state),
            lambda walk: _follow_edge(given, walk),
            lambda walk: _leave(given, walk),
            walk,
        )

    walk = _Walk(
        room=room, state=jnp.int32(root), edges=edges, height=zero, budget=jnp.int64(budget)
    )
    return lax.while_loop(lambda walk: walk.state >= 0, step, walk).room


def _follow_edge(given: Given, walk: _Walk) -> _Walk:
    """An edge to a new state is followed again on the way back."""
    edge = lookup(walk.room.cursor, walk.state)
    low = lookup(walk.room.low, target := lookup(walk.room.target, edge))

    def note(walk: _Walk) -> _Walk:
        """An edge out of the component becomes part of the reward."""
        room, state, outside = walk.room, walk.state, low == DONE
        weight = lookup(room.weight, edge)
        leaving = jnp.where(outside, weight, 0)
        earned = jnp.where(outside, weight * lookup(room.value, target), 0)
        room = room.put(edge, target=lax.select(outside, state, target), weight=weight - leaving)
        return walk.replace(
            room=room.put(
                state,
                cursor=edge + 1,
                low=lax.min(lookup(room.low, state), low),
                reward=lookup(room.reward, state) + earned,
                stopping=lookup(room.stopping, state) + leaving,
            )
        )

    return lax.cond(low == UNSEEN, lambda walk: _enter(given, walk, target), note, walk)


def _enter(given: Given, walk: _Walk, state: Array) -> _Walk:
    """List the outcomes of all the best actions. Staying in place only scales the others."""
    mdp = given.mdp
    actions, outcomes = mdp.next_state.shape[2:]
    discount = lookup(mdp.discount, given.run).astype(jnp.float64)

    def compare(action: Array, carry: Any) -> Any:
        best, first, last = carry
        action, value = action.astype(jnp.int32), lookup(given.q, state, action)
        return (
            larger(value, best),
            jnp.where(value > best, action, first),
            jnp.where(value >= best, action, last),
        )

    def add_action(action: Array, carry: Any) -> Any:
        def add_outcome(outcome: Array, carry: Any) -> Any:
            room, edges, (reward, size, stopping, moving) = carry
            target, chance, paid, ends = (
                lookup(array, given.run, state, action, outcome)
                for array in (mdp.next_state, mdp.probability, mdp.reward, mdp.terminated)
            )
            chance = jnp.where(lookup(given.q, state, action) == best, chance, 0).astype(
                jnp.float64
            )
            paid, onward = jnp.where(chance > 0, chance * paid, 0), jnp.where(ends, 0, discount)
            weight = jnp.where(target == state, 0, chance * onward)
            sums = reward + paid, size + jnp.abs(paid), stopping + chance * (1 - onward)
            room = room.put(edges, target=target, weight=weight)
            return room, edges + (weight > 0), (*sums, moving + weight)

        return lax.fori_loop(0, outcomes, add_outcome, carry)

    nobody = jnp.array(-jnp.inf, given.q.dtype), jnp.int32(0), jnp.int32(0)
    best, first, last = lax.fori_loop(0, actions, compare, nobody)
    nothing = walk.room, walk.edges, (jnp.float64(0),) * 4
    room, edges, (reward, size, stopping, moving) = lax.fori_loop(
        first, last + 1, add_action, nothing
    )
    pays = lax.select(jnp.abs(reward) > 1e-5 * size, LOSES, lax.select(size > 0, CANCELS, FREE))
    room = room.put(state, first=walk.edges, cursor=walk.edges, low=walk.edges, end=edges)
    room = room.put(state, reward=reward, stopping=stopping, scale=1 / (stopping + moving))
    room = room.put(state, parent=walk.state, floor=walk.height, pays=pays)
    return walk.replace(room=room, state=state, edges=edges)


def _leave(given: Given, walk: _Walk) -> _Walk:
    room, state, height = walk.room, walk.state, walk.height
    whole, floor = lookup(room.low, state) == lookup(room.first, state), lookup(room.floor, state)

    def settle_alone(walk: _Walk) -> _Walk:
        room = walk.room
        value = fated(room.fate(state), lookup(room.reward, state) * lookup(room.scale, state))
        return walk.replace(room=room.put(state, value=value, low=DONE))

    def wait(walk: _Walk) -> _Walk:
        room = walk.room.put(height, waiting=state).put(state, place=height, left=1)
        return lax.cond(
            whole, settle, lambda same: same, walk.replace(room=room, height=height + 1)
        )

    def settle(walk: _Walk) -> _Walk:
        # The errors of the components along a path add up.
        tolerance = given.tolerance * (walk.height - floor) / (2 * len(given.q))
        members = components.Members(floor=floor, height=walk.height)
        room, budget = components.solve(walk.room, members, tolerance, walk.edges, walk.budget)
        return walk.replace(room=room, height=floor, budget=budget)

    back = walk.replace(state=lookup(room.parent, state))
    return lax.cond(whole & (height == floor), settle_alone, wait, back)
