"""Directed graphs and their strongly connected components."""

from jaxrl_tabular.compiler.routines import Ints, Record, filled, ints, scratch, spend

_DONE = 2**31 - 1  # As a time of discovery, it lowers no other.


class Graph(Record):
    """The edges from state i lead to `target[begin[i]:end[i]]`."""

    size: int
    begin: Ints
    end: Ints
    target: Ints


class Components(Record):
    """Component c is `members[first[c]:first[c + 1]]`, in order. It leads only to earlier ones."""

    count: int
    first: Ints
    members: Ints
    label: Ints  # Of each state

    def size(self, part: int) -> int:
        return self.first[part + 1] - self.first[part]


def accumulate(counts: Ints, size: int) -> None:
    """Turn counts into the ends of groups, and put their total after them.

    Placing the members from the last to the first then leaves the beginnings.
    """
    total = 0
    for i in range(size):
        total += counts[i]
        counts[i] = total
    counts[size] = total


def grouped(label: Ints, size: int, count: int) -> Components:
    first, members = filled(ints(count + 1), count, 0), ints(size)
    for state in range(size):
        first[label[state]] += 1
    accumulate(first, count)
    for state in range(size - 1, -1, -1):
        first[label[state]] -= 1
        members[first[label[state]]] = state
    return Components(count=count, first=first, members=members, label=label)


def components(graph: Graph) -> Components:
    """By Tarjan's method (1972), with a stack of its own in place of recursion."""
    size, label, count = graph.size, ints(graph.size), 0
    with scratch():
        found = filled(ints(size), size, -1)
        path, edges, lowest, waiting = ints(size), ints(size), ints(size), ints(size)
        clock = waits = 0
        for root in range(size):
            state, depth = root, 0
            while found[root] != _DONE:
                if found[state] < 0:
                    edge, low = graph.begin[state], clock
                    found[state], waiting[waits] = clock, state
                    clock, waits = clock + 1, waits + 1
                while edge < graph.end[state] and found[graph.target[edge]] >= 0:
                    low = min(low, found[graph.target[edge]])
                    edge += 1
                if edge < graph.end[state]:
                    path[depth], edges[depth], lowest[depth] = state, edge, low
                    state, depth = graph.target[edge], depth + 1
                    continue
                if low == found[state]:
                    while found[state] != _DONE:
                        waits -= 1
                        label[waiting[waits]], found[waiting[waits]] = count, _DONE
                    count += 1
                if depth > 0:
                    depth -= 1
                    state, edge, low = path[depth], edges[depth] + 1, min(low, lowest[depth])
    spend(32 * size)
    return grouped(label, size, count)
