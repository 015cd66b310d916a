"""Divides each state's visits among its actions, as a policy says."""

import math
from typing import Any

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    Record,
    anywhere,
    column,
    copied,
    filled,
    flat,
    in_batch,
    ints,
    lanes,
    unordered,
)
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.native.chains.policies import all_states, read_choice
from jaxrl_tabular.native.chains.rows import Rows


class Sharing(Record):
    states: int  # Of one step
    shares: Floats  # The result

    def share(self, rows: Rows, first: int, rule: Rule, row: int, visits: Floats) -> bool:
        """For the states from `first`, under the policy from `row`. Gives whether that is valid."""
        return _share(self, rows, first, rule, row, visits, 0, self.states)


class _InLanes(Sharing):
    """It takes `LANES` states at once, wherever their rows of the policy are distributions."""

    lane: Ints  # The numbers of the lanes
    owner: Ints  # The state of each pair of so many states
    weights: Lanes
    scale: Lanes
    is_ordinary: Ints  # Of each block of states

    def share(self, rows: Rows, first: int, rule: Rule, row: int, visits: Floats) -> bool:
        blocks = self.states // LANES if rule.choice == Choice.PROBABILITIES else 0
        pairs, valid = blocks * LANES * rows.actions, True
        given, reward = (
            rule.probabilities[row * rows.actions :],
            rows.reward[first * rows.actions :],
        )
        _copy_allowed(flat(self.weights), pairs, given, reward)
        copied(flat(self.scale), blocks * LANES, visits)
        self._rescale(blocks, rows.actions)
        copied(self.shares, pairs, flat(self.weights))
        for block in range(blocks):
            start = block * LANES
            if not self.is_ordinary[block]:
                valid = _share(self, rows, first, rule, row, visits, start, start + LANES) and valid
        return _share(self, rows, first, rule, row, visits, blocks * LANES, self.states) and valid

    def _rescale(self, blocks: int, actions: int) -> None:
        """So that each state's weights sum to its `scale`."""
        for block in range(blocks):
            total, own = 0.0, flat(self.weights)[block * LANES * actions :]
            for action in range(actions):
                total += column(self.scale[block], own[action:], self.lane, actions)
            self.is_ordinary[block] = not anywhere(not sums_to_one(total, actions))
            self.scale[block] /= total
        for block in range(blocks):
            scale, weights = flat(self.scale)[block * LANES :], self.weights[block * actions :]
            for i in range(actions):
                weights[i] *= column(weights[i], scale, self.owner[i * LANES :], 1)


def _copy_allowed(weights: Floats, pairs: int, given: Floats, reward: Floats) -> None:
    """Any other weight becomes NaN, which spoils its state's sum."""
    for pair in unordered(0, pairs):
        weight, is_available = given[pair], reward[pair] > -math.inf
        weights[pair] = weight if weight == 0 or (weight > 0 and is_available) else math.nan


def sharing_of(states: int, actions: int, shares: Floats) -> Any:
    if in_batch():
        return Sharing(states=states, shares=shares)
    owner, blocks = ints(LANES * actions), states // LANES
    for lane in range(LANES):
        filled(owner[lane * actions :], actions, lane)
    return _InLanes(
        states=states,
        shares=shares,
        lane=all_states(LANES),
        owner=owner,
        weights=lanes(blocks * actions),
        scale=lanes(blocks),
        is_ordinary=ints(blocks),
    )


def _share(
    sharing: Sharing,
    rows: Rows,
    first: int,
    rule: Rule,
    row: int,
    visits: Floats,
    start: int,
    end: int,
) -> bool:
    valid = True
    for state in range(start, end):
        shares = sharing.shares[state * rows.actions :]
        if not read_choice(rows, first + state, rule, row + state, shares):
            valid = False
        for action in range(rows.actions):
            shares[action] *= visits[state]
    return valid
