"""One factor of a transition, applied along its own axis of the states."""

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    Record,
    filled,
    flat,
    floats,
    in_parallel,
    ints,
    lanes,
    spend,
    unordered,
)
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.native.chains.graph import accumulate

# A dense product keeps the sums of so many lines and rows in registers.
_LINES, _ROWS = 4, 2 * LANES


class Matrix(Record):
    """It takes an array of shape [outer, columns, inner] to one of [outer, rows, inner].

    A *line* is the part of either that has one outer and one inner index.
    """

    outer: int
    rows: int
    columns: int
    inner: int
    begin: Ints  # Row i has the entries from `begin[i]` up to `begin[i + 1]`, which are above 0.
    column: Ints
    weight: Floats
    is_dense: bool  # Whether a row's entries are in the order of their columns
    panels: Lanes  # If it `has_panels`: `_ROWS` rows at a time, column by column
    sums: Lanes  # Room for their products

    def has_panels(self) -> bool:
        return self.is_dense and self.outer * self.inner > 1

    def size(self) -> int:
        return self.outer * self.rows * self.inner

    def edges(self) -> int:
        """The entries that it would have if it were formed for all its lines."""
        return self.outer * self.begin[self.rows] * self.inner

    def work(self) -> int:
        if self.has_panels():
            return self.size() * (self.columns // 32 + 2)
        return self.edges() // min(self.inner, 4) + 2 * self.size()

    def row_of(self, place: int) -> int:
        """For a place in the result."""
        return place // self.inner % self.rows

    def line_of(self, place: int) -> int:
        """Where its line begins in the argument. The entries of that are `inner` apart."""
        return place // (self.inner * self.rows) * self.columns * self.inner + place % self.inner

    def apply(self, x: Floats, into: Floats) -> None:
        if self.has_panels():
            groups = _parts(self.outer * self.inner, _LINES)
            in_parallel(_dense_products, groups, self.work(), self, x, into)
        else:
            in_parallel(_sparse_products, self.outer * self.rows, self.work(), self, x, into)


def _parts(count: int, size: int) -> int:
    return (count + size - 1) // size


def empty_matrix(
    outer: int, rows: int, columns: int, inner: int, entries: int, is_dense: bool
) -> Matrix:
    vectors = 2 * _parts(rows, _ROWS) if is_dense and outer * inner > 1 else 0
    return Matrix(
        outer=outer,
        rows=rows,
        columns=columns,
        inner=inner,
        begin=ints(rows + 1),
        column=ints(entries),
        weight=floats(entries),
        is_dense=is_dense,
        panels=lanes(vectors * columns),
        sums=lanes(vectors * _LINES * _parts(outer * inner, _LINES)),
    )


def read_matrix(
    matrix: Matrix, width: int, offsets: Ints, column: Ints, probability: Floats
) -> bool:
    """Each row is divided by its sum. Gives whether all are distributions."""
    valid, count, longest = True, 0, width
    if width == 0:
        for row in range(matrix.rows):
            longest = max(longest, offsets[row + 1] - offsets[row])
    for row in range(matrix.rows):
        first = row * width if width > 0 else offsets[row]
        last = first + width if width > 0 else offsets[row + 1]
        total, matrix.begin[row] = 0.0, count
        for k in unordered(first, last):
            total += probability[k]
        valid, share = valid and sums_to_one(total, longest), 1 / total
        for k in range(first, last):
            own = k - first if matrix.is_dense else column[k]
            if probability[k] > 0 and 0 <= own < matrix.columns:
                matrix.column[count], matrix.weight[count] = own, share * probability[k]
                count += 1
            elif probability[k] != 0:
                valid = False
    matrix.begin[matrix.rows] = count
    spend(2 * count)
    _lay_panels(matrix)
    return valid


def transpose(matrix: Matrix, into: Matrix) -> None:
    begin, entries = filled(into.begin, into.rows, 0), matrix.begin[matrix.rows]
    for entry in range(entries):
        begin[matrix.column[entry]] += 1
    accumulate(begin, into.rows)
    for row in range(matrix.rows - 1, -1, -1):
        for entry in range(matrix.begin[row], matrix.begin[row + 1]):
            begin[matrix.column[entry]] = slot = begin[matrix.column[entry]] - 1
            into.column[slot], into.weight[slot] = row, matrix.weight[entry]
    spend(4 * entries)
    _lay_panels(into)


def _lay_panels(matrix: Matrix) -> None:
    if not matrix.has_panels():
        return
    panels = filled(flat(matrix.panels), _parts(matrix.rows, _ROWS) * _ROWS * matrix.columns, 0.0)
    for row in range(matrix.rows):
        first = row // _ROWS * _ROWS * matrix.columns + row % _ROWS
        for entry in range(matrix.begin[row], matrix.begin[row + 1]):
            panels[first + matrix.column[entry] * _ROWS] = matrix.weight[entry]


def _sparse_products(matrix: Matrix, x: Floats, into: Floats, start: int, end: int) -> float:
    inner, column, weight = matrix.inner, matrix.column, matrix.weight
    outer, row = start // matrix.rows, start % matrix.rows
    for place in range(start, end):
        first, last = matrix.begin[row], matrix.begin[row + 1]
        given, total = x[outer * matrix.columns * inner :], 0.0
        if inner > 1:
            sums = filled(into[place * inner :], inner, 0.0)
            for entry in range(first, last):
                share, terms = weight[entry], given[column[entry] * inner :]
                for k in unordered(0, inner):
                    sums[k] += share * terms[k]
        elif last > first and matrix.is_dense and last - first == matrix.columns:
            for k in unordered(0, matrix.columns):
                total += weight[first + k] * given[k]
            into[place] = total
        else:
            for entry in unordered(first, last):
                total += weight[entry] * given[column[entry]]
            into[place] = total
        row += 1
        if row == matrix.rows:
            outer, row = outer + 1, 0
    return 0.0


def _line(matrix: Matrix, line: int, length: int) -> int:
    """Where it begins in an array whose lines have this length. Past the last, that repeats."""
    own = min(line, matrix.outer * matrix.inner - 1)
    return own // matrix.inner * length * matrix.inner + own % matrix.inner


def _dense_products(matrix: Matrix, x: Floats, into: Floats, start: int, end: int) -> float:
    columns, inner, vectors = matrix.columns, matrix.inner, 2 * _parts(matrix.rows, _ROWS)
    for group in range(start, end):
        line = group * _LINES
        a, b = x[_line(matrix, line, columns) :], x[_line(matrix, line + 1, columns) :]
        c, d = x[_line(matrix, line + 2, columns) :], x[_line(matrix, line + 3, columns) :]
        for vector in range(0, vectors, 2):
            panel, sums = matrix.panels[vector * columns :], matrix.sums[line * vectors + vector :]
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = 0.0 * panel[0]
            for k in range(columns):
                low, high, place = panel[2 * k], panel[2 * k + 1], k * inner
                a0, a1 = a0 + a[place] * low, a1 + a[place] * high
                b0, b1 = b0 + b[place] * low, b1 + b[place] * high
                c0, c1 = c0 + c[place] * low, c1 + c[place] * high
                d0, d1 = d0 + d[place] * low, d1 + d[place] * high
            sums[0], sums[1], sums[vectors], sums[vectors + 1] = a0, a1, b0, b1
            sums[2 * vectors], sums[2 * vectors + 1] = c0, c1
            sums[3 * vectors], sums[3 * vectors + 1] = d0, d1
        for own in range(line, min(line + _LINES, matrix.outer * inner)):
            found, result = (
                flat(matrix.sums)[own * vectors * LANES :],
                _line(matrix, own, matrix.rows),
            )
            for row in unordered(0, matrix.rows):
                into[result + row * inner] = found[row]
    return 0.0
