"""The values in one strongly connected component, given those of all that it leads to."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import lookup
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.metrics.reachable.workspace import DONE, FREE, OPEN, Room, fated
from jaxrl_tabular.planning.methods.extrapolation import Trend

# Elimination suits grids, and sweeps suit the chains that mix fast, whose rows would fill up.
_MOST_TO_ELIMINATE_AT_ONCE, _MOST_SWEEPS = 64, 32


class Members(Struct):
    """The places in `room.waiting` from `floor` to below `height`."""

    floor: Array
    height: Array

    def visit(self, visit: Callable[..., Any], room: Room, carry: Any = None) -> Any:
        """`room, carry = visit(state, room, carry)` for each."""
        return lax.fori_loop(
            self.floor,
            self.height,
            lambda place, both: visit(lookup(both[0].waiting, place), *both),
            (room, carry),
        )


def solve(
    room: Room, members: Members, tolerance: Array, edges: Array, budget: Array
) -> tuple[Room, Array]:
    """Values are NaN if elimination needs more than `budget` operations, or runs out of edges."""
    room, fate = members.visit(
        lambda state, room, fate: (room, lax.max(fate, room.fate(state))), room, FREE
    )
    large = members.height - members.floor > _MOST_TO_ELIMINATE_AT_ONCE
    room, shift = _sweep(
        room, members, tolerance, jnp.where(large & (fate == OPEN), _MOST_SWEEPS, 0)
    )
    room, shift, budget = lax.cond(
        (fate == OPEN) & jnp.isnan(shift),
        lambda room: _eliminate(room, members, edges, budget),
        lambda room: (room, shift, budget),
        room,
    )

    def finish(state: Array, room: Room, _: None) -> tuple[Room, None]:
        value = lookup(room.value, state) + shift * lookup(room.left, state)
        return room.put(state, value=fated(fate, value), low=DONE), None

    return members.visit(finish, room)[0], budget


def _sweep(room: Room, members: Members, tolerance: Array, sweeps: Array) -> tuple[Room, Array]:
    """Sweep in place. Gives the multiple of `left` that the values still lack, or NaN."""

    def back_up(state: Array, room: Room, trend: Trend) -> tuple[Room, Trend]:
        def add_edge(edge: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            target, weight = lookup(room.target, edge), lookup(room.weight, edge)
            value, left = lookup(room.value, target), lookup(room.left, target)
            return sums[0] + weight * value, sums[1] + weight * left

        sums = _over_edges(room, state, add_edge, (lookup(room.reward, state), np.float64(0)))
        value, left = (total * lookup(room.scale, state) for total in sums)
        before = lookup(room.value, state), lookup(room.left, state)
        return room.put(state, value=value, left=left), trend.including(before, (value, left))

    def sweep(carry: Any) -> Any:
        room, trend = members.visit(back_up, carry[0], Trend.empty())
        close = trend.left * (trend.above + trend.below) / 2 <= tolerance
        return room, jnp.where(close, (trend.above - trend.below) / 2, jnp.nan), carry[2] - 1

    start = room, jnp.float64(np.nan), sweeps
    return lax.while_loop(lambda carry: jnp.isnan(carry[1]) & (carry[2] > 0), sweep, start)[:2]


def _eliminate(
    room: Room, members: Members, edges: Array, budget: Array
) -> tuple[Room, Array, Array]:
    """Give each member new edges that lead only to later places, and then solve from the last.

    No weight is ever subtracted, so this is accurate however long episodes last.
    """

    def rewrite(carry: Any) -> Any:
        room, place, edges, budget = carry
        state = lookup(room.waiting, place)

        def spread(edge: Array, carry: Any) -> Any:
            room, lowest, highest = carry
            at = lookup(room.place, lookup(room.target, edge))
            room = _added(room, at, lookup(room.weight, edge))
            return room, lax.min(lowest, at), lax.max(highest, at)

        def substitute(at: Array, carry: Any) -> Any:
            room, reward, stopping, highest, budget = carry
            earlier, weight = lookup(room.waiting, at), lookup(room.row, at)
            share, first = weight * lookup(room.scale, earlier), lookup(room.first, earlier)
            end = jnp.where(weight > 0, lookup(room.end, earlier), first)

            def pass_on(edge: Array, room: Room) -> Room:
                return _added(room, lookup(room.target, edge), share * lookup(room.weight, edge))

            return (
                lax.fori_loop(first, end, pass_on, room.put(at, row=0)),
                reward + share * lookup(room.reward, earlier),
                stopping + share * lookup(room.stopping, earlier),
                lax.max(highest, jnp.where(end > first, lookup(room.target, end - 1), highest)),
                budget - (end - first + 1),
            )

        def collect(at: Array, carry: Any) -> Any:
            room, end, total = carry
            weight = lookup(room.row, at)
            return (
                room.put(end, target=at, weight=weight).put(at, row=0),
                end + (weight > 0),
                total + weight,
            )

        reward, stopping = lookup(room.reward, state), lookup(room.stopping, state)
        room, lowest, highest = _over_edges(room, state, spread, (room, place, place))
        room, reward, stopping, highest, budget = lax.fori_loop(
            lowest, place, substitute, (room, reward, stopping, highest, budget)
        )
        room, end, total = lax.fori_loop(
            place + 1, highest + 1, collect, (room.put(place, row=0), edges, stopping)
        )
        room = room.put(
            state, first=edges, end=end, reward=reward, stopping=stopping, scale=1 / total
        )
        return room, place + 1, end, jnp.where(end < len(room.target), budget, -1)

    def solve_back(turn: Array, room: Room) -> Room:
        def add_edge(edge: Array, total: Array) -> Array:
            later = lookup(room.waiting, lookup(room.target, edge))
            return total + lookup(room.weight, edge) * lookup(room.value, later)

        state = lookup(room.waiting, members.height - 1 - turn)
        total = _over_edges(room, state, add_edge, lookup(room.reward, state))
        return room.put(state, value=total * lookup(room.scale, state))

    room, _, _, budget = lax.while_loop(
        lambda carry: (carry[1] < members.height) & (carry[3] >= 0),
        rewrite,
        (room, members.floor, edges, budget),
    )
    room = lax.fori_loop(np.int32(0), members.height - members.floor, solve_back, room)
    return room, jnp.where(budget >= 0, np.float64(0), jnp.nan), budget


def _over_edges(room: Room, state: Array, visit: Callable[..., Any], carry: Any) -> Any:
    return lax.fori_loop(lookup(room.first, state), lookup(room.end, state), visit, carry)


def _added(room: Room, place: Array, weight: Array) -> Room:
    return room.put(place, row=lookup(room.row, place) + weight)
