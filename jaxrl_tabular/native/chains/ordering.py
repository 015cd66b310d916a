"""The order in which to eliminate states, and what that will cost.

It takes a state of least degree each time, on the quotient graph and with the approximate degrees
of Amestoy, Davis and Duff (1996). An eliminated state stands for the clique of its neighbours.
Once the rest is nearly a clique, it is left as a dense block.
"""

import math

from jaxrl_tabular.compiler.routines import Ints, Record, copied, filled, flags, ints, spend
from jaxrl_tabular.native.chains.chain import Chain
from jaxrl_tabular.native.chains.graph import Graph, accumulate

ALWAYS_DENSE = 32
_DENSE_SHARE = 2  # A degree of one in so many of the remaining states
DENSE_SPEED, _SPARSE_SPEED = 14, 3  # Updates for a unit of work
_MOST_FILL, _LARGEST_BLOCK = 2**27, 12_000  # Together they take about 4 GB.
_WORK_FOR_A_NEIGHBOUR = 16
_NARROW_BAND = 8  # No order does much better than that of the numbers, if no move goes further.


class Ordering(Record):
    """The first `sparse` states are eliminated one by one, or it is -1 if that costs too much.

    Step k finds the neighbours `neighbour[first[k]:first[k + 1]]`.
    """

    sparse: int
    order: Ints
    first: Ints
    neighbour: Ints


class _Buckets(Record):
    """The states of each degree, in doubly linked lists."""

    head: Ints
    after: Ints
    before: Ints
    degree: Ints
    least: int

    def add(self, state: int, degree: int) -> None:
        other = self.head[degree]
        self.after[state], self.before[state], self.degree[state] = other, -1, degree
        if other >= 0:
            self.before[other] = state
        self.head[degree], self.least = state, min(self.least, degree)

    def remove(self, state: int) -> None:
        before, after = self.before[state], self.after[state]
        if after >= 0:
            self.before[after] = before
        if before >= 0:
            self.after[before] = after
        else:
            self.head[self.degree[state]] = after


def dense_work(size: int) -> float:
    return float(size) * size * (size / (3 * DENSE_SPEED) + 2)


def _symmetric(chain: Chain) -> Graph:
    """The edges in both directions, each once."""
    size = chain.size
    begin, end = filled(ints(size + 1), size, 0), ints(size)
    for state in range(size):
        for edge in range(chain.begin[state], chain.end[state]):
            begin[state] += 1
            begin[chain.target[edge]] += 1
    accumulate(begin, size)
    target, seen = ints(begin[size]), filled(ints(size), size, -1)
    for state in range(size):
        for edge in range(chain.begin[state], chain.end[state]):
            other = chain.target[edge]
            begin[state] -= 1
            begin[other] -= 1
            target[begin[state]], target[begin[other]] = other, state
    for state in range(size):
        kept = begin[state]
        for edge in range(begin[state], begin[state + 1]):
            if seen[target[edge]] != state:
                seen[target[edge]], target[kept] = state, target[edge]
                kept += 1
        end[state] = kept
    spend(4 * begin[size])
    return Graph(size=size, begin=begin, end=end, target=target)


def ordered(chain: Chain, budget: float) -> Ordering:
    size = chain.size
    found = Ordering(sparse=0, order=ints(size), first=ints(size + 1), neighbour=ints(0))
    step = filled(ints(size), size, -1)
    found.first[0] = 0
    if size > ALWAYS_DENSE:
        if chain.edges() > _MOST_FILL:
            found.sparse = -1
        elif _is_narrow(chain):
            found.sparse = _take_in_order(chain, found, step)
        else:
            found.sparse = _take_least_degrees(_symmetric(chain), budget, found, step)
    if found.sparse >= 0:
        place = found.sparse
        for state in range(size):
            if step[state] < 0:
                found.order[place] = state
                place += 1
    return found


def _is_narrow(chain: Chain) -> bool:
    for state in range(chain.size):
        for edge in range(chain.begin[state], chain.end[state]):
            if abs(chain.target[edge] - state) > _NARROW_BAND:
                return False
    return True


def _take_in_order(chain: Chain, found: Ordering, step: Ints) -> int:
    """A state's neighbours are then all up to the furthest that any state so far has had."""
    size, furthest = chain.size, filled(ints(chain.size), chain.size, 0)
    for state in range(size):
        for edge in range(chain.begin[state], chain.end[state]):
            low, high = min(state, chain.target[edge]), max(state, chain.target[edge])
            furthest[low] = max(furthest[low], high)
    found.neighbour, end, last = ints(_NARROW_BAND * size), 0, 0
    for state in range(size - 1):
        last = max(last, furthest[state])
        for other in range(state + 1, last + 1):
            found.neighbour[end], end = other, end + 1
        found.order[state], step[state], found.first[state + 1] = state, state, end
    spend(2 * end + 4 * size)
    return size - 1


def _take_least_degrees(graph: Graph, budget: float, found: Ordering, step: Ints) -> int:
    """Each list of `graph` comes to hold cliques too: states whose `step` is set."""
    size, first, lists = graph.size, found.first, graph.target
    buckets = _Buckets(
        head=filled(ints(size + 1), size + 1, -1),
        after=ints(size),
        before=ints(size),
        degree=ints(size),
        least=size,
    )
    # A hub goes last, and its long list is never read.
    hub, candidates = flags(size), 0
    for state in range(size - 1, -1, -1):
        degree = graph.end[state] - graph.begin[state]
        hub[state] = degree > min(10 * math.sqrt(size), size / 2)
        if not hub[state]:
            buckets.add(state, degree)
            candidates += 1
    absorbed, seen = filled(flags(size), size, False), filled(ints(size), size, -1)
    outside, room, work, count = ints(size), 0, 0.0, 0

    while count < candidates:
        while buckets.head[buckets.least] < 0:
            buckets.least += 1
        degree, left = buckets.least, size - count
        if _DENSE_SHARE * degree >= left:
            break
        # Degrees tend to grow, so this is about the least that is still to come.
        to_come = min(left / _SPARSE_SPEED * degree * degree, dense_work(left))
        if work + to_come > budget or first[count] > _MOST_FILL:
            return -1
        if first[count] + left > room:
            room = 2 * room + 4 * size
            found.neighbour = copied(ints(room), first[count], found.neighbour)
        pivot, clique, end = buckets.head[degree], found.neighbour, first[count]
        buckets.remove(pivot)
        seen[pivot] = count

        for edge in range(graph.begin[pivot], graph.end[pivot]):
            other = lists[edge]
            members, length = lists[edge:], 1
            if step[other] >= 0:
                members = clique[first[step[other]] :]
                length = 0 if absorbed[other] else first[step[other] + 1] - first[step[other]]
                absorbed[other] = True
            for i in range(length):
                if seen[members[i]] != count:
                    seen[members[i]], clique[end] = count, members[i]
                    end += 1
        found.order[count], step[pivot], first[count + 1] = pivot, count, end
        degree = end - first[count]

        # How much of each older clique lies outside the new one
        for i in range(first[count], end):
            if not hub[clique[i]]:
                for edge in range(graph.begin[clique[i]], graph.end[clique[i]]):
                    other = lists[edge]
                    if step[other] >= 0:
                        if seen[other] != count:
                            seen[other] = count
                            outside[other] = first[step[other] + 1] - first[step[other]]
                        outside[other] -= 1

        for i in range(first[count], end):
            state = clique[i]
            if not hub[state]:
                kept, reach = graph.begin[state], degree - 1
                for edge in range(graph.begin[state], graph.end[state]):
                    other = lists[edge]
                    if step[other] < 0:
                        more = 0 if seen[other] == count else 1
                    else:
                        more = 0 if other == pivot or absorbed[other] else outside[other]
                    if more > 0:
                        lists[kept], kept, reach = other, kept + 1, reach + more
                lists[kept], graph.end[state] = pivot, kept + 1
                buckets.remove(state)
                buckets.add(state, min(reach, left - 2))
        spend(_WORK_FOR_A_NEIGHBOUR * (degree + 1))
        work += degree * (degree / _SPARSE_SPEED + 2)
        count += 1
    affordable = work + dense_work(size - count) <= budget and size - count <= _LARGEST_BLOCK
    return count if affordable else -1
