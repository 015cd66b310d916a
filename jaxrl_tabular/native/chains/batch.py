"""The chains of a batch, in lanes. They are laid over the union of their edges, and eliminated.

All else that the planners do is the same source for a batch and for one model.
"""

import math
from dataclasses import replace
from typing import Any

from jaxrl_tabular.compiler.routines import (
    Floats,
    Lanes,
    Record,
    anywhere,
    copied,
    filled,
    ints,
    lanes,
    spend,
    together,
    usual,
)
from jaxrl_tabular.native.chains.chain import Chain, empty_chain
from jaxrl_tabular.native.chains.elimination import (
    Factors,
    as_numbered,
    eliminate,
    eliminate_matrix,
    matrix_factors,
    room_for_factors,
    substitute,
)
from jaxrl_tabular.native.chains.ordering import Ordering, dense_work, ordered
from jaxrl_tabular.native.chains.rows import Rows

MOST_STATES = 256  # A row is searched for its edges, so the work grows with their square.
LARGEST_MATRIX = 64  # In states. Up to it, ordering the edges costs more than it saves.
_LARGEST_BLOCK = 128  # With more fill-in than so many states have, iterating alone is quicker.
_MOST_EDGES = 16  # For each state of a larger chain. With more, it is sure to fill in.
_DENSE_SHARE = 8  # One edge in so many leaves an ordering nothing to gain.


def union_chain(rows: Rows, weights: Floats) -> Chain:
    """Only its weights are set: as a matrix if it is small, and otherwise with their edges."""
    size, end = rows.states, 0
    chain, sums = together(_room, size)
    for state in range(size):
        row = chain.weight[state * size :] if size <= LARGEST_MATRIX else sums
        together(filled, row, size, 0.0)  # An ending goes one beyond, and is never read.
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if weights[pair] > 0:
                rows.push(pair, rows.discount * weights[pair] / rows.total(pair), row)
        if size > LARGEST_MATRIX:
            end = together(_list_edges, chain, state, end, sums)
            usual(size <= _LARGEST_BLOCK or end <= size + _MOST_EDGES * state)
    spend(rows.work + size * size)
    return chain


def _room(size: int) -> tuple[Chain, Lanes]:
    chain = empty_chain(size, 0)
    edges = size * size + 1
    return replace(chain, target=ints(edges), weight=lanes(edges), leak=lanes(size)), lanes(
        size + 1
    )


def _list_edges(chain: Chain, state: int, begin: int, sums: Lanes) -> int:
    """Gives their end."""
    end = begin
    for other in range(chain.size):
        if anywhere(sums[other] > 0) and other != state:
            chain.target[end], chain.weight[end] = other, sums[other]
            end += 1
    chain.begin[state], chain.end[state] = begin, end
    return end


class Eliminated(Record):
    """It stands in for a `Solver`."""

    factors: Factors
    exact: bool


def eliminated(chain: Chain) -> Eliminated:
    """It uses the chain up. One with a closed class, which has a pivot of 0, leaves the batch."""
    if chain.size <= LARGEST_MATRIX:
        factors = together(eliminate_matrix, chain)
    else:
        ordering = together(_ordered, chain)
        usual(ordering.sparse >= 0)
        factors = together(eliminate, chain, together(room_for_factors, chain, ordering))
    largest = 0.0
    for i in range(chain.size):
        largest = max(largest, factors.inverse[i])
    usual(largest < math.inf)
    return Eliminated(factors=factors, exact=True)


def _ordered(chain: Chain) -> Ordering:
    if chain.size <= _LARGEST_BLOCK and _DENSE_SHARE * chain.edges() > chain.size * chain.size:
        return as_numbered(chain.size)
    return ordered(chain, dense_work(_LARGEST_BLOCK))


def solve_in_lanes(solver: Any, b: Floats, x: Floats, transpose: bool) -> bool:
    substitute(solver.factors, b, x, transpose)
    return True


def keep(solver: Any, kept: Floats) -> None:
    """The inverse pivots of a chain that was a matrix, and then that matrix."""
    size = solver.factors.size
    copied(kept, size, solver.factors.inverse)
    copied(kept[size:], size * size, solver.factors.block)


def from_kept(size: int, kept: Floats) -> Eliminated:
    return Eliminated(factors=together(matrix_factors, size, kept, kept[size:]), exact=True)
