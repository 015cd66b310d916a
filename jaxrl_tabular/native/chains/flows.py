"""Carries a share of each pair on to its successors, step after step."""

from typing import Any

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Lanes,
    Record,
    filled,
    flat,
    floats,
    in_batch,
    ints,
    lanes,
    spend,
    unordered,
)
from jaxrl_tabular.native.chains.reading import inverse_totals
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.slices import MOST_PADDING, Slices, empty_slices

_PUSH_OVER_PULL = 4  # In time, for one outcome
_PASSES_TO_SLICE = 3  # The pushing that it takes to pay for the slices


class Flow(Record):
    states: int  # Of one step
    shares: Floats  # Of that step's pairs, which the caller sets. None is on an unavailable one.
    inverse: Floats

    def carry(self, rows: Rows, first: int, into: Floats) -> None:
        """Adds the discounted shares to `into`. The step begins at state `first` of the rows."""
        _push(self, rows, first, into)


class _Pulling(Flow):
    """Once most pairs have had shares for some steps, each state collects its own, in lanes."""

    pushes_left: int  # Before slices are made, or 0 if none are to be
    slices: Slices
    sums: Lanes

    def carry(self, rows: Rows, first: int, into: Floats) -> None:
        pairs, shares, taken = self.states * rows.actions, self.shares, 0
        for pair in unordered(0, pairs):
            taken += 1 if shares[pair] != 0 else 0
        is_crowded = _PUSH_OVER_PULL * taken > pairs
        if is_crowded and self.pushes_left > 0:
            self.pushes_left -= 1
            if self.pushes_left == 0:
                self.slices = _predecessors(rows, self.inverse)
        if not is_crowded or self.slices.count == 0:
            _push(self, rows, first, into)
            return
        for slice in range(self.slices.count):
            self.sums[slice] = self.slices.times(slice, shares)
        sums, discount = flat(self.sums), rows.discount
        for state in unordered(0, self.states):
            into[state] += discount * sums[state]


def flow_of(rows: Rows, states: int) -> Any:
    pairs = states * rows.actions
    shares, inverse = filled(floats(pairs + 1), pairs + 1, 0.0), inverse_totals(rows)
    if in_batch():
        return Flow(states=states, shares=shares, inverse=inverse)
    is_repeated = states == rows.states and not rows.contiguous
    return _Pulling(
        states=states,
        shares=shares,
        inverse=inverse,
        pushes_left=_PASSES_TO_SLICE if is_repeated else 0,
        slices=empty_slices(0, ints(0), 0, 0),
        sums=lanes(states // LANES + 1),
    )


def _push(flow: Flow, rows: Rows, first: int, into: Floats) -> None:
    for own in range(flow.states * rows.actions):
        if flow.shares[own] != 0:
            pair = first * rows.actions + own
            rows.push(pair, flow.shares[own] * rows.discount * flow.inverse[pair], into)


def _predecessors(rows: Rows, inverse: Floats) -> Slices:
    """A row for each state, with the chance that each pair leads to it."""
    count, pairs = rows.states // LANES + 1, rows.states * rows.actions
    lengths = filled(ints(count * LANES), count * LANES, 0)
    for pair in range(pairs):
        for k in range(rows.begin[pair], rows.end[pair]):
            if rows.goes_on(k):
                lengths[rows.successor[k]] += 1
    slices = empty_slices(count, lengths, pairs, MOST_PADDING * rows.outcomes)
    if slices.count > 0:
        for pair in range(pairs):
            for k in range(rows.begin[pair], rows.end[pair]):
                if rows.goes_on(k):
                    slices.append(rows.successor[k], pair, rows.probability[k] * inverse[pair])
    spend(2 * rows.work)
    return slices
