"""The chain that a policy makes of a model. A policy is a weight for each pair."""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Ints,
    Record,
    filled,
    flags,
    floats,
    in_batch,
    ints,
    spend,
)
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.native.chains.batch import union_chain
from jaxrl_tabular.native.chains.chain import Chain, empty_chain, is_closed
from jaxrl_tabular.native.chains.graph import Components
from jaxrl_tabular.native.chains.rows import Rows


class Followed(Record):
    """The chain, and what a step from each state pays."""

    chain: Chain
    reward: Floats


def read_policy(rows: Rows, rule: Rule) -> Floats:
    """Weights that sum to 1, or to 0 in a state with no action. A traced one may be invalid."""
    weights = floats(rows.states * rows.actions)
    for state in range(rows.states):
        valid = read_choice(rows, state, rule, state, weights[state * rows.actions :])
        rows.valid = rows.valid and valid
    return weights


def read_choice(rows: Rows, state: int, rule: Rule, row: int, weights: Floats) -> bool:
    """One state's weights, from this row of the policy. Gives whether they are valid."""
    first, total, illegal, valid = state * rows.actions, 0.0, 0.0, True
    for action in range(rows.actions):
        if rule.choice == Choice.PROBABILITIES:
            weight = rule.probabilities[row * rows.actions + action]
        else:
            weight = 1.0 if rule.actions[row] == action else 0.0
        total, valid = total + weight, valid and weight >= 0
        if rows.reward[first + action] == -math.inf:
            illegal, weight = illegal + weight, 0.0
        weights[action] = weight
    if sums_to_one(total, rows.actions) and illegal == 0:
        share = 1 / total
        for action in range(rows.actions):
            weights[action] *= share
        return valid
    count, ends, pays = 0, True, False
    for pair in range(first, first + rows.actions):
        if rows.reward[pair] > -math.inf:
            count += 1
            ends, pays = ends and rows.ending[pair] == 1, pays or rows.size[pair] > 0
    for action in range(rows.actions):
        weights[action] = 1 / count if rows.reward[first + action] > -math.inf else 0.0
    # In a terminal state, what the policy says is of no account.
    has_no_choice = count <= 1 or (total == 0 and not pays)
    return valid and ends and has_no_choice and (total == 0 or sums_to_one(total, rows.actions))


def mean_under(rows: Rows, weights: Floats, state: int, per_pair: Floats) -> float:
    mean = 0.0
    for pair in range(state * rows.actions, (state + 1) * rows.actions):
        if weights[pair] > 0:
            mean += weights[pair] * per_pair[pair]
    return mean


def all_states(count: int) -> Ints:
    states = ints(count)
    for state in range(count):
        states[state] = state
    return states


def follow(rows: Rows, weights: Floats) -> Followed:
    if in_batch():
        followed = Followed(chain=union_chain(rows, weights), reward=floats(rows.states))
        for state in range(rows.states):
            acts = mean_under(rows, weights, state, weights) > 0
            _set_reward_and_leak(rows, weights, state, acts, followed, state)
        return followed
    states = all_states(rows.states + 1)
    return follow_within(rows, weights, states, rows.states, states)


def follow_within(rows: Rows, weights: Floats, members: Ints, size: int, place: Ints) -> Followed:
    """For a set of states that the policy never leaves, which `place` numbers.

    The end and all other states have place `size`. A state with no weight ends the episode.
    """
    edges = 0
    for i in range(size):
        length = 0
        for pair in range(members[i] * rows.actions, (members[i] + 1) * rows.actions):
            # A conditional would compile to a branch here, which a greedy policy makes erratic.
            length += (rows.end[pair] - rows.begin[pair]) * (weights[pair] > 0)
        edges += min(length, size)
        spend(3 * length + 8)
    chain, end = empty_chain(size, edges + 1), 0
    followed = Followed(chain=chain, reward=floats(size))
    # A sum that is not 0 marks its state as listed. Those of the end and of staying always are.
    sums = filled(floats(size + 1), size + 1, 0.0)
    for i in range(size):
        state, begin, acts, moving = members[i], end, False, 0.0
        sums[i] = sums[size] = 1.0
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if weights[pair] > 0:
                successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
                share, acts = rows.discount * weights[pair] / rows.total(pair), True
                for k in range(rows.end[pair] - rows.begin[pair]):
                    weight, target = share * probability[k], place[successor[k]]
                    chain.target[end], before = target, sums[target]
                    end += 1 if before == 0 and weight > 0 else 0
                    sums[target] = before + weight
        for edge in range(begin, end):
            chain.weight[edge], sums[chain.target[edge]] = sums[chain.target[edge]], 0.0
            moving += chain.weight[edge]
        _set_reward_and_leak(rows, weights, state, acts, followed, i)
        chain.begin[i], chain.end[i], sums[i] = begin, end, 0.0
        chain.diagonal[i] = chain.leak[i] + moving
    return followed


def _set_reward_and_leak(
    rows: Rows, weights: Floats, state: int, acts: bool, followed: Followed, i: int
) -> None:
    ending = mean_under(rows, weights, state, rows.ending) if acts else 1.0
    followed.reward[i] = mean_under(rows, weights, state, rows.reward)
    followed.chain.leak[i] = 1 - rows.discount + rows.discount * ending


def closed_states(chain: Chain, parts: Components) -> Flags:
    closed = flags(chain.size)
    for part in range(parts.count):
        stays = is_closed(chain, parts, part)
        for i in range(parts.first[part], parts.first[part + 1]):
            closed[parts.members[i]] = stays
    return closed


def divergent_states(followed: Followed, parts: Components, closed: Flags) -> Flags:
    """Those from which the chain can enter a closed class that pays anything."""
    chain, divergent = (
        followed.chain,
        filled(flags(followed.chain.size), followed.chain.size, False),
    )
    for part in range(parts.count):
        found = False
        for i in range(parts.first[part], parts.first[part + 1]):
            state = parts.members[i]
            found = found or (closed[state] and followed.reward[state] != 0)
            for edge in range(chain.begin[state], chain.end[state]):
                found = found or divergent[chain.target[edge]]
        for i in range(parts.first[part], parts.first[part + 1]):
            divergent[parts.members[i]] = found
    return divergent
