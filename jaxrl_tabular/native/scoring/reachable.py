"""Which entries of a learner's table count."""

from jaxrl_tabular.compiler.routines import Flags, Floats, ints
from jaxrl_tabular.native.chains.reading import Table, read


def mark_reachable(table: Table, taken: Flags, start: Floats, limit: int, reached: Flags) -> int:
    """The states in which an agent can have to act, if it takes only the actions `taken`."""
    rows, found, done = read(table), 0, 0
    queue, time = ints(rows.states), ints(rows.states)
    for state in range(rows.states):
        reached[state], queue[found], time[state] = start[state] > 0, state, 1
        found += 1 if start[state] > 0 else 0
    while done < found and time[queue[done]] < limit:
        state, done = queue[done], done + 1
        for pair in range(state * rows.actions, (state + 1) * rows.actions):
            if not taken[pair]:
                continue
            successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
            for k in range(rows.end[pair] - rows.begin[pair]):
                other = successor[k]
                if other < rows.states and probability[k] > 0 and not reached[other]:
                    reached[other], time[other], queue[found] = True, time[state] + 1, other
                    found += 1
    return found
