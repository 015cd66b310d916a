"""The direct method: one state after another is removed, and its moves are passed on.

Each pivot is a sum of positive terms (Grassmann, Taksar and Heyman, 1985). So every state's answer
is accurate, however long episodes last and however rare a route is. With lanes for its numbers,
it solves several chains that have the same edges.
"""

from jaxrl_tabular.chains.chain import Chain
from jaxrl_tabular.chains.graph import accumulate
from jaxrl_tabular.chains.ordering import ALWAYS_DENSE, Ordering
from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    filled,
    floats,
    ints,
    like,
    scratch,
    spend,
    unordered,
)


class Triangle(Record):
    """Row i has `value[first[i]:first[i + 1]]` in the like range of `column`."""

    first: Ints
    column: Ints
    value: Floats


class Factors(Record):
    """(I - lower) (pivots - upper), numbered by `order`. The last states are a dense `block`."""

    size: int
    sparse: int
    order: Ints
    place: Ints  # Of each state in the order
    inverse: Floats  # Of each pivot
    lower: Triangle
    upper: Triangle
    block: Floats


def no_factors() -> Factors:
    none, nothing = ints(0), floats(0)
    empty = Triangle(first=none, column=none, value=nothing)
    return Factors(
        size=0,
        sparse=0,
        order=none,
        place=none,
        inverse=nothing,
        lower=empty,
        upper=empty,
        block=nothing,
    )


def room_for_factors(chain: Chain, ordering: Ordering) -> Factors:
    """It serves every chain with these edges. The ordering is used up."""
    size, sparse, number = chain.size, ordering.sparse, chain.leak[0]
    first, column, fill, place = (
        ordering.first,
        ordering.neighbour,
        ordering.first[sparse],
        ints(size),
    )
    for i in range(size):
        place[ordering.order[i]] = i
    lower = Triangle(
        first=filled(ints(size + 1), size, 0), column=ints(fill), value=like(number, fill)
    )
    for slot in range(fill):
        column[slot] = place[column[slot]]
        lower.first[column[slot]] += 1
    accumulate(lower.first, size)
    for k in range(sparse - 1, -1, -1):
        for slot in range(first[k], first[k + 1]):
            lower.first[column[slot]] -= 1
            lower.column[lower.first[column[slot]]] = k
    return Factors(
        size=size,
        sparse=sparse,
        order=ordering.order,
        place=place,
        inverse=like(number, size),
        lower=lower,
        upper=Triangle(first=first, column=column, value=like(number, fill)),
        block=like(number, (size - sparse) * (size - sparse)),
    )


def eliminate(chain: Chain, factors: Factors) -> Factors:
    size, sparse, dense, place = (
        chain.size,
        factors.sparse,
        chain.size - factors.sparse,
        factors.place,
    )
    lower, upper, inverse, block = factors.lower, factors.upper, factors.inverse, factors.block
    leak, row = like(chain.leak[0], size), filled(like(chain.leak[0], size), size, 0.0)
    for i in range(size):
        state, work = factors.order[i], 8
        for edge in range(chain.begin[state], chain.end[state]):
            row[place[chain.target[edge]]] += chain.weight[edge]
        lost = chain.leak[state]
        for slot in range(lower.first[i], lower.first[i + 1]):
            k = lower.column[slot]
            share = row[k] * inverse[k]
            lower.value[slot], row[k] = share, 0.0
            if share > 0:
                lost += share * leak[k]
                work += upper.first[k + 1] - upper.first[k]
                for entry in range(upper.first[k], upper.first[k + 1]):
                    row[upper.column[entry]] += share * upper.value[entry]
        leak[i], row[i] = lost, 0.0
        if i < sparse:
            for entry in range(upper.first[i], upper.first[i + 1]):
                lost += row[upper.column[entry]]
                upper.value[entry], row[upper.column[entry]] = row[upper.column[entry]], 0.0
            inverse[i] = 1 / lost
        else:
            for j in range(dense):
                block[(i - sparse) * dense + j], row[sparse + j] = row[sparse + j], 0.0
        spend(work)

    _eliminate_block(block, dense, leak[sparse:], inverse[sparse:])
    return factors


def _eliminate_block(block: Floats, size: int, leak: Floats, inverse: Floats) -> None:
    """The diagonal gathers what returns to a state, and is never read."""
    for k in range(size):
        pivot_row, pivot = block[k * size :], leak[k]
        for j in range(k + 1, size):
            pivot += pivot_row[j]
        inverse[k] = 1 / pivot
        for i in range(k + 1, size):
            row = block[i * size :]
            row[k] = share = row[k] * inverse[k]
            if size <= ALWAYS_DENSE or share > 0:  # A guess that goes wrong costs a short row.
                leak[i] += share * leak[k]
                for j in unordered(k + 1, size):
                    row[j] += share * pivot_row[j]
        spend((size - k) * (size - k) // 6)


def substitute(factors: Factors, b: Floats, x: Floats, transpose: bool) -> None:
    with scratch():
        y = like(b[0], factors.size)
        for i in range(factors.size):
            y[i] = b[factors.order[i]]
        if transpose:
            _substitute_transposed(factors, y)
        else:
            _substitute(factors, y)
        for i in range(factors.size):
            x[factors.order[i]] = y[i]
    spend(2 * factors.lower.first[factors.size] + 8 * factors.size)


def _gathered(triangle: Triangle, i: int, y: Floats) -> float:
    total = y[i]
    for slot in range(triangle.first[i], triangle.first[i + 1]):
        total += triangle.value[slot] * y[triangle.column[slot]]
    return total


def _scatter(triangle: Triangle, i: int, y: Floats) -> None:
    for slot in range(triangle.first[i], triangle.first[i + 1]):
        y[triangle.column[slot]] += triangle.value[slot] * y[i]


def _substitute(factors: Factors, y: Floats) -> None:
    sparse, dense = factors.sparse, factors.size - factors.sparse
    last, block = y[sparse:], factors.block
    for i in range(factors.size):
        y[i] = _gathered(factors.lower, i, y)
    for j in range(dense):
        for i in range(j + 1, dense):
            last[i] += block[i * dense + j] * last[j]
    for j in range(dense - 1, -1, -1):
        last[j] *= factors.inverse[sparse + j]
        for i in range(j):
            last[i] += block[i * dense + j] * last[j]
    for i in range(sparse - 1, -1, -1):
        y[i] = _gathered(factors.upper, i, y) * factors.inverse[i]


def _substitute_transposed(factors: Factors, y: Floats) -> None:
    sparse, dense = factors.sparse, factors.size - factors.sparse
    last, block = y[sparse:], factors.block
    for i in range(sparse):
        y[i] *= factors.inverse[i]
        _scatter(factors.upper, i, y)
    for i in range(dense):
        last[i] *= factors.inverse[sparse + i]
        for j in range(i + 1, dense):
            last[j] += block[i * dense + j] * last[i]
    for i in range(dense - 1, -1, -1):
        for j in range(i):
            last[j] += block[i * dense + j] * last[i]
    for i in range(factors.size - 1, -1, -1):
        _scatter(factors.lower, i, y)
