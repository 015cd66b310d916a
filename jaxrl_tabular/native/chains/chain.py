"""The equations of a chain, in a form in which nothing is subtracted from 1:

    (leak[i] + sum_j weight[i, j]) x[i] - sum_j weight[i, j] x[j] = b[i]

A weight is the discounted chance of a move to another state, and the leak is the chance that a step
is the last to count. Staying in place has cancelled from both sides.
"""

from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    filled,
    floats,
    ints,
    spend,
    unordered,
)
from jaxrl_tabular.native.chains.graph import Components, Graph, accumulate

_SAMPLED_STATES, _SAMPLED_EDGES = 64, 8
_NEAR = 16  # A move across less than one in so many of the states


class Chain(Graph):
    weight: Floats  # Like `target`, and above 0
    leak: Floats
    diagonal: Floats  # The factor of x[i]

    def edges(self) -> int:
        count = 0
        for state in unordered(0, self.size):
            count += self.end[state] - self.begin[state]
        return count

    def sweep_work(self) -> int:
        return self.edges() + 3 * self.size


def empty_chain(size: int, edges: int) -> Chain:
    return Chain(
        size=size,
        begin=ints(size + 1),
        end=ints(size),
        target=ints(edges),
        weight=floats(edges),
        leak=floats(size),
        diagonal=floats(size),
    )


class Geometry(Record):
    is_scattered: bool  # Whether most moves go anywhere in the numbering
    upward: float  # The share of the others that go to a higher number


def geometry(chain: Chain) -> Geometry:
    """From a sample. A move to where the last far one went, such as a reset, is not far."""
    far = near = upward = total = 0.0
    stride, last = chain.size // _SAMPLED_STATES + 1, -1
    for number in range((chain.size - 1) // stride + 1):
        state = number * stride
        count = chain.end[state] - chain.begin[state]
        step = count // _SAMPLED_EDGES + 1
        for turn in range((count + step - 1) // step):
            edge = chain.begin[state] + turn * step
            weight, target = step * chain.weight[edge], chain.target[edge]
            total += weight
            if _NEAR * max(target - state, state - target) <= chain.size:
                near += weight
                upward += weight if target > state else 0.0
            elif target != last:
                far, last = far + weight, target
    share = upward / near if near > total / 16 else 0.5
    return Geometry(is_scattered=2 * far > total, upward=share)


def transposed(chain: Chain) -> Chain:
    """With its edges reversed. `leak` is then what each column sums to."""
    size, edges = chain.size, chain.edges()
    begin, target, weight = filled(ints(size + 1), size, 0), ints(edges), floats(edges)
    for state in range(size):
        for edge in range(chain.begin[state], chain.end[state]):
            begin[chain.target[edge]] += 1
    accumulate(begin, size)
    for state in range(size - 1, -1, -1):
        for edge in range(chain.begin[state], chain.end[state]):
            slot = begin[chain.target[edge]] - 1
            begin[chain.target[edge]], target[slot], weight[slot] = slot, state, chain.weight[edge]
    spend(4 * edges)
    return replace(chain, begin=begin, end=begin[1:], target=target, weight=weight)


def within(chain: Chain, parts: Components, part: int, place: Ints) -> Chain:
    """One component, from which a move to another is a leak. `place` gets the new numbers."""
    members, size = parts.members[parts.first[part] :], parts.size(part)
    edges = 0
    for i in range(size):
        place[members[i]] = i
        edges += chain.end[members[i]] - chain.begin[members[i]]
    own, slot = empty_chain(size, edges), 0
    for i in range(size):
        state = members[i]
        own.begin[i], leak = slot, chain.leak[state]
        for edge in range(chain.begin[state], chain.end[state]):
            if parts.label[chain.target[edge]] == part:
                own.target[slot], own.weight[slot] = place[chain.target[edge]], chain.weight[edge]
                slot += 1
            else:
                leak += chain.weight[edge]
        own.end[i], own.leak[i], own.diagonal[i] = slot, leak, chain.diagonal[state]
    spend(2 * edges)
    return own


def is_closed(chain: Chain, parts: Components, part: int) -> bool:
    """Whether the chain stays in the component for ever."""
    for i in range(parts.first[part], parts.first[part + 1]):
        state = parts.members[i]
        if chain.leak[state] > 0:
            return False
        for edge in range(chain.begin[state], chain.end[state]):
            if parts.label[chain.target[edge]] != part:
                return False
    return True
