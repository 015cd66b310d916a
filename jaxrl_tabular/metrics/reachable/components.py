"""The values in one strongly connected component, chain those of all that it leads to."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import lookup
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.metrics.reachable.workspace import DONE, FREE, OPEN, Workspace, component_value
from jaxrl_tabular.planning.methods.extrapolation import Trend

# Elimination suits grids, and passes suit the chains that mix fast, whose rows would fill up.
_MOST_TO_ELIMINATE_AT_ONCE, _MOST_PASSES = 64, 32


class Members(Struct):
    """The places in `space.waiting` from `floor` to below `height`."""

    floor: Array
    height: Array

    def visit(self, visit: Callable[..., Any], space: Workspace, carry: Any = None) -> Any:
        """`space, carry = visit(state, space, carry)` for each."""
        return lax.fori_loop(
            self.floor,
            self.height,
            lambda place, both: visit(lookup(both[0].waiting, place), *both),
            (space, carry),
        )


def solve(
    space: Workspace, members: Members, tolerance: Array, edges: Array, budget: Array
) -> tuple[Workspace, Array]:
    """Values are NaN if elimination needs more than `budget` operations, or runs out of edges."""
    space, kind = members.visit(
        lambda state, space, kind: (space, lax.max(kind, space.kind(state))), space, FREE
    )
    large = members.height - members.floor > _MOST_TO_ELIMINATE_AT_ONCE
    space, shift = _iterate(
        space, members, tolerance, jnp.where(large & (kind == OPEN), _MOST_PASSES, 0)
    )
    space, shift, budget = lax.cond(
        (kind == OPEN) & jnp.isnan(shift),
        lambda space: _eliminate(space, members, edges, budget),
        lambda space: (space, shift, budget),
        space,
    )

    def finish(state: Array, space: Workspace, _: None) -> tuple[Workspace, None]:
        value = lookup(space.value, state) + shift * lookup(space.left, state)
        return space.put(state, value=component_value(kind, value), low=DONE), None

    return members.visit(finish, space)[0], budget


def _iterate(
    space: Workspace, members: Members, tolerance: Array, passes: Array
) -> tuple[Workspace, Array]:
    """Back up in place. Gives the multiple of `left` that the values still lack, or NaN."""

    def back_up(state: Array, space: Workspace, trend: Trend) -> tuple[Workspace, Trend]:
        def add_edge(edge: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            successor, weight = lookup(space.successor, edge), lookup(space.weight, edge)
            value, left = lookup(space.value, successor), lookup(space.left, successor)
            return sums[0] + weight * value, sums[1] + weight * left

        sums = _over_edges(space, state, add_edge, (lookup(space.reward, state), np.float64(0)))
        value, left = (total * lookup(space.scale, state) for total in sums)
        before = lookup(space.value, state), lookup(space.left, state)
        return space.put(state, value=value, left=left), trend.including(before, (value, left))

    def one_pass(carry: Any) -> Any:
        space, trend = members.visit(back_up, carry[0], Trend.empty())
        close = trend.left * (trend.above + trend.below) / 2 <= tolerance
        return space, jnp.where(close, (trend.above - trend.below) / 2, jnp.nan), carry[2] - 1

    start = space, jnp.float64(np.nan), passes
    return lax.while_loop(lambda carry: jnp.isnan(carry[1]) & (carry[2] > 0), one_pass, start)[:2]


def _eliminate(
    space: Workspace, members: Members, edges: Array, budget: Array
) -> tuple[Workspace, Array, Array]:
    """Give each member new edges that lead only to later places, and then solve from the last.

    No weight is ever subtracted, so this is accurate however long episodes last.
    """

    def rewrite(carry: Any) -> Any:
        space, place, edges, budget = carry
        state = lookup(space.waiting, place)

        def spread(edge: Array, carry: Any) -> Any:
            space, lowest, highest = carry
            at = lookup(space.place, lookup(space.successor, edge))
            space = _added(space, at, lookup(space.weight, edge))
            return space, lax.min(lowest, at), lax.max(highest, at)

        def substitute(at: Array, carry: Any) -> Any:
            space, reward, stopping, highest, budget = carry
            earlier, weight = lookup(space.waiting, at), lookup(space.row, at)
            share, first = weight * lookup(space.scale, earlier), lookup(space.first, earlier)
            end = jnp.where(weight > 0, lookup(space.end, earlier), first)

            def pass_on(edge: Array, space: Workspace) -> Workspace:
                return _added(
                    space, lookup(space.successor, edge), share * lookup(space.weight, edge)
                )

            return (
                lax.fori_loop(first, end, pass_on, space.put(at, row=0)),
                reward + share * lookup(space.reward, earlier),
                stopping + share * lookup(space.stopping, earlier),
                lax.max(highest, jnp.where(end > first, lookup(space.successor, end - 1), highest)),
                budget - (end - first + 1),
            )

        def collect(at: Array, carry: Any) -> Any:
            space, end, total = carry
            weight = lookup(space.row, at)
            return (
                space.put(end, successor=at, weight=weight).put(at, row=0),
                end + (weight > 0),
                total + weight,
            )

        reward, stopping = lookup(space.reward, state), lookup(space.stopping, state)
        space, lowest, highest = _over_edges(space, state, spread, (space, place, place))
        space, reward, stopping, highest, budget = lax.fori_loop(
            lowest, place, substitute, (space, reward, stopping, highest, budget)
        )
        space, end, total = lax.fori_loop(
            place + 1, highest + 1, collect, (space.put(place, row=0), edges, stopping)
        )
        space = space.put(
            state, first=edges, end=end, reward=reward, stopping=stopping, scale=1 / total
        )
        return space, place + 1, end, jnp.where(end < len(space.successor), budget, -1)

    def solve_back(turn: Array, space: Workspace) -> Workspace:
        def add_edge(edge: Array, total: Array) -> Array:
            later = lookup(space.waiting, lookup(space.successor, edge))
            return total + lookup(space.weight, edge) * lookup(space.value, later)

        state = lookup(space.waiting, members.height - 1 - turn)
        total = _over_edges(space, state, add_edge, lookup(space.reward, state))
        return space.put(state, value=total * lookup(space.scale, state))

    space, _, _, budget = lax.while_loop(
        lambda carry: (carry[1] < members.height) & (carry[3] >= 0),
        rewrite,
        (space, members.floor, edges, budget),
    )
    space = lax.fori_loop(np.int32(0), members.height - members.floor, solve_back, space)
    return space, jnp.where(budget >= 0, np.float64(0), jnp.nan), budget


def _over_edges(space: Workspace, state: Array, visit: Callable[..., Any], carry: Any) -> Any:
    return lax.fori_loop(lookup(space.first, state), lookup(space.end, state), visit, carry)


def _added(space: Workspace, place: Array, weight: Array) -> Workspace:
    return space.put(place, row=lookup(space.row, place) + weight)
