"""Solves a chain's equations, or their transpose, by the method that is predicted to cost least.

Sweeps come first, since they need no preparation. If their progress shows that they would cost
more, the chain is split into its strongly connected components. Each is eliminated if its ordering
predicts that the budget allows it, and is otherwise iterated with acceleration. Whoever needs more
comes back with a larger budget, so the total is a small multiple of the best method's.
"""

import math
from typing import Any

from jaxrl_tabular.compiler.routines import (
    Floats,
    Ints,
    Record,
    copied,
    filled,
    floats,
    in_batch,
    ints,
    like,
    scratch,
    spend,
    spent,
)
from jaxrl_tabular.native.chains.batch import eliminated, solve_in_lanes
from jaxrl_tabular.native.chains.chain import Chain, is_closed, transposed, within
from jaxrl_tabular.native.chains.elimination import (
    Factors,
    eliminate,
    no_factors,
    room_for_factors,
    substitute,
)
from jaxrl_tabular.native.chains.graph import Components, components, grouped
from jaxrl_tabular.native.chains.iteration import ROUNDING_FLOOR, Tolerance, relax, system_of
from jaxrl_tabular.native.chains.krylov import accelerate
from jaxrl_tabular.native.chains.ordering import ALWAYS_DENSE, dense_work, ordered

_ANALYSIS_SWEEPS = 32  # What finding the components and an order costs
_KRYLOV_SWEEPS = 12  # Acceleration pays only where more than so many are left.
_FIRST_SWEEPS, _GROWTH, _ROUNDS = 96, 4, 8  # The budgets reach two million sweeps.
_SELDOM_SPARSE, _THIN = 256, 2.2  # With more states, and more edges for each, iteration goes first.
_TRUSTED = 1e-6  # The largest relative error that rounding may leave in an iterative solution
NEGLIGIBLE = 1e-200  # Above 0, and far from underflow


class Experience(Record):
    """What the chains of earlier policies have shown."""

    is_cheap: bool  # Whether elimination cost little more than the analysis
    crawls: bool  # Whether sweeps were too slow, and acceleration was not
    fills_in: bool  # Whether one component, too costly to eliminate, had most of the states
    refused: float  # A budget that was too small for elimination
    needed: float  # One that sufficed for it, where iteration had fallen short
    fell_short: bool  # Whether the last accelerated iteration did


class _Block(Record):
    chain: Chain
    factors: Factors  # Of size 0 if there are none


class Solver(Record):
    """What it prepares is kept for later calls, so no `scratch` may end between them."""

    chain: Chain
    experience: Experience
    sweep_work: int
    analysed: bool
    parts: Components
    blocks: Any
    place: Ints
    exact: bool  # Whether the last solution took no iteration


def no_experience() -> Experience:
    return Experience(
        is_cheap=False, crawls=False, fills_in=False, refused=0.0, needed=0.0, fell_short=False
    )


def solver_of(chain: Chain, experience: Experience) -> Any:
    """A `Solver`; or in a batch, what stands in for one."""
    if in_batch():
        return eliminated(chain)
    nothing = ints(0)
    return Solver(
        chain=chain,
        experience=experience,
        sweep_work=chain.sweep_work(),
        analysed=False,
        parts=Components(count=0, first=nothing, members=nothing, label=nothing),
        blocks=like(_Block(chain=chain, factors=no_factors()), 0),
        place=nothing,
        exact=False,
    )


def least_leak(chain: Chain) -> float:
    least = 1.0
    for state in range(chain.size):
        least = chain.leak[state] if chain.leak[state] < least else least
    return least


def analyse(solver: Solver) -> Components:
    """Needed before solving a chain that may have closed classes. Those then get 0."""
    if solver.analysed:
        return solver.parts
    chain, size = solver.chain, solver.chain.size
    if size <= ALWAYS_DENSE and least_leak(chain) > 0:
        parts = grouped(filled(ints(size), size, 0), size, 1)
    else:
        parts = components(chain)
        spend(2 * solver.sweep_work)
    whole = _Block(chain=chain, factors=no_factors())
    solver.parts, solver.blocks, solver.place = parts, like(whole, parts.count), ints(size)
    for part in range(parts.count):
        solver.blocks[part] = whole
        if parts.count > 1 and parts.size(part) > 1:
            own = within(chain, parts, part, solver.place)
            solver.blocks[part] = _Block(chain=own, factors=whole.factors)
    solver.analysed = True
    return parts


def approach(
    solver: Solver, b: Floats, x: Floats, tolerance: Tolerance, transpose: bool, budget: float
) -> bool:
    """Improve the guess `x` for about this much work. Gives whether it meets the tolerance."""
    if in_batch():
        return solve_in_lanes(solver, b, x, transpose)
    chain, experience = solver.chain, solver.experience
    analysis = min(dense_work(chain.size), _ANALYSIS_SWEEPS * solver.sweep_work)
    solver.exact = False
    if not (solver.analysed or experience.is_cheap or chain.size <= ALWAYS_DENSE):
        last_resort = experience.fills_in or budget < analysis
        with scratch():
            met = _iterate_whole(solver, b, x, tolerance, transpose, budget, last_resort)
        if met or last_resort:
            experience.fell_short = experience.fills_in and not met
            if not met and budget >= _GROWTH * experience.refused:
                experience.fills_in = False
            return met
    started = spent()
    met = _by_components(solver, b, x, tolerance, transpose, budget)
    experience.is_cheap = solver.exact and spent() - started <= max(2 * analysis, budget / 2)
    return met


def _iterate_whole(
    solver: Solver,
    b: Floats,
    x: Floats,
    tolerance: Tolerance,
    transpose: bool,
    budget: float,
    accelerates: bool,
) -> bool:
    chain, deadline = transposed(solver.chain) if transpose else solver.chain, spent() + budget
    system = system_of(chain, b, tolerance)
    if not (solver.experience.fills_in or (solver.experience.crawls and accelerates)):
        alternative = min(dense_work(chain.size), _KRYLOV_SWEEPS * system.work)
        met = relax(system, x, transpose, budget, alternative)
        if met or not accelerates or deadline - spent() < _KRYLOV_SWEEPS * system.work / 2:
            return met
    met = accelerate(system, x, deadline - spent())
    solver.experience.crawls = met
    return met


def _by_components(
    solver: Solver, b: Floats, x: Floats, tolerance: Tolerance, transpose: bool, budget: float
) -> bool:
    chain, parts, met = solver.chain, analyse(solver), True
    given = copied(floats(chain.size), chain.size, b)
    own_b, own_x = floats(chain.size), floats(chain.size)
    own = Tolerance(absolute=floats(chain.size), relative=tolerance.relative, slack=tolerance.slack)
    solver.exact = True
    for turn in range(parts.count):
        part = parts.count - 1 - turn if transpose else turn
        members, size = parts.members[parts.first[part] :], parts.size(part)
        idle = True
        for i in range(size):
            state = members[i]
            total = given[state]
            if not transpose and parts.count > 1:
                for edge in range(chain.begin[state], chain.end[state]):
                    if parts.label[chain.target[edge]] != part:
                        total += chain.weight[edge] * x[chain.target[edge]]
            own_b[i], own_x[i], own.absolute[i] = total, x[state], tolerance.absolute[state]
            idle = idle and total == 0
        if idle or is_closed(chain, parts, part):
            filled(own_x, size, 0.0)
        elif size == 1:
            own_x[0] = own_b[0] / chain.diagonal[members[0]]
        elif not _solve_block(solver, solver.blocks[part], own_b, own_x, own, transpose, budget):
            met = False
        for i in range(size):
            state = members[i]
            x[state] = own_x[i]
            if transpose:
                for edge in range(chain.begin[state], chain.end[state]):
                    given[chain.target[edge]] += chain.weight[edge] * own_x[i]
    spend(2 * solver.sweep_work)
    return met


def _solve_block(
    solver: Solver,
    block: _Block,
    b: Floats,
    x: Floats,
    tolerance: Tolerance,
    transpose: bool,
    budget: float,
) -> bool:
    chain, experience = block.chain, solver.experience
    large = chain.size >= _SELDOM_SPARSE and chain.edges() > _THIN * chain.size
    if block.factors.size == 0:
        if large and experience.refused == 0:
            experience.refused = budget
        elif budget >= _GROWTH * experience.refused or not large:
            ordering = ordered(chain, budget * (_GROWTH if experience.fell_short else 1))
            if ordering.sparse >= 0:
                experience.needed = budget if experience.fell_short else experience.needed
                block.factors = eliminate(chain, room_for_factors(chain, ordering))
            else:
                experience.refused = budget
    if block.factors.size > 0:
        substitute(block.factors, b, x, transpose)
        return True
    solver.exact, experience.fills_in = False, 2 * chain.size > solver.chain.size
    with scratch():
        system = system_of(transposed(chain) if transpose else chain, b, tolerance)
        met = accelerate(system, x, budget)
    return met


def reach(solver: Solver, b: Floats, x: Floats, tolerance: Tolerance, transpose: bool) -> bool:
    """`approach` with ever larger budgets."""
    if in_batch():
        return solve_in_lanes(solver, b, x, transpose)
    budget = float(_FIRST_SWEEPS * solver.sweep_work)
    for _ in range(_ROUNDS):
        if approach(solver, b, x, tolerance, transpose, budget):
            return True
        budget *= _GROWTH
    return False


def horizon(solver: Solver) -> float:
    """No state's expected number of steps that count is above this."""
    size = solver.chain.size
    steps = filled(floats(size), size, 0.0)
    tolerance = Tolerance(absolute=filled(floats(size), size, 0.25), relative=0.0, slack=1.0)
    if not reach(solver, filled(floats(size), size, 1.0), steps, tolerance, False):
        return math.inf
    longest = 0.0
    for state in range(size):
        longest = max(longest, steps[state])
    return 2 * longest


def solve(solver: Solver, b: Floats, x: Floats, transpose: bool, accuracy: float) -> bool:
    """Each state's answer to this share of what |b| would give it. Gives whether that was found.

    A residual counts once for every step to come. Where that would turn mere rounding into an
    error, as across a bottleneck, only elimination is trusted.
    """
    if in_batch():
        return solve_in_lanes(solver, b, x, transpose)
    size, leak = solver.chain.size, least_leak(solver.chain)
    if leak < ROUNDING_FLOOR / _TRUSTED:
        analyse(solver)
    absolute = filled(floats(size), size, NEGLIGIBLE)
    tolerance = Tolerance(absolute=absolute, relative=accuracy * leak, slack=1.0)
    met = reach(solver, b, filled(x, size, 0.0), tolerance, transpose)
    if solver.exact or (met and leak >= ROUNDING_FLOOR / _TRUSTED):
        return True
    if met and horizon(solver) * ROUNDING_FLOOR <= _TRUSTED:
        return True
    for part in range(analyse(solver).count):
        block = solver.blocks[part]
        if solver.parts.size(part) > 1 and block.factors.size == 0:
            ordering = ordered(block.chain, math.inf)
            if ordering.sparse < 0:
                return False
            block.factors = eliminate(block.chain, room_for_factors(block.chain, ordering))
    return _by_components(solver, b, x, tolerance, transpose, 0.0)
