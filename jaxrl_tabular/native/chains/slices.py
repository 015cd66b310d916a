"""A sparse matrix in slices of `LANES` rows, with a row in each lane.

Making one costs a few passes over the entries. A product then takes a fraction of a pass, since
short rows no longer need a loop each.
"""

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    Record,
    column,
    filled,
    flat,
    ints,
    lanes,
    spend,
)

MOST_PADDING = 3  # The room that slices may take, over that of the entries


class Slices(Record):
    count: int
    first: Ints  # Each slice's first vector
    length: Ints  # Of each row so far
    index: Ints  # The columns, `LANES` for each vector
    weight: Lanes

    def append(self, row: int, index: int, weight: float) -> None:
        place = (self.first[row // LANES] + self.length[row]) * LANES + row % LANES
        self.index[place], flat(self.weight)[place] = index, weight
        self.length[row] += 1

    def times(self, slice: int, x: Floats) -> Lanes:
        total = 0.0
        for k in range(self.first[slice], self.first[slice + 1]):
            weight = self.weight[k]
            total += weight * column(weight, x, self.index[k * LANES :], 1)
        return total


def empty_slices(count: int, lengths: Ints, zero: int, most: int) -> Slices:
    """For rows of these lengths; or no slices, if they would need room for over `most` entries.

    The padding reads entry `zero` of a vector, which must be finite.
    """
    first, vectors = ints(count + 1), 0
    for slice in range(count):
        first[slice], longest = vectors, 0
        for row in range(slice * LANES, (slice + 1) * LANES):
            longest, lengths[row] = max(longest, lengths[row]), 0
        vectors += longest
    first[count] = vectors
    if vectors * LANES > most:
        count = vectors = 0
    spend(4 * vectors * LANES)
    return Slices(
        count=count,
        first=first,
        length=lengths,
        index=filled(ints(vectors * LANES), vectors * LANES, zero),
        weight=filled(lanes(vectors), vectors, 0.0),
    )
