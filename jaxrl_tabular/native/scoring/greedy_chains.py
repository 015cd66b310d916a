"""The routines of `greedy_value`, for runs on one model."""

import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import (
    LANES,
    Floats,
    Ints,
    Lanes,
    Record,
    column,
    copied,
    filled,
    flags,
    flat,
    floats,
    ints,
    lanes,
    like,
    scratch,
    unordered,
)
from jaxrl_tabular.native.chains.elimination import eliminate, room_for_factors, substitute
from jaxrl_tabular.native.chains.iteration import ROUNDING_FLOOR, Target
from jaxrl_tabular.native.chains.long_run import gains, inflow, is_trusted, long_run
from jaxrl_tabular.native.chains.ordering import ordered
from jaxrl_tabular.native.chains.policies import (
    Followed,
    all_states,
    closed_states,
    doomed_states,
    follow_within,
)
from jaxrl_tabular.native.chains.rows import Rows, Table, read, read_states, unread
from jaxrl_tabular.native.chains.solver import (
    NEGLIGIBLE,
    analyse,
    no_experience,
    reach,
    solve,
    solver_of,
)
from jaxrl_tabular.native.scoring.shared import (
    iterate_under,
    shared_by,
    sharing_budget,
    values_under,
)

_ACCURACY = 1e-6  # At discount 1, as a share of a state's scale
_FAR_OFF = 1e6  # In tolerances. The rounding of such a guess would count.
_ENDLESS = 1e100  # Only a loop that pays for ever gets so far before the faint leak ends it.


class Runs(Record):
    """Each array has a row for each run. The last two are the results."""

    count: int
    shares: Floats
    q: Floats
    guess: Floats
    tolerance: Floats
    value: Floats
    values: Floats

    def part(self, table: Table, first: int, most: int) -> "Runs":
        """The results stay where they are, since each part has its own."""
        return replace(
            self,
            count=min(most, self.count - first),
            shares=self.shares[first:],
            q=self.q[first * table.states * table.actions :],
            guess=self.guess[first * table.states :],
            tolerance=self.tolerance[first:],
        )

    def has_value(self, table: Table, run: int) -> bool:
        pairs, legal, wrong = table.states * table.actions, table.legal, 0
        q = self.q[run * pairs :]
        for pair in unordered(0, pairs if self.tolerance[run] >= 0 else 0):
            wrong += legal[pair] * (not abs(q[pair]) < math.inf)
        return self.tolerance[run] >= 0 and wrong == 0


class Reached(Record):
    """The states that a policy reaches, in order."""

    size: int
    members: Ints
    place: Ints
    weights: Floats

    def followed(self, rows: Rows) -> Followed:
        return follow_within(rows, self.weights, self.members, self.size, self.place)


def is_cheap_to_share(table: Table, start: Floats) -> int:
    rows, pairs = unread(table), table.states * table.actions
    reached = reached_by(table, rows, start, filled(floats(pairs), pairs, 0.0))
    if not rows.valid:
        return 0
    chain = reached.followed(rows).chain
    return 0 + (ordered(chain, sharing_budget(chain, table.longest == 1)).sparse >= 0)


def score_part(
    table: Table, start: Floats, average: bool, runs: Runs, first: int, most: int
) -> int:
    table.discount = 1.0 if average else table.discount
    score(table, average, start, runs.part(table, first, most))
    return 1


def score(table: Table, average: bool, start: Floats, runs: Runs) -> None:
    states, pairs, wanted, count = table.states, table.states * table.actions, ints(runs.count), 0
    for run in range(runs.count):
        runs.value[run], wanted[count] = math.nan, run
        count += runs.has_value(table, run)
    copied(runs.values, runs.count * states, runs.guess)
    exact = count > 0 and runs.shares[wanted[0]] > 0
    if exact and (count > 1 or average or table.discount == 1):
        _score_together(table, average, start, runs, wanted, count)
        return
    if count > 0 and not exact and table.discount < 1 and table.actions <= LANES:
        if count > 2:
            count = _iterate(table, start, runs, wanted, count, lanes(1), LANES)
        else:
            count = _iterate(table, start, runs, wanted, count, floats(1), 1)
    for number in range(count):
        run = wanted[number]
        with scratch():
            q, values = (
                copied(floats(pairs), pairs, runs.q[run * pairs :]),
                runs.values[run * states :],
            )
            tolerance = -1.0 if exact else runs.tolerance[run]
            runs.value[run] = _score_one(table, average, start, q, values, tolerance)


def _score_together(
    table: Table, average: bool, start: Floats, runs: Runs, wanted: Ints, count: int
) -> None:
    rows, actions, pairs = unread(table), table.actions, table.states * table.actions
    reached = reached_by(table, rows, start, filled(floats(pairs), pairs, 0.0))
    size, members = reached.size, reached.members
    shared = shared_by(rows, reached.followed(rows).chain, members, reached.place)
    weights, x, total = lanes(size * actions), lanes(size), lanes(1)
    for group in range((count + LANES - 1) // LANES):
        _greedy_weights(
            rows,
            members,
            size,
            runs,
            wanted[group * LANES :],
            count - group * LANES,
            weights,
            LANES,
        )
        with scratch():
            values_under(rows, shared, weights, x)
        total[0] = 0.0
        for i in range(size):
            total[0] += start[members[i]] * x[i]
        for lane in range(min(LANES, count - group * LANES)):
            runs.value[wanted[group * LANES + lane]] = earned(
                flat(total)[lane], rows.discount, average
            )


def earned(total: float, discount: float, average: bool) -> float:
    """The value or the gain, from the `total` of a chain that has the faint leak of `shared`."""
    if average:
        return total * NEGLIGIBLE
    return total * math.inf if discount == 1 and abs(total) > _ENDLESS else total


def _iterate(
    table: Table, start: Floats, runs: Runs, wanted: Ints, count: int, met: Lanes, width: int
) -> int:
    """Gives how many runs are left, whose chains mix slowly. They move to the front of `wanted`.

    `met` is room for one number of the kind to work in, which has `width` lanes.
    """
    rows, states, left = read(table), table.states, 0
    members, weights = all_states(states), like(met[0], states * rows.actions)
    x, tolerance = filled(like(met[0], states + 1), states + 1, 0.0), like(met[0], 1)
    for group in range((count + width - 1) // width if rows.valid else 0):
        own, used = wanted[group * width :], min(width, count - group * width)
        _greedy_weights(rows, members, states, runs, own, used, weights, width)
        for lane in range(width):
            run = own[min(lane, used - 1)]
            flat(tolerance)[lane] = runs.tolerance[run]
            for state in range(states):
                guess = runs.values[run * states + state]
                flat(x)[state * width + lane] = _if_near(guess, runs.tolerance[run])
        with scratch():
            met[0] = iterate_under(rows, weights, x, tolerance[0])
        for lane in range(used):
            run, total = own[lane], 0.0
            for state in range(states):
                runs.values[run * states + state] = value = flat(x)[state * width + lane]
                total += start[state] * value
            runs.value[run], wanted[left] = total, run
            left += flat(met)[lane] == 0
    return left if rows.valid else count


def _if_near(guess: float, tolerance: float) -> float:
    return guess if abs(guess) < _FAR_OFF * tolerance else 0.0


def _greedy_weights(
    rows: Rows,
    members: Ints,
    size: int,
    runs: Runs,
    which: Ints,
    count: int,
    weights: Lanes,
    width: int,
) -> None:
    """The first runs of `which` get a lane each. Spare lanes repeat the last."""
    actions, pairs, q, own = rows.actions, rows.states * rows.actions, runs.q, ints(width)
    for lane in range(width):
        own[lane] = which[min(lane, count - 1)]
    for i in range(size):
        first, state = members[i] * actions, weights[i * actions :]
        for action in range(actions):
            state[action] = column(state[0], q[first + action :], own, pairs)
        _share_ties(rows, first, state)


def _share_ties(rows: Rows, first: int, q: Floats) -> None:
    """One state's Q in each lane becomes its greedy policy."""
    ties = 0.0 * (q[0] > 0)
    best = ties - math.inf
    for action in range(rows.actions):
        if rows.reward[first + action] > -math.inf:
            best = max(best, q[action])
    for action in range(rows.actions):
        q[action] = (q[action] == best) * (rows.reward[first + action] > -math.inf)
        ties += q[action]
    share = 1 / max(ties, 1.0)
    for action in range(rows.actions):
        q[action] *= share


def _score_one(
    table: Table, average: bool, start: Floats, q: Floats, values: Floats, tolerance: float
) -> float:
    """`values` are a guess, and are updated. A `tolerance` below 0 asks for elimination."""
    rows = unread(table)
    reached = reached_by(table, rows, start, q)
    if not rows.valid:
        return math.nan
    size, members = reached.size, reached.members
    followed, x = reached.followed(rows), floats(size)
    if average:
        found = long_run(followed.chain, inflow(followed.chain), no_experience())
        x = gains(found, followed.reward)
        solved = is_trusted(found)
    elif rows.discount == 1:
        solved = _total(followed, x)
    elif tolerance < 0:
        chain, solved = followed.chain, True
        factors = eliminate(chain, room_for_factors(chain, ordered(chain, math.inf)))
        substitute(factors, followed.reward, x, False)
    else:
        for i in range(size):
            x[i] = _if_near(values[members[i]], tolerance)
        allowed = filled(floats(size), size, (1 - rows.discount) * tolerance / 2 + NEGLIGIBLE)
        target = Target(absolute=allowed, relative=ROUNDING_FLOOR, slack=1.0)
        solved = reach(
            solver_of(followed.chain, no_experience()), followed.reward, x, target, False
        )
    total = 0.0
    for i in range(size):
        values[members[i]] = x[i]
        total += start[members[i]] * x[i] if start[members[i]] > 0 else 0.0
    return total if solved else math.nan


def reached_by(table: Table, rows: Rows, start: Floats, q: Floats) -> Reached:
    """Of `rows`, only these states are read, and of those only the greedy actions."""
    greedy = replace(table, legal=flags(table.states * table.actions))
    states, found, done = rows.states, 0, 0
    members, place, weights = ints(states + 1), ints(states + 1), floats(states * rows.actions)
    for state in range(states):
        place[state], members[found] = (start[state] > 0) - 1, state
        found += start[state] > 0
    place[states] = 0
    while done < found:
        state, done = members[done], done + 1
        first, best, ties = state * rows.actions, -math.inf, 0
        for pair in range(first, first + rows.actions):
            best = max(best, q[pair] if table.legal[pair] else -math.inf)
        for pair in range(first, first + rows.actions):
            greedy.legal[pair] = table.legal[pair] * (q[pair] == best) > 0
        read_states(greedy, rows, state, state + 1)
        for pair in range(first, first + rows.actions):
            ties += rows.reward[pair] > -math.inf
        for pair in range(first, first + rows.actions):
            weights[pair] = 0.0
            if rows.reward[pair] > -math.inf:
                weights[pair] = 1 / ties
                successor, probability = rows.successors(pair), rows.probability[rows.begin[pair] :]
                for k in range(rows.end[pair] - rows.begin[pair]):
                    if place[successor[k]] < 0 and probability[k] > 0:
                        place[successor[k]], members[found], found = 0, successor[k], found + 1
    size, place[states] = 0, -1
    for state in range(states + 1):
        if place[state] >= 0:
            members[size], place[state], size = state, size, size + 1
        else:
            place[state] = found
    return Reached(size=size, members=members, place=place, weights=weights)


def _total(followed: Followed, x: Floats) -> bool:
    chain, solver = followed.chain, solver_of(followed.chain, no_experience())
    parts = analyse(solver)
    closed = closed_states(chain, parts)
    doomed = doomed_states(followed, parts, closed)
    for i in range(chain.size):
        followed.reward[i] = 0.0 if doomed[i] else followed.reward[i]
    solved = solve(solver, followed.reward, x, False, _ACCURACY)
    for i in range(chain.size):
        x[i] = -math.inf if doomed[i] else x[i]
    return solved
