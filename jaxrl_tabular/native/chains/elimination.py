"""The direct method: one state after another is removed, and its moves are passed on.

Each pivot is a sum of positive terms (Grassmann, Taksar and Heyman, 1985). So every state's answer
is accurate, however long episodes last and however rare a route is. With lanes for its numbers,
it solves several chains that have the same edges.
"""

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    anywhere,
    copied,
    filled,
    floats,
    ints,
    like,
    scratch,
    spend,
    unordered,
)
from jaxrl_tabular.native.chains.chain import Chain
from jaxrl_tabular.native.chains.graph import accumulate
from jaxrl_tabular.native.chains.ordering import ALWAYS_DENSE, DENSE_SPEED, Ordering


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
    alike: Ints  # How many rows from each on have the same later columns: a supernode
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
        alike=none,
        inverse=nothing,
        lower=empty,
        upper=empty,
        block=nothing,
    )


def room_for_factors(chain: Chain, ordering: Ordering) -> Factors:
    """It serves every chain with these edges. The ordering is used up."""
    size, sparse, number = chain.size, ordering.sparse, chain.leak[0]
    first, column = ordering.first, ordering.neighbour
    fill, place = first[sparse], ints(size)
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
    with scratch():  # Transposing again sorts each row.
        free = copied(ints(sparse), sparse, first)
        for i in range(size):
            for slot in range(lower.first[i], lower.first[i + 1]):
                column[free[lower.column[slot]]] = i
                free[lower.column[slot]] += 1
    alike = ints(sparse)
    for k in range(sparse - 1, -1, -1):
        alike[k], length = 1, first[k + 1] - first[k]
        is_nested = k + 1 < sparse and length == first[k + 2] - first[k + 1] + 1
        if is_nested and column[first[k]] == k + 1:
            alike[k] += alike[k + 1]
    return Factors(
        size=size,
        sparse=sparse,
        order=ordering.order,
        place=place,
        alike=alike,
        inverse=like(number, size),
        lower=lower,
        upper=Triangle(first=first, column=column, value=like(number, fill)),
        block=like(number, (size - sparse) * (size - sparse)),
    )


def eliminate(chain: Chain, factors: Factors) -> Factors:
    size, sparse, place = chain.size, factors.sparse, factors.place
    dense = size - sparse
    lower, upper, inverse, block = factors.lower, factors.upper, factors.inverse, factors.block
    leak, row = like(chain.leak[0], size), filled(like(chain.leak[0], size), size, 0.0)
    for i in range(size):
        state, work = factors.order[i], 8
        for edge in range(chain.begin[state], chain.end[state]):
            row[place[chain.target[edge]]] += chain.weight[edge]
        pivot, slot = chain.leak[state], lower.first[i]
        while slot < lower.first[i + 1]:
            k = lower.column[slot]
            if factors.alike[k] >= 4 and k + 4 <= i:
                first = upper.first[k:]
                u, v, w = upper.value[first[0] :], upper.value[first[1] :], upper.value[first[2] :]
                a, b, c, d = _shares(row[k:], inverse[k:], u, v, w, lower.value[slot:])
                row[k] = row[k + 1] = row[k + 2] = row[k + 3] = 0.0
                if anywhere(a + b + c + d > 0):
                    pivot += (a * leak[k] + b * leak[k + 1]) + (c * leak[k + 2] + d * leak[k + 3])
                    work += 2 * (first[4] - first[3])
                    column, x = upper.column[first[3] :], upper.value[first[3] :]
                    for j in range(first[4] - first[3]):
                        row[column[j]] += (a * u[j + 3] + b * v[j + 2]) + (c * w[j + 1] + d * x[j])
                slot += 4
                continue
            share = row[k] * inverse[k]
            lower.value[slot], row[k], slot = share, 0.0, slot + 1
            if anywhere(share > 0):
                pivot += share * leak[k]
                work += upper.first[k + 1] - upper.first[k]
                for entry in range(upper.first[k], upper.first[k + 1]):
                    row[upper.column[entry]] += share * upper.value[entry]
        leak[i], row[i] = pivot, 0.0
        if i < sparse:
            for entry in range(upper.first[i], upper.first[i + 1]):
                pivot += row[upper.column[entry]]
                upper.value[entry], row[upper.column[entry]] = row[upper.column[entry]], 0.0
            inverse[i] = 1 / pivot
        else:
            for j in range(dense):
                block[(i - sparse) * dense + j], row[sparse + j] = row[sparse + j], 0.0
        spend(work)

    eliminate_block(block, dense, leak[sparse:], inverse[sparse:])
    return factors


def as_numbered(size: int) -> Ordering:
    """It leaves all states to the dense block."""
    order = ints(size)
    for state in range(size):
        order[state] = state
    return Ordering(sparse=0, order=order, first=filled(ints(1), 1, 0), neighbour=ints(0))


def matrix_factors(size: int, inverse: Floats, block: Floats) -> Factors:
    """Those in which every state is in the block."""
    none = Triangle(
        first=filled(ints(size + 1), size + 1, 0), column=ints(0), value=like(block[0], 0)
    )
    order = as_numbered(size).order
    return Factors(
        size=size,
        sparse=0,
        order=order,
        place=order,
        alike=order,
        inverse=inverse,
        lower=none,
        upper=none,
        block=block,
    )


def eliminate_matrix(chain: Chain) -> Factors:
    """For a chain whose `weight` is a square matrix. That and the leaks are used up."""
    inverse = like(chain.leak[0], chain.size)
    eliminate_block(chain.weight, chain.size, chain.leak, inverse)
    return matrix_factors(chain.size, inverse, chain.weight)


def _shares(
    row: Floats, inverse: Floats, u: Floats, v: Floats, w: Floats, kept: Floats
) -> tuple[float, float, float, float]:
    """What a row passes to four pivots in turn. `u`, `v` and `w` begin after their diagonals.

    Taking four at once saves most of the reading and writing of the row.
    """
    a = row[0] * inverse[0]
    b = (row[1] + a * u[0]) * inverse[1]
    c = (row[2] + a * u[1] + b * v[0]) * inverse[2]
    d = (row[3] + a * u[2] + b * v[1] + c * w[0]) * inverse[3]
    kept[0], kept[1], kept[2], kept[3] = a, b, c, d
    return a, b, c, d


def eliminate_block(block: Floats, size: int, leak: Floats, inverse: Floats) -> None:
    """The diagonal gathers what returns to a state, and is never read."""
    for k in range(0, size, 4):
        later = min(k + 4, size)
        _eliminate_among(block, size, leak, inverse, k, later)
        u = block[k * size + k + 1 :]
        v, w, x = u[size + 1 :], u[2 * size + 2 :], u[3 * size + 3 :]
        for i in range(later, size):
            row = block[i * size + k :]
            a, b, c, d = _shares(row, inverse[k:], u, v, w, row)
            if size <= ALWAYS_DENSE or anywhere(a + b + c + d > 0):  # A wrong guess costs a row.
                leak[i] += (a * leak[k] + b * leak[k + 1]) + (c * leak[k + 2] + d * leak[k + 3])
                for j in unordered(0, size - later):
                    row[j + 4] += (a * u[j + 3] + b * v[j + 2]) + (c * w[j + 1] + d * x[j])
        spend(4 * (size - k) * (size - k) // DENSE_SPEED)


def _eliminate_among(
    block: Floats, size: int, leak: Floats, inverse: Floats, start: int, end: int
) -> None:
    for k in range(start, end):
        pivot_row, pivot = block[k * size :], leak[k]
        for j in range(k + 1, size):
            pivot += pivot_row[j]
        inverse[k] = 1 / pivot
        for i in range(k + 1, end):
            row = block[i * size :]
            row[k] = share = row[k] * inverse[k]
            leak[i] += share * leak[k]
            for j in unordered(k + 1, size):
                row[j] += share * pivot_row[j]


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
