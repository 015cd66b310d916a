"""The routines that find where a policy spends its time."""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Ints,
    anywhere,
    copied,
    filled,
    flags,
    floats,
    in_batch,
    unusual,
    usual,
)
from jaxrl_tabular.contract.estimate import Status
from jaxrl_tabular.contract.goal import ACCEPTED
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.native.chains.batch import eliminated, solve_in_lanes
from jaxrl_tabular.native.chains.chain import Chain
from jaxrl_tabular.native.chains.graph import Components, components
from jaxrl_tabular.native.chains.long_run import inflow, is_trusted, long_run
from jaxrl_tabular.native.chains.policies import closed_states, follow, read_policy
from jaxrl_tabular.native.chains.reading import Table, read_endless
from jaxrl_tabular.native.chains.rows import Rows
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE, no_experience, solve, solver_of
from jaxrl_tabular.native.control.methods.feasibility import rule_out_infeasible_under

_ACCURACY = 1e-12
_CLOSED = 1e100  # A chain that stays so long in a set of states may never leave it.


def mark_loops(table: Table, rule: Rule, start: Floats, closed: Flags, entered: Flags) -> int:
    rows = read_endless(table)
    weights = read_policy(rows, rule)
    for state in range(rows.states):
        closed[state], entered[state] = False, start[state] > 0
    if unusual(not rows.valid):
        return Status.INVALID
    infeasible = rule_out_infeasible_under(rows, weights)
    if unusual(starts_infeasible(rows.states, start, infeasible)):
        return Status.REACHES_DEAD_END
    if in_batch():
        if anywhere(rows.discount == 1):  # A chain that has a loop then leaves.
            eliminated(follow(rows, weights).chain)
    elif rows.discount == 1:
        chain = follow(rows, weights).chain
        parts = components(chain)
        copied(closed, rows.states, closed_states(chain, parts))
        enter(chain, parts, entered)
    for state in range(rows.states):
        closed[state] = closed[state] or infeasible[state]
    is_coarse = rows.rounding.discount > ACCEPTED * (1 - rows.discount)
    if unusual(is_coarse) and not _outlasts_rounding(rows, weights, start):
        return Status.DISCOUNT_TOO_COARSE
    return Status.CONVERGED


def starts_infeasible(states: int, start: Floats, infeasible: Flags) -> bool:
    found = False
    for state in range(states):
        found = found or (infeasible[state] and start[state] > 0)
    return found


def enter(chain: Chain, parts: Components, entered: Flags) -> None:
    """Spread the marks to all states that the chain can come to."""
    for part in range(parts.count - 1, -1, -1):
        reached = False
        for i in range(parts.first[part], parts.first[part + 1]):
            reached = reached or entered[parts.members[i]]
        if not reached:
            continue
        for i in range(parts.first[part], parts.first[part + 1]):
            state = parts.members[i]
            entered[state] = True
            for edge in range(chain.begin[state], chain.end[state]):
                entered[chain.target[edge]] = True


def _outlasts_rounding(rows: Rows, weights: Floats, start: Floats) -> bool:
    """The discount's rounding changes a visit by so much for each step before it."""
    states, solver = rows.states, solver_of(follow(rows, weights).chain, no_experience())
    counts, timed = floats(states), floats(states)
    within = solve(solver, copied(floats(states), states, start), counts, True, ACCEPTED)
    within = within and solve(solver, counts, timed, True, ACCEPTED)
    for state in range(states):
        within = within and rows.rounding.discount * timed[state] <= ACCEPTED * counts[state]
    return within


def stationary(table: Table, rule: Rule, start: Floats, shares: Floats, pin: Ints) -> int:
    """Episodes start again until one enters a closed class. If none can, the shares are theirs."""
    table.discount = 1.0
    rows, states = read_endless(table), table.states
    weights = read_policy(rows, rule)
    filled(shares, states, math.nan)
    filled(pin, states, -1)
    if unusual(not rows.valid):
        return Status.INVALID
    if unusual(starts_infeasible(rows.states, start, rule_out_infeasible_under(rows, weights))):
        return Status.REACHES_DEAD_END
    chain = follow(rows, weights).chain
    if in_batch():
        return _stationary_in_lanes(chain, start, shares, pin)
    return Status.CONVERGED if long_run_shares(chain, start, shares, pin) else Status.FELL_SHORT


def long_run_shares(chain: Chain, start: Floats, shares: Floats, pin: Ints) -> bool:
    """Gives whether they can be trusted. `pin` gets that of each entered state's class, or -1."""
    states = chain.size
    found, counts = long_run(chain, inflow(chain), no_experience()), floats(states)
    solved = solve(found.solver, copied(floats(states), states, start), counts, True, _ACCURACY)
    entered, total, absorbed, classes = flags(states), 0.0, 0.0, 0
    for state in range(states):
        entered[state] = start[state] > 0
    enter(chain, found.parts, entered)
    for state in range(states):
        pin[state] = found.pin[found.parts.label[state]] if entered[state] else -1
        total += counts[state]
        if pin[state] == state:
            absorbed, classes = absorbed + counts[state], classes + 1
    for state in range(states):
        shares[state] = counts[state] / total if classes == 0 else 0.0
        if pin[state] >= 0:
            chance = counts[pin[state]] / absorbed if classes > 1 else 1.0
            shares[state] = chance * found.shares[state]
    decided = total < math.inf and (classes < 2 or absorbed > NEGLIGIBLE)
    return solved and decided and is_trusted(found)


def _stationary_in_lanes(chain: Chain, start: Floats, shares: Floats, pin: Ints) -> int:
    """For a chain that always ends, or else never ends and has one closed class.

    With a faint leak, each closed class shows as one faint pivot.
    """
    size, classes, can_end = chain.size, 0, False
    for state in range(size):
        can_end = can_end or chain.leak[state] > 0
        chain.leak[state] += NEGLIGIBLE
    solver, counts = eliminated(chain), copied(floats(size), size, start)
    for i in range(size):
        if solver.factors.inverse[i] > _CLOSED:
            classes += 1
            filled(counts, size, 0.0)[solver.factors.order[i]] = 1.0
    usual(classes == (0 if can_end else 1))
    solve_in_lanes(solver, counts, counts, True)
    total, most, busiest = 0.0, 0.0, 0
    for state in range(size):
        total += counts[state]
        if counts[state] > most:
            most, busiest = counts[state], state
    for state in range(size):
        shares[state] = counts[state] / total
        pin[state] = busiest if classes == 1 and counts[state] > 0 else -1
    return Status.CONVERGED
