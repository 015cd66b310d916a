"""The step from an afterstate to a state, taken one factor at a time."""

from typing import Any

from jaxrl_tabular.compiler.routines import Floats, Record, floats, like
from jaxrl_tabular.native.factored.matrices import Matrix, empty_matrix, read_matrix, transpose
from jaxrl_tabular.native.factored.table import FactoredTable


class Transition(Record):
    count: int  # Of its matrices
    matrices: Any  # In the order in which they take the states' values to the afterstates'
    transposes: Any
    has_transposes: bool  # They are made when they are first needed.
    afterstates: int
    widest: int  # Of the arrays on the way
    halfway: Floats  # Room for two of those
    terms: int  # The most that a mean adds up, one matrix after another
    work: int  # Of a product
    edges: int  # Of all the matrices, on all their lines

    def means(self, values: Floats, into: Floats) -> None:
        """For each afterstate, of the next state's value."""
        given = values
        for i in range(self.count):
            result = into if i == self.count - 1 else self.halfway[i % 2 * self.widest :]
            self.matrices[i].apply(given, result)
            given = result

    def push(self, visits: Floats, into: Floats) -> None:
        """The transpose, which takes visits to the afterstates on to the states."""
        self.make_transposes()
        given = visits
        for i in range(self.count - 1, -1, -1):
            result = into if i == 0 else self.halfway[i % 2 * self.widest :]
            self.transposes[i].apply(given, result)
            given = result

    def make_transposes(self) -> None:
        if not self.has_transposes:
            for i in range(self.count):
                transpose(self.matrices[i], self.transposes[i])
        self.has_transposes = True


def _room_for(table: FactoredTable, i: int, is_transposed: bool) -> Matrix:
    layout = table.layout
    rows, columns = layout.rows[i], layout.columns[i]
    entries = rows * layout.width[i] if layout.width[i] > 0 else table.offsets.at(i)[rows]
    if is_transposed:
        rows, columns = columns, rows
    is_dense = layout.is_dense[i] > 0
    return empty_matrix(layout.outer[i], rows, columns, layout.inner[i], entries, is_dense)


def unread_transition(table: FactoredTable) -> Transition:
    """It has room for that of any step."""
    count, widest, example = table.matrices, table.states, empty_matrix(1, 1, 1, 1, 0, False)
    matrices, transposes = like(example, count), like(example, count)
    for i in range(count):
        matrices[i], transposes[i] = _room_for(table, i, False), _room_for(table, i, True)
        widest = max(widest, matrices[i].size())
    return Transition(
        count=count,
        matrices=matrices,
        transposes=transposes,
        has_transposes=False,
        afterstates=matrices[count - 1].size(),
        widest=widest,
        halfway=floats(2 * widest if count > 1 else 0),
        terms=0,
        work=0,
        edges=0,
    )


def read_transition(transition: Transition, table: FactoredTable, step: int) -> bool:
    """Gives whether it is valid."""
    valid, transition.has_transposes = True, False
    transition.terms = transition.work = transition.edges = 0
    for i in range(transition.count):
        matrix, block, longest = transition.matrices[i], step * transition.count + i, 0
        offsets, column = table.offsets.at(block), table.next_state.at(block)
        probability = table.probability.at(block)
        valid = read_matrix(matrix, table.layout.width[i], offsets, column, probability) and valid
        for row in range(matrix.rows):
            longest = max(longest, matrix.begin[row + 1] - matrix.begin[row])
        transition.terms += longest + 2  # With the two roundings of the division by a row's sum
        transition.work += matrix.work()
        transition.edges += matrix.edges()
    return valid


def is_same_transition(table: FactoredTable, step: int, other: int) -> bool:
    """Whether the two steps have the very same arrays."""
    is_same = True
    for i in range(table.matrices):
        own, theirs = step * table.matrices + i, other * table.matrices + i
        is_same = is_same and table.probability.start(own) == table.probability.start(theirs)
    return is_same
