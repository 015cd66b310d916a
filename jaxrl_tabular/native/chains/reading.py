"""Reads the arrays of a stored model into `Rows`, and validates them."""

import math
from typing import Any

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Ints,
    Record,
    anywhere,
    flags,
    floats,
    in_parallel,
    ints,
    like,
    unordered,
)
from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.native.chains.rows import LONG_ROW, ROUNDOFF, TINY, Rounding, Rows

_PROBABILITY, _REWARD, _DISCOUNT = range(3)  # The entries of `Table.rounded`
_LONG_FULL_ROW = 64
_CANCELLED = 2.0**-30  # A mean below this share of its terms is summed again, with more care.


class Table(Record):
    """The arrays of an MDP, as `run` takes them. The first fields are its storage's `Strides`."""

    width: int
    offsets: Ints
    shares_successors: bool
    one_reward: bool
    states: int  # In a stack, those of one step after another
    step_states: int
    actions: int
    longest: int
    next_state: Ints
    probability: Floats
    reward: Floats
    terminated: Flags
    legal: Flags
    discount: Any
    rounded: Floats  # Whether storing changed the probabilities and rewards; how far, the discount
    roundoff: Any  # Of the floats that it is stored in
    tiny: Any  # Their smallest above 0
    largest: Any
    alike_in_lanes = ("offsets",)


def _rounding(table: Table) -> Rounding:
    """With p(1 + d) for each p, where |d| <= u, a mean moves by under 2u / (1 - u) of `size`."""
    stored = table.roundoff
    probability = SLACK * stored * table.rounded[_PROBABILITY]
    # The products and the sum of a mean, the sum of the probabilities, the division, and the two
    # sums that make an advantage of it
    arithmetic = (2 * table.longest + 4) * ROUNDOFF
    return Rounding(
        stored=stored,
        probability=probability,
        reward=SLACK * stored * table.rounded[_REWARD] + 2 * probability + arithmetic,
        discount=0.0 if table.discount == 1 else table.rounded[_DISCOUNT],
        absolute=max(table.tiny, TINY),
    )


def _offset(table: Table, pair: int) -> int:
    return pair * table.width if table.width > 0 else table.offsets[pair]


def _end(table: Table, pair: int) -> int:
    """Without the padding. In a batch it is that of the longest list."""
    begin, end = _offset(table, pair), _offset(table, pair + 1)
    if table.shares_successors and end - begin > _LONG_FULL_ROW:
        return _end_of_vectors(table, begin, end)
    while end > begin + LONG_ROW and not anywhere(_has_any(table.probability[end - LONG_ROW :])):
        end -= LONG_ROW
    while end > begin + 1 and not anywhere(table.probability[end - 1] != 0):
        end -= 1
    return end


def _end_of_vectors(table: Table, begin: int, end: int) -> int:
    """A matrix's row keeps its zeros up to a whole vector, which is quicker than a tail."""
    while end > begin + LONG_ROW and not anywhere(_has_any(table.probability[end - LONG_ROW :])):
        end = begin + (end - begin - 1) // LONG_ROW * LONG_ROW
    return end


def _has_any(probability: Floats) -> bool:
    """Whether any of the next `LONG_ROW` is not 0."""
    count = 0
    for k in unordered(0, LONG_ROW):
        count += 1 if probability[k] != 0 else 0
    return count > 0


def _successor(table: Table, k: int) -> int:
    inside = min(max(table.next_state[k], 0), table.step_states - 1)
    return table.states if table.terminated[k] else inside


def unread(table: Table) -> Rows:
    """No state can be used before `read_states` has read it."""
    states, pairs, is_shared = table.states, table.states * table.actions, table.shares_successors
    outcomes = _offset(table, pairs)
    rows = Rows(
        states=states,
        actions=table.actions,
        outcomes=states if is_shared else outcomes,
        begin=ints(pairs),
        end=ints(pairs),
        probability=table.probability,
        successor=like(_successor(table, 0), states if is_shared else outcomes),
        is_shared=is_shared,
        contiguous=is_shared,
        is_certain=table.width == 1 and not is_shared,
        reward=floats(pairs),
        size=floats(pairs),
        ending=floats(pairs),
        stop=floats(states),
        dead_end=flags(states),
        discount=table.discount,
        rounding=_rounding(table),
        tiny=max(table.tiny, TINY),
        largest=table.largest,
        least=0.0,
        work=(outcomes // 4 if is_shared else outcomes) + 4 * pairs,
        can_end=False,
        has_dead_end=False,
        has_terminal=False,
        valid=0 <= table.discount < math.inf,
    )
    if is_shared:
        for state in range(states):
            rows.successor[state] = state
    return rows


def read(table: Table) -> Rows:
    rows = unread(table)
    rows.least = 1 / in_parallel(read_states, rows.states, 2 * rows.work, table, rows)
    rows.least = rows.least if rows.least < math.inf else 0.0
    return rows


def read_model(table: Table) -> Rows:
    """For a planner, which must also know that no step goes on in a terminal state."""
    rows = read(table)
    if rows.valid and rows.has_terminal and _goes_on_in_terminal(table, rows):
        rows.valid = False
    return rows


def read_endless(table: Table) -> Rows:
    """Likewise with no horizon, where the discount must not exceed 1."""
    rows = read_model(table)
    rows.valid = rows.valid and rows.discount <= 1
    return rows


def inverse_totals(rows: Rows) -> Floats:
    inverse = floats(rows.states * rows.actions)
    for pair in range(rows.states * rows.actions):
        total = rows.total(pair)
        inverse[pair] = 1 / total if total > 0 else 0.0
    return inverse


def _goes_on_in_terminal(table: Table, rows: Rows) -> bool:
    size, is_stack = table.step_states, table.step_states < table.states
    for pair in range((table.states - size if is_stack else size) * table.actions):
        later = (pair // (size * table.actions) + 1) * size if is_stack else 0
        successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
        for k in range(rows.end[pair] - rows.begin[pair]):
            if successor[k] < size and probability[k] > 0 and rows.has_outcomes(pair):
                reached = later + successor[k]
                if rows.stop[reached] == 0 and not rows.dead_end[reached]:
                    return True
    return False


def read_states(table: Table, rows: Rows, start: int, end: int) -> float:
    """Gives one over their `least`."""
    strays, endings, least, states = 0, 0, math.inf, table.step_states
    if not rows.is_shared:
        first, last = _offset(table, start * table.actions), _offset(table, end * table.actions)
        for k in unordered(first, last):
            given = table.next_state[k]
            strays += 0 if 0 <= given < states else 1
            endings += 1 if table.terminated[k] else 0
            rows.successor[k] = _successor(table, k)
    for state in range(start, end):
        stop, acts = 0.0, False
        for pair in range(state * table.actions, (state + 1) * table.actions):
            rows.begin[pair] = _offset(table, pair)
            rows.end[pair] = _end(table, pair) if anywhere(table.legal[pair]) else rows.begin[pair]
            rows.reward[pair], rows.size[pair], rows.ending[pair] = -math.inf, 0.0, 0.0
            if table.legal[pair]:
                smallest, acts = _read_pair(table, rows, pair), True
                least = smallest if smallest < least else least
            if not anywhere(rows.reward[pair] > -math.inf):
                rows.end[pair] = rows.begin[pair]
            if rows.reward[pair] > -math.inf:
                stop = -math.inf
                if endings > 0:
                    _read_ending(rows, pair)
                if strays > 0 and _leads_outside(table, rows, pair):
                    rows.valid = False
        rows.stop[state], rows.dead_end[state] = stop, acts and stop == 0
        if rows.dead_end[state]:
            rows.has_dead_end = True
        elif stop == 0:
            rows.has_terminal = True
    return 1 / least


def _leads_outside(table: Table, rows: Rows, pair: int) -> bool:
    for k in range(rows.begin[pair], rows.end[pair]):
        if table.probability[k] > 0 and not 0 <= table.next_state[k] < table.step_states:
            return True
    return False


def _read_ending(rows: Rows, pair: int) -> None:
    successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
    total = ending = 0.0
    count, states = rows.end[pair] - rows.begin[pair], rows.states
    for k in unordered(0, count if count < LONG_ROW else _padded(0, count)):
        term = probability[k] if k < count else 0.0
        total += term
        ending += term if k < count and successor[k] == states else 0.0
    rows.ending[pair] = ending / total
    if ending > 0 and not rows.can_end:
        rows.can_end = True


def _read_pair(table: Table, rows: Rows, pair: int) -> float:
    begin, end = rows.begin[pair], rows.end[pair]
    if table.one_reward:
        total = 0.0
        for k in unordered(begin, end):
            total += _unless_negative(table.probability[k])
        mean, size, least = total * table.reward[pair], total * abs(table.reward[pair]), math.inf
    elif end - begin < LONG_ROW:
        total, mean, size, least = _sums(table, begin, end, end, range)
    else:
        total, mean, size, least = _sums(table, begin, end, _padded(begin, end), unordered)
    if not (sums_to_one(total, table.longest) and size < math.inf):
        if not _is_ruled_out(table, pair):
            rows.valid = False
        return math.inf
    if abs(mean) < _CANCELLED * size:
        mean = _careful_mean(table, begin, end)
    rows.reward[pair], rows.size[pair] = mean / total, size / total
    return size if 0 < size < least else least


def _is_ruled_out(table: Table, pair: int) -> bool:
    """By a possible reward of -inf. If it has no other, its probabilities may be anything."""
    if table.one_reward:
        return table.reward[pair] == -math.inf
    pays_nothing_else = True
    for k in range(_offset(table, pair), _offset(table, pair + 1)):
        if table.reward[k] != -math.inf:
            pays_nothing_else = False
        elif table.probability[k] > 0:
            return True
    return pays_nothing_else


def _unless_negative(probability: float) -> float:
    """A negative one spoils its row's sum."""
    return math.inf if probability < 0 else probability


def _padded(begin: int, end: int) -> int:
    """The end of a loop that takes whole vectors. Those with a shorter tail cost more."""
    return begin + (end - begin + LONG_ROW - 1) // LONG_ROW * LONG_ROW


def _sums(
    table: Table, begin: int, end: int, last: int, loop: Any
) -> tuple[float, float, float, float]:
    """Of the probabilities, the rewards and their magnitudes; and the least of those above 0."""
    total = mean = size = 0.0
    least, probabilities, rewards = math.inf, table.probability, table.reward
    for k in loop(begin, last):
        probability = probabilities[k] if k < end else 0.0
        reward = rewards[k] if k < end else 0.0
        reward = reward if probability > 0 else 0.0
        total += _unless_negative(probability)
        mean += probability * reward
        size += probability * abs(reward)
        least = min(least, abs(reward) if abs(reward) > 0 else math.inf)
    return total, mean, size, least


def _careful_mean(table: Table, begin: int, end: int) -> float:
    """A loop is free only if its mean reward is 0, and not merely lost in a sum (Knuth)."""
    total = error = 0.0
    for k in range(begin, end):
        if table.probability[k] > 0:
            term = table.probability[k] * table.reward[k]
            rounded = total + term
            error += (total - (rounded - (rounded - total))) + (term - (rounded - total))
            total = rounded
    return total + error
