"""Speeds up sweeps that crawl, by BiCGSTAB (van der Vorst, 1992)."""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    Record,
    copied,
    floats,
    in_parallel,
    scratch,
    spent,
    unordered,
)
from jaxrl_tabular.native.chains.iteration import Sweeper, System, relative_residual

_KRYLOV_STEPS, _SWEEPS_AFTER_BREAKDOWN = 256, 32


def accelerate(system: System, x: Floats, budget: float) -> bool:
    """Gives whether the tolerance is met. BiCGSTAB may break down, and the sweeps cannot."""
    size, deadline, b = system.chain.size, spent() + budget, system.b
    downward, kept = system.moves.upward > 0.5, floats(size)
    system.sweep(b, x, downward)
    worst = relative_residual(system, x)
    while worst > 1 and spent() < deadline:
        before, total = worst, system.totals()[1]
        copied(kept, size, x)
        with scratch():
            swept = copied(floats(size), size, x)
            system.sweep(b, swept, downward)
            bicgstab(system, x, swept, total, downward, deadline)
        system.sweep(b, x, downward)
        worst = relative_residual(system, x)
        if not (worst < before / 2 or system.totals()[1] < total / 2):
            if not worst < before:
                copied(x, size, kept)
            for turn in range(_SWEEPS_AFTER_BREAKDOWN):
                system.sweep(b, x, turn % 2 == 0)
            worst = relative_residual(system, x)
    return not worst > 1


class _Krylov(Record):
    """An image is under the preconditioned matrix: what a sweep with no `b` takes from a vector."""

    system: Sweeper
    x: Floats
    unit: float  # Of the other vectors, which are scaled so that their products stay in range
    zeros: Floats
    shadow: Floats
    residual: Floats
    residual_image: Floats
    direction: Floats
    direction_image: Floats
    alpha: float
    beta: float
    omega: float


def bicgstab(
    system: Sweeper, x: Floats, swept: Floats, unit: float, downward: bool, deadline: float
) -> bool:
    """Gives whether the tolerance seems to be met.

    `swept` is x after a sweep, and is overwritten. `unit` is about the size of that change.
    """
    size, blocks = system.size, system.blocks
    krylov = _Krylov(
        system=system,
        x=x,
        unit=unit,
        zeros=floats(size),
        shadow=floats(size),
        residual=swept,
        residual_image=floats(size),
        direction=floats(size),
        direction_image=floats(size),
        alpha=0.0,
        beta=0.0,
        omega=0.0,
    )
    work = size // 2
    in_parallel(_begin, blocks, size, krylov)
    rho = system.totals()[0]
    for _ in range(_KRYLOV_STEPS):
        system.sweep(krylov.zeros, krylov.direction_image, downward)
        in_parallel(_project_direction, blocks, work, krylov)
        krylov.alpha = rho / system.totals()[0]
        in_parallel(_take_half_step, size, work, krylov)
        system.sweep(krylov.zeros, krylov.residual_image, downward)
        in_parallel(_project_residual, blocks, work, krylov)
        product, length = system.totals()
        krylov.omega = product / length if length > 0 else 0.0
        if not abs(krylov.alpha) + abs(krylov.omega) < math.inf:
            break
        in_parallel(_take_step, blocks, size, krylov)
        last, (rho, unmet) = rho, system.totals()
        if unmet == 0 or krylov.omega == 0 or spent() > deadline:
            return unmet == 0
        krylov.beta = rho / last * krylov.alpha / krylov.omega
        in_parallel(_turn_direction, size, work, krylov)
    return False


def _begin(krylov: _Krylov, start: int, end: int) -> float:
    """`residual` comes as x after a sweep."""
    system, scale = krylov.system, 1 / krylov.unit
    for block in range(start, end):
        rho = 0.0
        for i in unordered(system.first(block), system.first(block + 1)):
            residual = (krylov.residual[i] - krylov.x[i]) * scale
            krylov.residual[i] = krylov.direction[i] = krylov.direction_image[i] = residual
            # Any vector serves that is not orthogonal to what matters, so take one with no pattern.
            shadow = (i * 2654435761 // 4096 % 65536 + 1) / 65536
            krylov.shadow[i], krylov.zeros[i] = shadow, 0.0
            rho += shadow * residual
        system.keep_sums(block, rho, 0.0)
    return 0.0


def _project_direction(krylov: _Krylov, start: int, end: int) -> float:
    system, image = krylov.system, krylov.direction_image
    for block in range(start, end):
        product = 0.0
        for i in unordered(system.first(block), system.first(block + 1)):
            image[i] = taken = krylov.direction[i] - image[i]
            product += krylov.shadow[i] * taken
        system.keep_sums(block, product, 0.0)
    return 0.0


def _take_half_step(krylov: _Krylov, start: int, end: int) -> float:
    for i in unordered(start, end):
        residual = krylov.residual[i] - krylov.alpha * krylov.direction_image[i]
        krylov.residual[i] = krylov.residual_image[i] = residual
    return 0.0


def _project_residual(krylov: _Krylov, start: int, end: int) -> float:
    system, image = krylov.system, krylov.residual_image
    for block in range(start, end):
        product = length = 0.0
        for i in unordered(system.first(block), system.first(block + 1)):
            residual = krylov.residual[i]
            image[i] = taken = residual - image[i]
            product += taken * residual
            length += taken * taken
        system.keep_sums(block, product, length)
    return 0.0


def _take_step(krylov: _Krylov, start: int, end: int) -> float:
    """It also counts the states that seem to be short of their tolerance."""
    system, unit, alpha, omega = krylov.system, krylov.unit, krylov.alpha, krylov.omega
    for block in range(start, end):
        rho = unmet = 0.0
        for i in unordered(system.first(block), system.first(block + 1)):
            x = krylov.x[i] + unit * (alpha * krylov.direction[i] + omega * krylov.residual[i])
            residual = krylov.residual[i] - omega * krylov.residual_image[i]
            rho += krylov.shadow[i] * residual
            unmet += 1.0 if system.is_short(i, x, unit * residual) else 0.0
            krylov.x[i], krylov.residual[i] = x, residual
        system.keep_sums(block, rho, unmet)
    return 0.0


def _turn_direction(krylov: _Krylov, start: int, end: int) -> float:
    for i in unordered(start, end):
        earlier = krylov.direction[i] - krylov.omega * krylov.direction_image[i]
        krylov.direction[i] = krylov.direction_image[i] = krylov.residual[i] + krylov.beta * earlier
    return 0.0
