"""The routines that find where a policy spends its time."""

import math

from jaxrl_tabular.compiler.routines import (
    Flags,
    Floats,
    Ints,
    copied,
    filled,
    flags,
    floats,
    ints,
    unordered,
)
from jaxrl_tabular.contract.estimate import Status
from jaxrl_tabular.contract.goal import ACCEPTED
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.native.chains.chain import Chain
from jaxrl_tabular.native.chains.graph import Components, components
from jaxrl_tabular.native.chains.long_run import pins
from jaxrl_tabular.native.chains.policies import closed_states
from jaxrl_tabular.native.control import distributions
from jaxrl_tabular.native.control.distributions import long_run_shares, starts_infeasible
from jaxrl_tabular.native.factored.chains import by_node, chain_of
from jaxrl_tabular.native.factored.feasibility import infeasible_states
from jaxrl_tabular.native.factored.model import Model, enter, read_endless, survey, unread_model
from jaxrl_tabular.native.factored.policies import Policy, given_policy, room_for, step, take_rule
from jaxrl_tabular.native.factored.solver import Equations, equations_of, iterate
from jaxrl_tabular.native.factored.table import FactoredTable

_RANKING_STEPS = 32
_ACCURACY = 1e-6  # Of each share


def mark_loops(
    table: FactoredTable, rule: Rule, start: Floats, closed: Flags, entered: Flags
) -> int:
    model, states = read_endless(table), table.states
    policy = given_policy(model, rule)
    for state in range(states):
        closed[state], entered[state] = False, start[state] > 0
    if not model.valid:
        return Status.INVALID
    infeasible = infeasible_states(model, policy, True)
    if starts_infeasible(states, start, infeasible):
        return Status.REACHES_DEAD_END
    if model.discount == 1:
        chain = chain_of(model, policy)
        parts = components(chain)
        copied(closed, states, closed_states(chain, parts))
        copied(entered, states, _entered(chain, parts, states, start))
    for state in range(states):
        closed[state] = closed[state] or infeasible[state]
    is_coarse = model.rounding.discount > ACCEPTED * (1 - model.discount)
    # Nothing ends, so each visit comes after 1 / (1 - discount) roundings of it, on average.
    return Status.DISCOUNT_TOO_COARSE if is_coarse else Status.CONVERGED


def _entered(chain: Chain, parts: Components, states: int, start: Floats) -> Flags:
    entered = filled(flags(chain.size), chain.size, False)
    for state in range(states):
        entered[state] = start[state] > 0
    distributions.enter(chain, parts, entered)
    return entered


def stationary(table: FactoredTable, rule: Rule, start: Floats, shares: Floats, pin: Ints) -> int:
    """Nothing ends, so the chain comes to stay in one of its closed classes."""
    model, states = unread_model(table), table.states
    enter(model, table, 0)
    survey(model)
    model.discount, policy = 1.0, given_policy(model, rule)
    filled(shares, states, math.nan)
    filled(pin, states, -1)
    if not model.valid:
        return Status.INVALID
    if starts_infeasible(states, start, infeasible_states(model, policy, True)):
        return Status.REACHES_DEAD_END
    chain, equations = chain_of(model, policy), equations_of(model, policy)
    found, pinned = floats(chain.size), ints(chain.size)
    if equations.needs_graph or not _by_products(equations, chain, start, found, pinned):
        if not long_run_shares(chain, by_node(chain, states, start, 0.0), found, pinned):
            return Status.FELL_SHORT
        _pin_states(chain, states, found, pinned)
    total = 0.0
    for state in range(states):
        total += found[state]
    for state in range(states):
        shares[state], pin[state] = found[state] / total, pinned[state]
    return Status.CONVERGED


def _pin_states(chain: Chain, states: int, shares: Floats, pin: Ints) -> None:
    """Each class gets its busiest state for a pin, in place of a node that may be none."""
    busiest = filled(ints(chain.size), chain.size, -1)
    for state in range(states):
        own = pin[state]
        if own >= 0 and (busiest[own] < 0 or shares[state] > shares[busiest[own]]):
            busiest[own] = state
    for state in range(states):
        pin[state] = busiest[pin[state]] if pin[state] >= 0 else -1


def _busy(model: Model, policy: Policy, start: Floats) -> Floats:
    """A first guess of the shares. Half steps keep a periodic chain from swinging."""
    busy, later = copied(floats(model.states), model.states, start), floats(model.states)
    for _ in range(_RANKING_STEPS):
        step(model, policy, busy, later, True)
        for state in unordered(0, model.states):
            busy[state] = 0.125 * busy[state] + 0.875 * later[state]
    return busy


def _by_products(
    equations: Equations, chain: Chain, start: Floats, shares: Floats, pin: Ints
) -> bool:
    """As in `native.chains.long_run`, a class's shares are the visits between two of its pin's."""
    model, policy, states = equations.model, equations.policy, equations.model.states
    parts = components(chain)
    entered = _entered(chain, parts, states, start)
    pin_of = pins(chain, parts, by_node(chain, states, _busy(model, policy, start), -1.0))
    at_pins, leaving, classes = floats(states), floats(states), 0
    for state in range(states):
        own = pin_of[parts.label[state]]
        pin[state], at_pins[state] = own if entered[state] else -1, 0.0
        if pin[state] == state:
            at_pins[state], classes = 1.0, classes + 1
    step(model, policy, at_pins, leaving, True)
    for state in range(states):
        if pin[state] == state:
            policy.count[state] = 0
    if not iterate(equations, leaving, shares, True, _ACCURACY):
        return False
    if classes == 1:
        return True
    chances, lengths = floats(states), filled(floats(states), states, 0.0)
    if not iterate(equations, copied(leaving, states, start), chances, True, _ACCURACY):
        return False
    for state in range(states):
        if pin[state] >= 0:
            lengths[pin[state]] += shares[state]
    for state in range(states):
        if pin[state] >= 0:
            shares[state] *= chances[pin[state]] / lengths[pin[state]]
    return True


def visit(table: FactoredTable, horizon: int, rule: Rule, start: Floats, visits: Floats) -> int:
    model, states, actions = unread_model(table), table.states, table.actions
    policy, is_stranded = room_for(model, rule, horizon), False
    now, later = copied(floats(states), states, start), floats(states)
    for time in range(horizon):
        if enter(model, table, time):
            survey(model)
        own = filled(visits[time * states * actions :], states * actions, 0.0)
        for state in range(states):
            is_stranded = is_stranded or (now[state] > 0 and model.dead_end[state])
            take_rule(model, policy, state, rule, time * states + state if rule.per_step else state)
            for entry in range(state * policy.width, state * policy.width + policy.count[state]):
                own[state * actions + policy.action[entry]] = now[state] * policy.weight[entry]
        step(model, policy, now, later, True)
        now, later = later, now
    if not model.valid:
        return Status.INVALID
    return Status.REACHES_DEAD_END if is_stranded else Status.CONVERGED
