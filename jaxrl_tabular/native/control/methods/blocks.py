"""Takes the ordinary steps of a long horizon with a state in each lane.

A block is `LANES` states. Its actions are slices of the model, and stand where a state's pairs do.
"""

import math
from typing import Any

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    Record,
    column,
    filled,
    flat,
    in_batch,
    in_parallel,
    ints,
    lanes,
    unordered,
)
from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.slices import MOST_PADDING, Slices, empty_slices
from jaxrl_tabular.native.chains.stages import Steps
from jaxrl_tabular.native.control.methods.softmax import Softmax, softmax_for
from jaxrl_tabular.native.control.methods.stage import Stage, step_back

_SHORTEST_HORIZON = 8  # That pays for the slices
_PAIRS_AT_ONCE = 1024  # So that the passes over them stay in the nearest cache


class Blocks(Record):
    count: int
    slices: Slices
    place: Ints  # Of each pair, in the flat form of the arrays below
    reward: Lanes
    reward_size: float  # The least
    q: Lanes
    value: Lanes
    action: Lanes
    softmax: Softmax
    in_order: Lanes  # Room to work in


def blocks_of(rows: Rows, steps: Steps, rule: Rule, stage: Stage, needs_q: bool) -> Any:
    """There are none where they would not pay, where a bound `needs_q`, or in a batch."""
    if in_batch():
        return 0
    is_plain = not (steps.varies or rows.contiguous or rows.has_dead_end or rule.is_given())
    is_wanted = is_plain and not needs_q and steps.horizon >= _SHORTEST_HORIZON
    count = rows.states // LANES if is_wanted else 0
    actions, pairs = rows.actions, count * LANES * rows.actions
    place, lengths = ints(pairs), ints(pairs)
    for state in range(count * LANES):
        for action in range(actions):
            pair, row = state * actions + action, (state // LANES * actions + action) * LANES
            place[pair] = row + state % LANES
            lengths[place[pair]] = rows.end[pair] - rows.begin[pair]
    slices = empty_slices(count * actions, lengths, rows.states, MOST_PADDING * rows.outcomes)
    count, reward, least = slices.count // actions, lanes(slices.count), math.inf
    for pair in range(slices.count * LANES):
        flat(reward)[place[pair]] = rows.reward[pair]
        if rows.reward[pair] > -math.inf:
            least = min(least, rows.size[pair])
        for k in range(rows.begin[pair], rows.end[pair]):
            if rows.goes_on(k):
                chance = rows.probability[k] * stage.inverse[pair]
                slices.append(place[pair], rows.successor[k], chance)
    example = filled(lanes(1), 1, 0.0)[0]
    return Blocks(
        count=count,
        slices=slices,
        place=place,
        reward=reward,
        reward_size=least,
        q=lanes(slices.count),
        value=lanes(count),
        action=lanes(count),
        softmax=softmax_for(count, actions, rule.temperature, True, example),
        in_order=lanes(slices.count),
    )


def step_all(
    rows: Rows, rule: Rule, stage: Stage, blocks: Any, answer: Estimate, states: int, work: int
) -> float:
    """As `step_back` for all states, except that blocks set neither the stage's Q nor weights."""
    if in_batch() or blocks.count == 0 or stage.later.has_infeasible:
        return in_parallel(step_back, states, work, rows, rule, stage, answer)
    found = in_parallel(_step_blocks, blocks.count, work // 4, rows, rule, stage, blocks, answer)
    in_blocks = blocks.count * LANES
    for state in range(0 if rows.has_terminal else in_blocks, states):
        if state >= in_blocks or rows.stop[state] == 0:
            found = max(found, step_back(rows, rule, stage, answer, state, state + 1))
    return found


def _step_blocks(
    rows: Rows, rule: Rule, stage: Stage, blocks: Blocks, answer: Estimate, start: int, end: int
) -> float:
    """What it gives for a terminal state is of no use."""
    begin, entropy = start, math.inf if rule.is_soft() else 0.0
    while begin < end:
        stop = min(begin + _PAIRS_AT_ONCE // (LANES * rows.actions) + 1, end)
        _back_up(rows, stage, blocks, begin, stop)
        _write(blocks, blocks.q, answer.q, rows.actions, stage.row, begin, stop)
        if rule.is_soft():
            entropy = min(entropy, _soften(rows, stage, blocks, answer, begin, stop))
        elif stage.keeps_advantage:
            for block in range(begin, stop):
                for slice in range(block * rows.actions, (block + 1) * rows.actions):
                    blocks.q[slice] -= blocks.value[block]
            _write(blocks, blocks.q, answer.advantage, rows.actions, stage.row, begin, stop)
        begin = stop
    value, action, now = flat(blocks.value), flat(blocks.action), stage.now.values
    values, policy = answer.values[stage.row :], answer.policy[stage.row :]
    for state in unordered(start * LANES, end * LANES):
        values[state] = now[state] = value[state]
        policy[state] = int(action[state])
    filled(stage.now.infeasible[start * LANES :], (end - start) * LANES, False)
    size = blocks.reward_size + entropy
    return 1 / size if size > 0 else math.inf


def _back_up(rows: Rows, stage: Stage, blocks: Blocks, start: int, end: int) -> None:
    for block in range(start, end):
        top, best = -math.inf, 0
        for action in range(rows.actions):
            slice = block * rows.actions + action
            ahead = blocks.slices.times(slice, stage.later.values)
            blocks.q[slice] = q = blocks.reward[slice] + rows.discount * ahead
            best, top = action if q > top else best, q if q > top else top
        blocks.value[block], blocks.action[block] = top, best


def _soften(
    rows: Rows, stage: Stage, blocks: Blocks, answer: Estimate, start: int, end: int
) -> float:
    """Gives the least that entropy adds to the best Q."""
    softmax, actions, least = blocks.softmax, rows.actions, math.inf
    softmax.apply(blocks.q, start, end, softmax.exponents)
    _write(blocks, softmax.exponents, answer.advantage, actions, stage.row, start, end)
    _write(blocks, softmax.probabilities, answer.probabilities, actions, stage.row, start, end)
    value, bonus = flat(blocks.value), flat(softmax.bonus)
    for state in unordered(start * LANES, end * LANES):
        value[state] += bonus[state]
        least = min(least, bonus[state])
    return least


def _write(
    blocks: Blocks, source: Lanes, into: Floats, actions: int, row: int, start: int, end: int
) -> None:
    """These blocks' numbers, in the order of the pairs."""
    for i in range(start * actions, end * actions):
        blocks.in_order[i] = column(source[i], flat(source), blocks.place[i * LANES :], 1)
    in_order, written = flat(blocks.in_order), into[row * actions :]
    for pair in unordered(start * actions * LANES, end * actions * LANES):
        written[pair] = in_order[pair]
