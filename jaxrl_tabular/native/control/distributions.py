"""The routines that find where a policy spends its time."""

import math

from jaxrl_tabular.compiler.routines import Flags, Floats, Ints, copied, filled, flags, floats
from jaxrl_tabular.contract.estimate import Status
from jaxrl_tabular.contract.goal import ACCEPTED
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.native.chains.chain import Chain
from jaxrl_tabular.native.chains.graph import Components, components
from jaxrl_tabular.native.chains.long_run import inflow, is_trusted, long_run
from jaxrl_tabular.native.chains.policies import closed_states, follow, read_policy
from jaxrl_tabular.native.chains.rows import Rows, Table, read_endless
from jaxrl_tabular.native.chains.solver import NEGLIGIBLE, no_experience, solve, solver_of
from jaxrl_tabular.native.control.methods.feasibility import rule_out_infeasible_under

_ACCURACY = 1e-12


def mark_loops(table: Table, rule: Rule, start: Floats, closed: Flags, entered: Flags) -> int:
    rows = read_endless(table)
    weights = read_policy(rows, rule)
    for state in range(rows.states):
        closed[state], entered[state] = False, start[state] > 0
    if not rows.valid:
        return Status.INVALID
    infeasible = rule_out_infeasible_under(rows, weights)
    if _starts_infeasible(rows, start, infeasible):
        return Status.REACHES_DEAD_END
    if rows.discount == 1:
        chain = follow(rows, weights).chain
        parts = components(chain)
        copied(closed, rows.states, closed_states(chain, parts))
        _enter(chain, parts, entered)
    for state in range(rows.states):
        closed[state] = closed[state] or infeasible[state]
    is_coarse = rows.rounding.discount > ACCEPTED * (1 - rows.discount)
    if is_coarse and not _outlasts_rounding(rows, weights, start):
        return Status.DISCOUNT_TOO_COARSE
    return Status.CONVERGED


def _starts_infeasible(rows: Rows, start: Floats, infeasible: Flags) -> bool:
    found = False
    for state in range(rows.states):
        found = found or (infeasible[state] and start[state] > 0)
    return found


def _enter(chain: Chain, parts: Components, entered: Flags) -> None:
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
    if not rows.valid:
        return Status.INVALID
    if _starts_infeasible(rows, start, rule_out_infeasible_under(rows, weights)):
        return Status.REACHES_DEAD_END
    chain = follow(rows, weights).chain
    found, counts = long_run(chain, inflow(chain), no_experience()), floats(states)
    solved = solve(found.solver, copied(floats(states), states, start), counts, True, _ACCURACY)
    entered, total, absorbed, classes = flags(states), 0.0, 0.0, 0
    for state in range(states):
        entered[state] = start[state] > 0
    _enter(chain, found.parts, entered)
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
    return Status.CONVERGED if solved and decided and is_trusted(found) else Status.FELL_SHORT
