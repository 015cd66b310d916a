"""Solves a policy's equations, x = b + discount P x, or their transpose.

BiCGSTAB comes first, since it needs only products with the factors. If the chain is too slow for
that, it is made into a graph for the solver of `native.chains`.
"""

import math

from jaxrl_tabular.compiler.routines import (
    Floats,
    Record,
    copied,
    filled,
    floats,
    in_parallel,
    scratch,
    spent,
    unordered,
)
from jaxrl_tabular.native.chains import solver
from jaxrl_tabular.native.chains.iteration import Sweeper, Tolerance, blocks_for
from jaxrl_tabular.native.chains.krylov import bicgstab
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE, Experience, no_experience, solver_of
from jaxrl_tabular.native.factored.chains import by_node, chain_of
from jaxrl_tabular.native.factored.model import Model
from jaxrl_tabular.native.factored.policies import Policy, step

_FEW_STATES = 64  # Elimination then costs no more than a few products.
# Longer rows leave less to gain from a graph, since elimination fills in.
_LEAST_PRODUCTS, _PRODUCTS_FOR_A_TERM = 200, 30
_ROUNDING_FLOOR = 2.0**-46  # Of a residual, as a share of the terms that cancel in it
_DEPTH_OF_A_ROUND = 1e-9  # Each resolves entries so much smaller than the last did.
_ROUGH = 1e-3


class Equations(Record):
    """The policy may change between solves."""

    model: Model
    policy: Policy
    deadline: float  # For the products of this solve, on the clock of `spent`
    needs_graph: bool  # Whether products have fallen short
    experience: Experience
    exact: bool  # Whether the last solution took no iteration

    def allow_products(self) -> None:
        model, transition = self.model, self.model.transition
        products = max(_LEAST_PRODUCTS, _PRODUCTS_FOR_A_TERM * transition.terms)
        self.deadline = spent() + products * (
            transition.work + model.states * (self.policy.width + 4)
        )


def equations_of(model: Model, policy: Policy) -> Equations:
    return Equations(
        model=model,
        policy=policy,
        deadline=0.0,
        needs_graph=model.states <= _FEW_STATES,
        experience=no_experience(),
        exact=False,
    )


def approach(equations: Equations, b: Floats, x: Floats, allowed: Floats) -> None:
    """Values whose residuals are `allowed`, or as near as can be, below discount 1."""
    states, equations.exact = equations.model.states, False
    equations.allow_products()
    with scratch():
        if not equations.needs_graph:
            equations.needs_graph = not _by_products(equations, b, x, allowed, False)
        if equations.needs_graph:
            chain, least = chain_of(equations.model, equations.policy), math.inf
            for state in unordered(0, states):
                least = min(least, allowed[state])
            absolute, found = by_node(chain, states, allowed, least), by_node(chain, 0, x, 0.0)
            graph = solver_of(chain, equations.experience)
            tolerance = Tolerance(absolute=absolute, relative=0.0, slack=1.0)
            solver.reach(graph, by_node(chain, states, b, 0.0), found, tolerance, False)
            copied(x, states, found)
            equations.exact = graph.exact


def solve(equations: Equations, b: Floats, x: Floats, transpose: bool, accuracy: float) -> bool:
    """As `native.chains.solver.solve`."""
    states = equations.model.states
    if not equations.needs_graph and iterate(equations, b, x, transpose, accuracy):
        return True
    chain, equations.needs_graph = chain_of(equations.model, equations.policy), True
    found, given = floats(chain.size), by_node(chain, states, b, 0.0)
    is_solved = solver.solve(solver_of(chain, no_experience()), given, found, transpose, accuracy)
    copied(x, states, found)
    return is_solved


def iterate(equations: Equations, b: Floats, x: Floats, transpose: bool, accuracy: float) -> bool:
    """`solve` by products alone. Each residual is kept to a share of its own equation's terms.

    A residual counts once for every step to come. Unless the discount bounds those, a rough second
    solve adds the terms up along them.
    """
    states, leak = equations.model.states, 1 - equations.model.discount
    terms, share = floats(states), accuracy * leak
    equations.allow_products()
    if share >= _ROUNDING_FLOOR:
        return _refine(equations, b, x, terms, transpose, share)
    share = max(accuracy * _ROUGH * _ROUGH, _ROUNDING_FLOOR)
    if not _refine(equations, b, x, terms, transpose, share):
        return False
    added, trusted = floats(states), max(accuracy, _ROUGH * _ROUGH)
    is_met = _refine(equations, terms, added, floats(states), transpose, _ROUGH * _ROUGH * 16)
    for state in range(states):
        is_met = is_met and 0 <= 4 * share * added[state] <= trusted * terms[state] + NEGLIGIBLE
    return is_met


def _refine(
    equations: Equations, b: Floats, x: Floats, terms: Floats, transpose: bool, share: float
) -> bool:
    """Until each residual is within this share of its `terms`, however small those are."""
    model, states, depth = equations.model, equations.model.states, 1.0
    residual, allowed, change = floats(states), floats(states), floats(states)
    filled(x, states, 0.0)
    while True:
        for state in unordered(0, states):
            change[state] = abs(x[state])
        step(model, equations.policy, x, residual, transpose)
        step(model, equations.policy, change, terms, transpose)
        largest, unmet = 0.0, 0
        for state in unordered(0, states):
            residual[state] += b[state] - x[state]
            terms[state] += abs(b[state]) + abs(x[state])
            largest = max(largest, terms[state])
            unmet += 0 if abs(residual[state]) <= share * terms[state] + NEGLIGIBLE else 1
        if unmet == 0 or spent() > equations.deadline:
            return unmet == 0
        depth *= max(_DEPTH_OF_A_ROUND, share)
        for state in unordered(0, states):
            allowed[state] = (share * terms[state] + depth * largest + NEGLIGIBLE) / 2
        with scratch():
            _by_products(equations, residual, change, allowed, transpose)
        for state in unordered(0, states):
            x[state] += change[state]


class _Products(Sweeper):
    """Each state is in units of what it is allowed, so that no large one drowns the others."""

    equations: Equations
    transpose: bool
    allowed: Floats
    inverse: Floats
    plain: Floats  # Room for a vector in the model's own units

    def sweep(self, b: Floats, x: Floats, downward: bool) -> None:
        """All states at once, so it has no direction."""
        in_parallel(_to_plain, self.size, self.size // 2, self, x)
        step(self.equations.model, self.equations.policy, self.plain, x, self.transpose)
        in_parallel(_from_plain, self.size, self.size // 2, self, b, x)

    def is_short(self, state: int, x: float, change: float) -> bool:
        return not abs(change) <= 1


def _to_plain(products: _Products, x: Floats, start: int, end: int) -> float:
    for i in unordered(start, end):
        products.plain[i] = products.allowed[i] * x[i]
    return 0.0


def _from_plain(products: _Products, b: Floats, x: Floats, start: int, end: int) -> float:
    for i in unordered(start, end):
        x[i] = b[i] + products.inverse[i] * x[i]
    return 0.0


def _by_products(
    equations: Equations, b: Floats, x: Floats, allowed: Floats, transpose: bool
) -> bool:
    """From x = 0. Gives whether the residuals have become `allowed`."""
    size, excess = equations.model.states, 0.0
    inverse, swept, blocks = floats(size), floats(size), blocks_for(8 * size)
    for i in unordered(0, size):
        x[i], inverse[i] = 0.0, 1 / allowed[i]
        swept[i] = b[i] / allowed[i]
        excess = max(excess, abs(b[i] / allowed[i]))
    if excess <= 1:
        return True
    products = _Products(
        size=size,
        blocks=blocks,
        sums=floats(2 * blocks),
        equations=equations,
        transpose=transpose,
        allowed=allowed,
        inverse=inverse,
        plain=floats(size),
    )
    reward = copied(floats(size), size, swept)
    while True:
        with scratch():
            is_met = bicgstab(products, x, swept, excess, False, equations.deadline)
        if is_met or spent() > equations.deadline:
            break
        products.sweep(reward, copied(swept, size, x), False)
    for i in unordered(0, size):
        x[i] *= allowed[i]
    return is_met
