"""Sweeps over a chain. Only each state's true residual tells them that they are done."""

import math
from abc import abstractmethod

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    floats,
    in_parallel,
    spent,
    unordered,
)
from jaxrl_tabular.native.chains.chain import Chain, Geometry, geometry
from jaxrl_tabular.native.chains.schedule import Schedule, arranged, in_order, unarranged

ROUNDING_FLOOR = 2.0**-49  # Of a residual, as a share of the terms that cancel in it
_SWEEPS_BETWEEN_CHECKS = 4
_FAST_MIXING = 1.25  # A backup of all states at once must shrink the residual so many times.
# The standard deviation of the leaks, over their mean, up to which they count as alike
_SPREAD_FOR_VALUES, _SPREAD_FOR_VISITS = 0.75, 0.005
_COMMON_SHARE = 0.5
_LONG_CHAIN, _LONG_ROW = 4096, 32
_BLOCK_WORK, _MOST_BLOCKS = 2**13, 64


class Tolerance(Record):
    """A state's residual may be `slack * (absolute[state] + relative * |x|)`, or mere rounding."""

    absolute: Floats  # Above 0
    relative: float
    slack: float


class Sweeper(Record):
    """Linear equations, whose solution is the fixed point of a sweep.

    Threads take whole blocks of states, so that a sum does not depend on how many there are.
    """

    size: int
    blocks: int
    sums: Floats  # Two for each block

    @abstractmethod
    def sweep(self, b: Floats, x: Floats, downward: bool) -> None:
        """In place."""

    @abstractmethod
    def is_short(self, state: int, x: float, change: float) -> bool:
        """Whether a value that a sweep would change by so much seems short of its tolerance."""

    def first(self, block: int) -> int:
        return block * self.size // self.blocks

    def keep_sums(self, block: int, one: float, other: float) -> None:
        self.sums[2 * block], self.sums[2 * block + 1] = one, other

    def totals(self) -> tuple[float, float]:
        """Of what the blocks last kept."""
        one = other = 0.0
        for block in range(self.blocks):
            one, other = one + self.sums[2 * block], other + self.sums[2 * block + 1]
        return one, other


class System(Sweeper):
    chain: Chain
    b: Floats
    tolerance: Tolerance
    work: int  # Of a sweep
    moves: Geometry
    schedule: Schedule
    residual: Floats

    def sweep(self, b: Floats, x: Floats, downward: bool) -> None:
        """Gauss-Seidel. It carries values furthest if it meets a state after its successors."""
        schedule = self.schedule
        in_parallel(_sweep_stretches, schedule.stretches, self.work, self, b, x, downward)
        for turn in range(schedule.stretches):
            first, last = schedule.seam_at(turn, downward)
            _sweep_turns(self, b, x, downward, first, last)

    def is_short(self, state: int, x: float, change: float) -> bool:
        tolerance = self.tolerance
        share = tolerance.slack * tolerance.relative + ROUNDING_FLOOR
        left = (2 * abs(change) - share * abs(x)) * self.chain.diagonal[state]
        return left > tolerance.slack * tolerance.absolute[state]

    def goes_down(self, turn: int) -> bool:
        """Sweeps alternate where about as many moves go up as down."""
        if 0.2 < self.moves.upward < 0.8 and not self.moves.is_scattered:
            return turn % 2 == 0
        return self.moves.upward > 0.5


def blocks_for(work: int) -> int:
    return min(2 * (work // _BLOCK_WORK) + 1, _MOST_BLOCKS)


def system_of(chain: Chain, b: Floats, tolerance: Tolerance) -> System:
    work, moves, schedule = chain.sweep_work(), geometry(chain), in_order(0)
    blocks = blocks_for(work)
    if chain.size >= _LONG_CHAIN and not moves.is_scattered:
        schedule = unarranged(chain.size)
        in_parallel(_mark_seams, schedule.stretches, work // 4, chain, schedule)
        schedule = arranged(schedule, True)
    else:
        schedule = in_order(chain.size)
    return System(
        size=chain.size,
        chain=chain,
        b=b,
        tolerance=tolerance,
        work=work // 2 if schedule.stretches > 1 else work,
        moves=moves,
        schedule=schedule,
        residual=floats(chain.size),
        blocks=blocks,
        sums=floats(2 * blocks),
    )


def _mark_seams(chain: Chain, schedule: Schedule, start: int, end: int) -> float:
    target, in_seam = chain.target, schedule.in_seam
    for stretch in range(start, end):
        first, last = schedule.first(stretch), schedule.first(stretch + 1)
        for state in range(first, last):
            if schedule.is_hub(chain.end[state] - chain.begin[state]):
                in_seam[state] = True
                continue
            for edge in range(chain.begin[state], chain.end[state]):
                if not first <= target[edge] < last:
                    in_seam[target[edge]] = True
    return 0.0


def _sweep_stretches(
    system: System, b: Floats, x: Floats, downward: bool, start: int, end: int
) -> float:
    schedule = system.schedule
    for stretch in range(start, end):
        _sweep_turns(system, b, x, downward, schedule.first(stretch), schedule.seam[stretch])
    return 0.0


def _sweep_turns(
    system: System, b: Floats, x: Floats, downward: bool, start: int, end: int
) -> None:
    chain, order = system.chain, system.schedule.order
    begins, ends, weight, target = chain.begin, chain.end, chain.weight, chain.target
    turn, step = end - 1 if downward else start, -1 if downward else 1
    for _ in range(end - start):
        state, turn = order[turn], turn + step
        total = b[state]
        for edge in range(begins[state], ends[state]):
            total += weight[edge] * x[target[edge]]
        x[state] = total * (1 / chain.diagonal[state])


def relative_residual(system: System, x: Floats) -> float:
    """The largest residual, over what its state is allowed.

    The system keeps the residuals, and the `totals` of them and of their magnitudes.
    """
    return in_parallel(_check_blocks, system.blocks, system.work, system, x)


def _check_blocks(system: System, x: Floats, start: int, end: int) -> float:
    chain, tolerance, worst = system.chain, system.tolerance, 0.0
    begins, ends, weight, target = chain.begin, chain.end, chain.weight, chain.target
    slack, share = tolerance.slack, tolerance.slack * tolerance.relative / 2 + ROUNDING_FLOOR
    is_first_of_a_thread = (start == 0) != (end == system.blocks)
    if is_first_of_a_thread and system.moves.is_scattered and not _is_finite(x, chain.size):
        worst = math.nan
    for block in range(start, end):
        total = magnitude = 0.0
        for state in range(system.first(block), system.first(block + 1)):
            if ends[state] - begins[state] == chain.size - 1 >= _LONG_ROW:
                ahead, size = _ahead_of_all(chain, state, x)
            else:
                ahead, size = _ahead(weight, target, begins[state], ends[state], x)
            own, b = chain.diagonal[state] * x[state], system.b[state]
            residual = b + ahead - own
            allowed = slack * tolerance.absolute[state] + share * (abs(b) + size + abs(own))
            system.residual[state], ratio = residual, abs(residual) / allowed
            worst = ratio if ratio > worst else worst
            total, magnitude = total + residual, magnitude + abs(residual)
        system.keep_sums(block, total, magnitude)
        if not magnitude < math.inf:
            worst = math.nan
    return worst


def _is_finite(x: Floats, size: int) -> bool:
    """Read in order, what other cores have written reaches this one's cache much sooner."""
    faults = 0
    for i in unordered(0, size):
        faults += 0 if abs(x[i]) < math.inf else 1
    return faults == 0


def _ahead(weight: Floats, target: Ints, edge: int, end: int, x: Floats) -> tuple[float, float]:
    """The weighted sums of x and of |x|."""
    if end - edge >= _LONG_ROW:
        return _ahead_by_fours(weight[edge:], target[edge:], end - edge, x)
    total = size = 0.0
    for k in range(edge, end):
        term = weight[k] * x[target[k]]
        total += term
        size += abs(term)
    return total, size


def _ahead_of_all(chain: Chain, state: int, x: Floats) -> tuple[float, float]:
    """An edge to every other state needs no look-up, if they turn out to be in order."""
    weight, target = chain.weight[chain.begin[state] :], chain.target[chain.begin[state] :]
    total, size, strays = 0.0, 0.0, 0
    for skipped in range(2):  # The states below this one, and then those above it
        first, last = state if skipped > 0 else 0, chain.size - 1 if skipped > 0 else state
        for k in unordered(first, last):
            term = weight[k] * x[k + skipped]
            total += term
            size += abs(term)
            strays += 0 if target[k] == k + skipped else 1
    if strays > 0:
        return _ahead_by_fours(weight, target, chain.size - 1, x)
    return total, size


def _ahead_by_fours(weight: Floats, target: Ints, count: int, x: Floats) -> tuple[float, float]:
    """Fewer additions then wait for one another."""
    total = size = 0.0
    for k in range(0, count - 3, 4):
        a, b = weight[k] * x[target[k]], weight[k + 1] * x[target[k + 1]]
        c, d = weight[k + 2] * x[target[k + 2]], weight[k + 3] * x[target[k + 3]]
        total += (a + b) + (c + d)
        size += (abs(a) + abs(b)) + (abs(c) + abs(d))
    for k in range(count - count % 4, count):
        total += weight[k] * x[target[k]]
        size += abs(weight[k] * x[target[k]])
    return total, size


def _typical_leak(chain: Chain, transpose: bool) -> float:
    """The mean over the states that go on, or 0 if they differ too much for that to tell."""
    count = total = squares = 0.0
    for state in unordered(0, chain.size):
        leak = chain.leak[state]
        goes_on = leak < 1 or transpose
        count += 1.0 if goes_on else 0.0
        total += leak if goes_on else 0.0
        squares += leak * leak if goes_on else 0.0
    spread = _SPREAD_FOR_VISITS if transpose else _SPREAD_FOR_VALUES
    return total / count if count * squares < (1 + spread * spread) * total * total else 0.0


def _step_and_level(system: System, x: Floats, leak: float, transpose: bool) -> None:
    """A backup of all states at once, and then the sum of all later ones' common part.

    That part fades only as fast as the chain leaks, and the rest as fast as it mixes. Values get a
    constant. Visits get their missing total in proportion, which keeps zeros as they are.
    """
    size, missing = system.chain.size, system.totals()[0] / leak
    level, growth = missing / size, 0.0
    if transpose:
        level = mass = 0.0
        for state in unordered(0, size):
            mass += abs(x[state] + system.residual[state])
        growth = missing / mass if mass > 0 else 0.0
    in_parallel(_step_states, size, size // 2, system, level, growth, x)


def _step_states(
    system: System, level: float, growth: float, x: Floats, start: int, end: int
) -> float:
    leak, residual = system.chain.leak, system.residual
    for state in unordered(start, end):
        stepped = x[state] + residual[state]
        x[state] = stepped + (1 - leak[state]) * (level + growth * abs(stepped))
    return 0.0


def _is_mostly_common(system: System) -> bool:
    """Whether the mean of the residuals is most of them, by their squares."""
    size, total, squares = system.chain.size, system.totals()[0], 0.0
    for state in unordered(0, size):
        squares += system.residual[state] * system.residual[state]
    return total * total > _COMMON_SHARE * size * squares


def relax(system: System, x: Floats, transpose: bool, budget: float, alternative: float) -> bool:
    """Sweep until the tolerance is met, the budget is spent, or the `alternative` costs less."""
    deadline, moves = spent() + budget, system.moves
    typical = _typical_leak(system.chain, transpose)
    leak = typical if moves.is_scattered else 0.0
    before, rounds = math.inf, 0
    while True:
        started, rounds = spent(), rounds + 1
        if leak == 0:
            for turn in range(min(rounds, _SWEEPS_BETWEEN_CHECKS)):
                if turn == 0 or spent() < deadline:
                    system.sweep(system.b, x, system.goes_down(rounds + turn))
        worst = relative_residual(system, x)
        if leak > 0:
            _step_and_level(system, x, leak, transpose)
        if not worst > 1:
            return True
        if leak == 0 and rounds == 1 and typical > 0 and _is_mostly_common(system):
            _step_and_level(system, x, typical, transpose)
        work = spent() - started
        crawls = rounds > 2 and math.log(worst) * work > math.log(before / worst) * alternative
        if leak > 0 and rounds > 3 and before < _FAST_MIXING * worst:
            leak, rounds = 0.0, 0
        elif spent() + work > deadline or (crawls and leak == 0):
            return False
        before = worst
