"""A model as scoring has read and ordered it, in one array that serves every log point.

The moves of all greedy policies are among those of the uniform one, so the ordering of its chain
serves them all. The array's length depends on the model's shapes alone, as a compiled program does.
"""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    copied,
    filled,
    floats,
    floats_in,
    lanes,
)
from jaxrl_tabular.native.chains.chain import Chain, geometry
from jaxrl_tabular.native.chains.elimination import Factors, Triangle, room_for_factors
from jaxrl_tabular.native.chains.ordering import ordered
from jaxrl_tabular.native.chains.reading import Table, read, unread
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.scoring.criteria import Criterion
from jaxrl_tabular.native.scoring.elimination import MOST_SWEEPS, LaneChains
from jaxrl_tabular.native.scoring.runs import Reached, discounted_shares, reached_by

_SWEEPS_IF_EASY = 16  # A policy's own chain is soon solved if it mixes fast or is deterministic.
_MOST_FILL = 2**24  # In lanes, its factors take 2 GB.
_HEADER = 6
_IS_VALID, _CAN_END, _SIZE, _EDGES, _SPARSE, _FILL = range(_HEADER)


def room_for_layout(states: int, actions: int, outcomes: int) -> tuple[int, int]:
    """The words that it may take, and the fill-in that those allow.

    A state that is eliminated with d neighbours costs d^2 / 3, which bounds the sum of the d.
    """
    edges = min(outcomes, states * states)
    affordable = math.isqrt(3 * MOST_SWEEPS * states * (edges + 3 * states))
    fill = min(affordable, states * states // 2, _MOST_FILL)
    words = _HEADER + 8 * states * actions + outcomes + 8 * (states + 1) + edges + 2 * fill
    return words + words % 2, fill


class Pattern(Record):
    """The uniform policy's chain on the `size` states that it reaches, and its factors' entries."""

    size: int
    sparse: int
    members: Ints
    begin: Ints
    end: Ints
    target: Ints
    order: Ints
    place: Ints
    alike: Ints
    lower_first: Ints
    lower_column: Ints
    upper_first: Ints
    upper_column: Ints

    def lane_chains(self) -> LaneChains:
        size, sparse, fill = self.size, self.sparse, self.upper_first[self.sparse]
        leak = lanes(size)
        chain = Chain(
            size=size,
            begin=self.begin,
            end=self.end,
            target=self.target,
            weight=lanes(self.end[size - 1]),
            leak=leak,
            diagonal=leak,
        )
        factors = Factors(
            size=size,
            sparse=sparse,
            order=self.order,
            place=self.place,
            alike=self.alike,
            inverse=lanes(size),
            lower=Triangle(first=self.lower_first, column=self.lower_column, value=lanes(fill)),
            upper=Triangle(first=self.upper_first, column=self.upper_column, value=lanes(fill)),
            block=lanes((size - sparse) * (size - sparse)),
        )
        return LaneChains(chain=chain, reward=lanes(size), factors=factors)


class Layout(Record):
    rows: Rows  # Only their outcomes, mean rewards and endings are kept.
    shares: Floats  # Each pair's discount over its total
    pattern: Pattern  # Its size is 0 unless elimination is cheap.


class _Words(Record):
    words: Ints
    used: int

    def take(self, count: int) -> Ints:
        self.used += count
        return self.words[self.used - count :]


def layout_in(words: Ints, table: Table) -> Layout:
    """Views of the words, by the sizes in their header."""
    rest, pairs = _Words(words=words, used=_HEADER), table.states * table.actions
    numbers, rows = floats_in(rest.take(6 * pairs)), unread(table)
    rows = replace(
        rows,
        reward=numbers,
        ending=numbers[pairs:],
        begin=rest.take(pairs),
        end=rest.take(pairs),
        successor=rest.take(rows.outcomes),
        valid=words[_IS_VALID] > 0,
        can_end=words[_CAN_END] > 0,
    )
    size, sparse, fill = words[_SIZE], words[_SPARSE], words[_FILL]
    pattern = Pattern(
        size=size,
        sparse=sparse,
        members=rest.take(size),
        begin=rest.take(size),
        end=rest.take(size),
        target=rest.take(words[_EDGES]),
        order=rest.take(size),
        place=rest.take(size),
        alike=rest.take(sparse),
        lower_first=rest.take(size + 1),
        lower_column=rest.take(fill),
        upper_first=rest.take(sparse + 1),
        upper_column=rest.take(fill),
    )
    return Layout(rows=rows, shares=numbers[2 * pairs :], pattern=pattern)


def lay_out(
    table: Table, start: Floats, criterion: Criterion, most_fill: int, is_wanted: bool, words: Ints
) -> bool:
    """Gives whether elimination is cheap. Unless the layout `is_wanted`, `words` are left alone."""
    table.discount, pairs = criterion.discount(table.discount), table.states * table.actions
    if is_wanted:
        filled(words, _HEADER, 0)
        _keep_rows(read(table), table, words)
    uniform = reached_by(table, start, filled(floats(pairs), pairs, 0.0))
    if not uniform.rows.valid:
        return False
    union = uniform.followed.chain
    is_easy = table.longest == 1 or geometry(union).is_scattered
    sweeps = _SWEEPS_IF_EASY if is_easy else MOST_SWEEPS
    ordering = ordered(union, float(sweeps) * union.sweep_work())
    if ordering.sparse < 0 or ordering.first[ordering.sparse] > most_fill:
        return False
    if is_wanted:
        _keep_pattern(uniform, room_for_factors(union, ordering), table, words)
    return True


def _keep_rows(rows: Rows, table: Table, words: Ints) -> None:
    words[_IS_VALID], words[_CAN_END] = 1 if rows.valid else 0, 1 if rows.can_end else 0
    kept, pairs = layout_in(words, table), rows.states * rows.actions
    copied(kept.shares, pairs, discounted_shares(rows))
    copied(kept.rows.reward, pairs, rows.reward)
    copied(kept.rows.ending, pairs, rows.ending)
    copied(kept.rows.begin, pairs, rows.begin)
    copied(kept.rows.end, pairs, rows.end)
    copied(kept.rows.successor, rows.outcomes, rows.successor)


def _keep_pattern(uniform: Reached, factors: Factors, table: Table, words: Ints) -> None:
    union, size, sparse = uniform.followed.chain, factors.size, factors.sparse
    edges, fill = union.end[size - 1], factors.upper.first[sparse]
    words[_SIZE], words[_EDGES], words[_SPARSE], words[_FILL] = size, edges, sparse, fill
    kept = layout_in(words, table).pattern
    copied(kept.members, size, uniform.members)
    copied(kept.begin, size, union.begin)
    copied(kept.end, size, union.end)
    copied(kept.target, edges, union.target)
    copied(kept.order, size, factors.order)
    copied(kept.place, size, factors.place)
    copied(kept.alike, sparse, factors.alike)
    copied(kept.lower_first, size + 1, factors.lower.first)
    copied(kept.lower_column, fill, factors.lower.column)
    copied(kept.upper_first, sparse + 1, factors.upper.first)
    copied(kept.upper_column, fill, factors.upper.column)
