"""Which values to keep for the way back, and which to compute again from those."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from jaxrl_tabular.core.randomness import is_key
from jaxrl_tabular.engines.graph import FIXED, Node, closure

_DEAREST, _UNBOUNDED = 2**22, 2**30  # SciPy's capacities have 32 bits.
_SOURCE, _SINK = 0, 1


def _price(node: Node, depth: int) -> int:
    """About its bits. What an outer block keeps is cheaper, since it may serve many turns."""
    if is_key(node.type):
        return _UNBOUNDED
    each = 4 if node.type.dtype == bool else 8 * max(node.type.dtype.itemsize, 4)
    return min(node.size * (each if node.depth == depth else each - 1), _DEAREST)


def cheapest_cut(
    needed: Collection[Node], recipes: Mapping[Node, Iterable[Node]], depth: int
) -> set[Node]:
    """The fewest bits from which the `needed` nodes follow by `recipes`, as late as can be.

    That is a minimum cut, in a network in which each node is an edge with its price as capacity.
    """
    from scipy import sparse  # It is slow to import, and most programs take no gradient.
    from scipy.sparse import csgraph

    nodes = [x for x in closure(needed, lambda x: recipes.get(x, ())) if x.depth != FIXED]
    entrance = {node: 2 * number for number, node in enumerate(nodes, 1)}
    edges = {(_SOURCE, _SINK): 0}
    for node, start in entrance.items():
        edges[start, start + 1] = _price(node, depth)
        if node in needed:
            edges[start + 1, _SINK] = _UNBOUNDED
        if node not in recipes:
            edges[_SOURCE, start] = _UNBOUNDED
        for source in recipes.get(node, ()):
            if source in entrance:
                edges[entrance[source] + 1, start] = _UNBOUNDED
    size, ends = 2 * len(nodes) + 2, np.array(list(edges), np.int32).T
    capacity = sparse.csr_array((np.array([*edges.values()], np.int32), (*ends,)), (size, size))
    has_room = capacity > csgraph.maximum_flow(capacity, _SOURCE, _SINK).flow
    beyond = set(csgraph.breadth_first_order(has_room.T, _SINK, return_predecessors=False))
    return {x for x, start in entrance.items() if start not in beyond and start + 1 in beyond}
