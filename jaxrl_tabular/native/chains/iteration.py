"""The iterative methods. Only each state's true residual tells them that they are done."""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    Record,
    copied,
    filled,
    floats,
    in_parallel,
    scratch,
    spend,
    spent,
    unordered,
)
from jaxrl_tabular.native.chains.chain import Chain, geometry

ROUNDING_FLOOR = 2.0**-49  # Of a residual, as a share of the terms that cancel in it
_SWEEPS_BETWEEN_CHECKS = 4
_FAST_MIXING = 1.25  # A backup of all states at once must shrink the residual so many times.
_STRETCHES, _LONG_CHAIN = 2, 4096
_KRYLOV_STEPS, _SWEEPS_AFTER_BREAKDOWN = 256, 32


class Tolerance(Record):
    """A state's residual may be `slack * (absolute[state] + relative * |x|)`, or mere rounding."""

    absolute: Floats  # Above 0
    relative: float
    slack: float


class _System(Record):
    chain: Chain
    b: Floats
    tolerance: Tolerance
    work: int  # Of a sweep
    residual: Floats


def _system(chain: Chain, b: Floats, tolerance: Tolerance) -> _System:
    return _System(
        chain=chain, b=b, tolerance=tolerance, work=chain.sweep_work(), residual=floats(chain.size)
    )


def _check_states(system: _System, x: Floats, start: int, end: int) -> float:
    chain, tolerance, worst = system.chain, system.tolerance, 0.0
    share = tolerance.slack * tolerance.relative / 2 + ROUNDING_FLOOR
    for state in range(start, end):
        ahead, size = chain.ahead(state, x)
        own, b = chain.diagonal[state] * x[state], system.b[state]
        residual = b + ahead - own
        allowed = tolerance.slack * tolerance.absolute[state] + share * (abs(b) + size + abs(own))
        system.residual[state] = residual
        worst = max(worst, abs(residual) / allowed)
    return worst


def _relative_residual(system: _System, x: Floats) -> float:
    """The largest residual, over what its state is allowed."""
    return in_parallel(_check_states, system.chain.size, system.work, system, x)


def _sweep(system: _System, b: Floats, x: Floats, downward: bool) -> None:
    """Gauss-Seidel. It carries values furthest if it meets a state after its successors."""
    chain = system.chain
    # A state waits for the one before it, so a long chain is swept in stretches that take turns.
    stretches = _STRETCHES if chain.size >= _LONG_CHAIN else 1
    length = (chain.size + stretches - 1) // stretches
    for turn in range(length):
        place = turn
        while place < chain.size:
            state = chain.size - 1 - place if downward else place
            x[state] = (b[state] + chain.ahead(state, x)[0]) * (1 / chain.diagonal[state])
            place += length
    spend(system.work)


def _common_leak(chain: Chain) -> float:
    """Or 0 if the states differ."""
    least, most = math.inf, 0.0
    for state in unordered(0, chain.size):
        least, most = min(least, chain.leak[state]), max(most, chain.leak[state])
    return most if most <= 1.01 * least else 0.0


def _step_and_level(system: _System, x: Floats, leak: float, transpose: bool) -> None:
    """A backup of all states at once, and then the sum of all later ones' common part.

    That part fades only as fast as the discount, and the rest as fast as the chain mixes. Values
    get a constant. Visits get their missing total in proportion, which keeps zeros as they are.
    """
    size, total, mass = system.chain.size, 0.0, 0.0
    for state in unordered(0, size):
        x[state] += system.residual[state]
        total += system.residual[state]
        mass += abs(x[state])
    missing = total * (1 - leak) / leak
    level, growth = 0.0, 0.0
    if not transpose:
        level = missing / size
    elif mass > 0:
        growth = missing / mass
    for state in unordered(0, size):
        x[state] += level + growth * abs(x[state])


def relax(
    chain: Chain,
    b: Floats,
    x: Floats,
    tolerance: Tolerance,
    transpose: bool,
    budget: float,
    alternative: float,
) -> bool:
    """Sweep until the tolerance is met, the budget is spent, or the `alternative` costs less."""
    system, deadline, moves = _system(chain, b, tolerance), spent() + budget, geometry(chain)
    leak = _common_leak(chain) if moves.is_scattered else 0.0
    alternates = 0.2 < moves.upward < 0.8 and not moves.is_scattered
    before, rounds = math.inf, 0
    while True:
        started, rounds = spent(), rounds + 1
        if leak == 0:
            for sweep in range(min(rounds, _SWEEPS_BETWEEN_CHECKS)):
                if sweep == 0 or spent() < deadline:
                    downward = (rounds + sweep) % 2 == 0 if alternates else moves.upward > 0.5
                    _sweep(system, b, x, downward)
        worst = _relative_residual(system, x)
        if leak > 0:
            _step_and_level(system, x, leak, transpose)
        if not worst > 1:
            return True
        work = spent() - started
        crawls = rounds > 2 and math.log(worst) * work > math.log(before / worst) * alternative
        if leak > 0 and rounds > 3 and before < _FAST_MIXING * worst:
            leak, rounds = 0.0, 0
        elif spent() + work > deadline or (crawls and leak == 0):
            return False
        before = worst


def accelerate(chain: Chain, b: Floats, x: Floats, tolerance: Tolerance, budget: float) -> bool:
    """BiCGSTAB (van der Vorst, 1992) on the sweeps. It may break down, and they cannot."""
    system, size, deadline = _system(chain, b, tolerance), chain.size, spent() + budget
    downward, kept = geometry(chain).upward > 0.5, floats(size)
    _sweep(system, b, x, downward)
    worst = _relative_residual(system, x)
    while worst > 1 and spent() < deadline:
        before, total = worst, _total(system.residual, size)
        copied(kept, size, x)
        with scratch():
            _bicgstab(system, x, downward, deadline)
        _sweep(system, b, x, downward)
        worst = _relative_residual(system, x)
        if not (worst < before / 2 or _total(system.residual, size) < total / 2):
            if not worst < before:
                copied(x, size, kept)
            for sweep in range(_SWEEPS_AFTER_BREAKDOWN):
                _sweep(system, b, x, sweep % 2 == 0)
            worst = _relative_residual(system, x)
    return not worst > 1


def _total(x: Floats, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += abs(x[i])
    return total


def _dot(x: Floats, y: Floats, size: int) -> float:
    total = 0.0
    for i in unordered(0, size):
        total += x[i] * y[i]
    return total


def _combine(into: Floats, x: Floats, factor: float, y: Floats, size: int) -> None:
    for i in unordered(0, size):
        into[i] = x[i] + factor * y[i]


def _preconditioned(system: _System, b: Floats, x: Floats, into: Floats, downward: bool) -> None:
    """Ax - b, preconditioned by a sweep: what that would take from x."""
    size = system.chain.size
    _sweep(system, b, copied(into, size, x), downward)
    _combine(into, x, -1.0, into, size)


def _bicgstab(system: _System, x: Floats, downward: bool, deadline: float) -> None:
    chain, size, zeros = system.chain, system.chain.size, floats(system.chain.size)
    residual, direction = floats(size), floats(size)
    direction_image, residual_image = floats(size), floats(size)  # Under the preconditioned matrix
    _preconditioned(system, system.b, x, direction_image, downward)
    # Scaled, so that products of residuals stay in range
    unit = _total(direction_image, size)
    _combine(residual, filled(zeros, size, 0.0), -1 / unit, direction_image, size)
    copied(direction, size, residual)
    # Any vector serves that is not orthogonal to what matters, so take one without a pattern.
    shadow = floats(size)
    for i in range(size):
        shadow[i] = (i * 2654435761 % 65521 + 1) / 65521
    rho, share = _dot(shadow, residual, size), system.tolerance.slack * system.tolerance.relative
    for _ in range(_KRYLOV_STEPS):
        _preconditioned(system, zeros, direction, direction_image, downward)
        alpha = rho / _dot(shadow, direction_image, size)
        _combine(residual, residual, -alpha, direction_image, size)
        _preconditioned(system, zeros, residual, residual_image, downward)
        length = _dot(residual_image, residual_image, size)
        omega = _dot(residual_image, residual, size) / length if length > 0 else 0.0
        if not abs(alpha) + abs(omega) < math.inf:
            return
        _combine(x, x, alpha * unit, direction, size)
        _combine(x, x, omega * unit, residual, size)
        _combine(residual, residual, -omega, residual_image, size)
        unmet = 0
        for i in unordered(0, size):
            left = 2 * unit * abs(residual[i]) - (share + ROUNDING_FLOOR) * abs(x[i])
            allowed = system.tolerance.slack * system.tolerance.absolute[i]
            unmet += 1 if left * chain.diagonal[i] > allowed else 0
        spend(4 * size)
        if unmet == 0 or omega == 0 or spent() > deadline:
            return
        last, rho = rho, _dot(shadow, residual, size)
        _combine(direction, direction, -omega, direction_image, size)
        _combine(direction, residual, rho / last * alpha / omega, direction, size)
