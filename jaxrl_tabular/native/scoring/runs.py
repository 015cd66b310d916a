"""The runs to be scored, and their greedy policies, in which tied actions are equally likely."""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Lanes,
    Record,
    column,
    copied,
    filled,
    flags,
    floats,
    ints,
    unordered,
)
from jaxrl_tabular.native.chains.policies import Followed, follow_within
from jaxrl_tabular.native.chains.reading import Table, read_states, unread
from jaxrl_tabular.native.chains.rows import Rows

_FAR_OFF = 1e6  # In tolerances. The rounding of such a guess would count.


class Runs(Record):
    """Each array has a row for each run. The last two are the results."""

    count: int
    is_shared: Floats  # Above 0 if its model is cheap enough for the elimination that lanes share
    q: Floats
    guess: Floats
    tolerance: Floats
    value: Floats
    values: Floats

    def part(self, table: Table, first: int, most: int) -> "Runs":
        """Its results, which each part has to itself, begin as NaN and as the guesses."""
        part = replace(
            self,
            count=min(most, self.count - first),
            is_shared=self.is_shared[first:],
            q=self.q[first * table.states * table.actions :],
            guess=self.guess[first * table.states :],
            tolerance=self.tolerance[first:],
        )
        filled(part.value, part.count, math.nan)
        copied(part.values, part.count * table.states, part.guess)
        return part

    def has_value(self, table: Table, run: int) -> bool:
        pairs, legal, diverged = table.states * table.actions, table.legal, 0
        q = self.q[run * pairs :]
        for pair in unordered(0, pairs):
            entry = q[pair]
            entry = entry if legal[pair] else 0.0
            diverged += 0 if abs(entry) < math.inf else 1
        return self.tolerance[run] >= 0 and diverged == 0

    def is_constant(self, table: Table, run: int) -> bool:
        """Whether all the legal entries of its table are equal."""
        pairs, legal, others = table.states * table.actions, table.legal, 0
        q, first = self.q[run * pairs :], 0
        while first < pairs - 1 and not legal[first]:
            first += 1
        level = q[first]
        for pair in unordered(0, pairs):
            entry = q[pair]
            entry = entry if legal[pair] else level
            others += 0 if entry == level else 1
        return others == 0

    def q_of(self, table: Table, run: int) -> Floats:
        return self.q[run * table.states * table.actions :]

    def first_guess(self, states: int, run: int, state: int) -> float:
        guess = self.values[run * states + state]
        return guess if abs(guess) < _FAR_OFF * self.tolerance[run] else 0.0


def greedy_weights(
    rows: Rows, members: Ints, size: int, q: Floats, lane_runs: Ints, weights: Lanes
) -> None:
    """Row i of `weights` gets each lane's policy in state `members[i]`."""
    actions, pairs = rows.actions, rows.states * rows.actions
    for i in range(size):
        first, row = members[i] * actions, weights[i * actions :]
        reward, best, ties = rows.reward[first:], -math.inf, 0.0
        for action in range(actions):
            entry = column(row[0], q[first + action :], lane_runs, pairs)
            row[action] = entry = entry if reward[action] > -math.inf else math.nan
            best = entry if entry > best else best
        for action in range(actions):
            ties += 1.0 if row[action] == best else 0.0
        share = 1 / ties
        for action in range(actions):
            row[action] = share if row[action] == best else 0.0


def discounted_shares(rows: Rows) -> Floats:
    """Each pair's discount over the total of its probabilities."""
    shares = floats(rows.states * rows.actions)
    for pair in range(rows.states * rows.actions):
        shares[pair] = rows.discount / rows.total(pair)
    return shares


class Reached(Record):
    """A policy's chain on the states that it reaches, which are its `members`, in order."""

    rows: Rows  # Only the pairs that the policy takes there have been read.
    members: Ints
    place: Ints  # Of each state among them. That of any other is their count.
    followed: Followed


def reached_by(table: Table, start: Floats, q: Floats) -> Reached:
    rows, states, found, done = unread(table), table.states, 0, 0
    greedy = replace(table, legal=flags(states * table.actions))
    members, is_found, weights = ints(states), flags(states + 1), floats(states * table.actions)
    for state in range(states):
        is_found[state], members[found] = start[state] > 0, state
        found += 1 if start[state] > 0 else 0
    is_found[states], legal_q = True, floats(table.actions)
    while done < found:
        state, done = members[done], done + 1
        first, best = state * rows.actions, -math.inf
        for pair in range(first, first + rows.actions):
            legal_q[pair - first] = entry = q[pair] if table.legal[pair] else math.nan
            best = entry if entry > best else best
        for action in range(rows.actions):
            greedy.legal[first + action] = legal_q[action] == best
        read_states(greedy, rows, state, state + 1)
        ties = rows.count_available(state)
        for pair in range(first, first + rows.actions):
            weights[pair] = 0.0
            if rows.reward[pair] > -math.inf:
                weights[pair] = 1 / ties
                successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
                for k in range(rows.end[pair] - rows.begin[pair]):
                    if not is_found[successor[k]] and probability[k] > 0:
                        is_found[successor[k]], members[found] = True, successor[k]
                        found += 1
    place, size = ints(states + 1), 0
    for state in range(states):
        place[state] = found
        if is_found[state]:
            members[size], place[state], size = state, size, size + 1
    place[states] = found
    followed = follow_within(rows, weights, members, size, place)
    return Reached(rows=rows, members=members, place=place, followed=followed)
