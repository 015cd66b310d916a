"""Where a policy spends its time."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.chains.chain import Chain
from jaxrl_tabular.chains.equations import visits
from jaxrl_tabular.chains.graph import Components, components
from jaxrl_tabular.chains.long_run import inflow, is_trusted, long_run
from jaxrl_tabular.chains.policies import Policy, closed_states, follow, policy_of, read_policy
from jaxrl_tabular.chains.rows import Rows, Table, read_endless, table_of
from jaxrl_tabular.chains.solver import NEGLIGIBLE, no_experience, solve, solver_of
from jaxrl_tabular.chains.stages import INVALID, REACHES_DEAD_END, VALID, stage_visits
from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.compiler.routines import Flags, Floats, Ints, copied, filled, flags, floats
from jaxrl_tabular.core import checks, wording
from jaxrl_tabular.core.machine import on_device, require_memory
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.mdp import MDP, require_discount_up_to_one, require_one_mdp, with_lists
from jaxrl_tabular.model.policies import action_probabilities, checked_policy
from jaxrl_tabular.model.steps import checked_at_each_step, checked_model, checked_steps_policy
from jaxrl_tabular.model.validity import is_valid_start
from jaxrl_tabular.planning.estimate import ConvergenceError
from jaxrl_tabular.planning.goal import ACCEPTED
from jaxrl_tabular.planning.methods.feasibility import rule_out_infeasible_under
from jaxrl_tabular.planning.operators import Backup

_ACCURACY = 1e-12
_DISCOUNT_TOO_COARSE = REACHES_DEAD_END + 1


def occupancy(mdp: MDP | Sequence[MDP], policy: Any, horizon: int | None = None) -> Array:
    """[S, A]: the expected discounted number of visits to each pair in an episode from the start.

    So `(occupancy * mean reward).sum()` is the policy's start value. At discount 1 it is inf in
    a loop that the policy can enter and never leave. It is differentiable.

    With a `horizon` it is [H, S, A], the visits at each step. The model and the policy may then
    vary in time, as for `finite_horizon`.
    """
    if horizon is not None or not isinstance(mdp, MDP):
        return _within_horizon(mdp, policy, horizon)
    require_one_mdp(mdp)
    require_discount_up_to_one(mdp)
    mdp = with_lists(mdp)
    policy = checked_policy(policy, mdp)
    status, closed, entered = _loops(mdp, policy, mdp.discount)
    valid = _is_defined(mdp, status)
    weights = action_probabilities(policy, mdp.num_actions)
    counts = visits(mdp, weights * ~closed[:, None], mdp.start)[1]
    xp = namespace(counts, closed)
    counts = xp.where((closed & entered)[:, None] & (weights > 0), np.inf, counts)
    return _trusted("the occupancy", counts * _unless(valid, counts))


def _within_horizon(given: MDP | Sequence[MDP], policy: Any, horizon: Any) -> Array:
    mdp, first, horizon = checked_model(given, horizon)
    require_memory(16 * horizon * first.legal.size, f"a horizon of {horizon:,} steps")
    policy, per_step = checked_steps_policy(policy, mdp, horizon)
    status, counts = stage_visits(with_lists(mdp), first.start, policy, per_step, horizon)
    valid = _is_defined(first, status)
    if checks.is_traced(valid):
        return counts * _unless(valid, counts)
    if not valid:
        checked_at_each_step(policy, per_step, mdp, horizon)
        raise ValueError("the policy has an empty row in a state that can go on")
    return on_device(counts)


def _is_defined(mdp: MDP, status: Any) -> Any:
    if not checks.is_traced(status) and status == REACHES_DEAD_END:
        raise ValueError(
            "from the start, this policy can reach a state in which every action pays -inf, and "
            "what follows is not defined; start where the policy's value is finite"
        )
    return np.True_ & (status == VALID) & is_valid_start(mdp)


def stationary_distribution(mdp: MDP, policy: Any) -> Array:
    """[S]: the long-run share of steps that begin in each state, from the start.

    An episode that terminates starts again. The discount and the time limit play no part. The
    chain may be periodic, or fall into several parts. It is differentiable.
    """
    require_one_mdp(mdp)
    mdp = with_lists(mdp)
    policy, states = checked_policy(policy, mdp), (mdp.num_states,)
    types = (jax.ShapeDtypeStruct(states, dtype) for dtype in (float_type(), np.int32))
    status, (shares, pin) = run(_stationary, table_of(mdp), policy_of(policy), mdp.start, *types)
    if checks.is_traced(mdp, policy):
        weights = action_probabilities(policy, mdp.num_actions)
        shares = _differentiable(mdp.unnamed().replace(discount=1), weights, shares, pin)
    return _trusted("the distribution", shares * _unless(_is_defined(mdp, status), shares))


def is_proper(mdp: MDP, policy: Any) -> Array:
    """Whether `policy` ends the episode with probability 1 from every state, with no time limit."""
    require_one_mdp(mdp)
    status, closed, _ = _loops(mdp, checked_policy(policy, mdp), float_type().type(1))
    return on_device((status == VALID) & ~closed.any())


def _unless(valid: Any, result: Any) -> Any:
    """1 or NaN. As a factor, it reaches the derivative too."""
    return namespace(result).where(valid, 1, np.nan).astype(result.dtype)


def _trusted(subject: str, result: Any) -> Array:
    if not checks.is_traced(result) and np.isnan(result).any():
        raise ConvergenceError(
            f"{subject} cannot be trusted: some parts of the policy's chain are joined too weakly "
            "for iteration and are too large to eliminate, or too weakly even for that; "
            "treat the parts separately"
        )
    return on_device(result)


def _loops(mdp: MDP, policy: Any, discount: Any) -> tuple[Any, Any, Any]:
    """A status, where the policy stays for ever or risks a dead end, and where it can come to."""
    table, marks = table_of(mdp), jax.ShapeDtypeStruct((mdp.num_states,), bool)
    table.discount = discount
    status, (closed, entered) = run(_mark_loops, table, policy_of(policy), mdp.start, marks, marks)
    if not checks.is_traced(status) and status == _DISCOUNT_TOO_COARSE:
        raise ConvergenceError(
            f"in {discount.dtype}, the rounding of the discount could change the occupancy by over "
            f"{ACCEPTED:g} of itself; lower the discount, or {wording.options.float64}"
        )
    return status, closed, entered


def _mark_loops(table: Table, policy: Policy, start: Floats, closed: Flags, entered: Flags) -> int:
    rows = read_endless(table)
    weights = read_policy(rows, policy)
    for state in range(rows.states):
        closed[state], entered[state] = False, start[state] > 0
    if not rows.valid:
        return INVALID
    lost = rule_out_infeasible_under(rows, weights)
    if _starts_lost(rows, start, lost):
        return REACHES_DEAD_END
    if rows.discount == 1:
        chain = follow(rows, weights).chain
        parts = components(chain)
        copied(closed, rows.states, closed_states(chain, parts))
        _enter(chain, parts, entered)
    for state in range(rows.states):
        closed[state] = closed[state] or lost[state]
    if rows.rounding.discount > ACCEPTED * (1 - rows.discount):
        return VALID if _outlasts_rounding(rows, weights, start) else _DISCOUNT_TOO_COARSE
    return VALID


def _starts_lost(rows: Rows, start: Floats, lost: Flags) -> bool:
    found = False
    for state in range(rows.states):
        found = found or (lost[state] and start[state] > 0)
    return found


def _enter(chain: Chain, parts: Components, entered: Flags) -> None:
    """Spread the marks to all states that the chain can come to."""
    for part in range(parts.count - 1, -1, -1):
        reached = False
        for i in range(parts.first[part], parts.first[part + 1]):
            reached = reached or entered[parts.members[i]]
        for i in range(parts.first[part], parts.first[part + 1] if reached else 0):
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


def _stationary(table: Table, policy: Policy, start: Floats, shares: Floats, pin: Ints) -> int:
    """Episodes start again until one enters a closed class. If none can, the shares are theirs."""
    table.discount = 1.0
    rows, states = read_endless(table), table.states
    weights = read_policy(rows, policy)
    filled(shares, states, math.nan)
    filled(pin, states, -1)
    if not rows.valid:
        return INVALID
    if _starts_lost(rows, start, rule_out_infeasible_under(rows, weights)):
        return REACHES_DEAD_END
    chain = follow(rows, weights).chain
    found, counts = long_run(chain, inflow(chain), no_experience()), floats(states)
    solved = solve(found.solver, copied(floats(states), states, start), counts, True, _ACCURACY)
    entered, total, absorbed, classes = flags(states), 0.0, 0.0, 0
    for state in range(states):
        entered[state] = start[state] > 0
    _enter(chain, found.parts, entered)
    for state in range(states):
        pin[state] = found.pin[found.parts.label[state]] if entered[state] else -1
        total, absorbed = total + counts[state], absorbed + counts[state] * (pin[state] == state)
        classes += pin[state] == state
    for state in range(states):
        shares[state] = counts[state] / total if classes == 0 else 0.0
        if pin[state] >= 0:
            chance = counts[pin[state]] / absorbed if classes > 1 else 1.0
            shares[state] = chance * found.shares[state]
    decided = total < math.inf and (classes < 2 or absorbed > NEGLIGIBLE)
    return VALID if solved and decided and is_trusted(found) else INVALID


@jax.custom_jvp
def _differentiable(mdp: MDP, weights: Array, shares: Array, pin: Array) -> Array:
    return shares


@_differentiable.defjvp
def _differentiate(primals: Any, tangents: Any) -> Any:
    pin, states = primals[3], jnp.arange(len(primals[3]))
    pinned, recurrent = pin == states, pin >= 0

    def plainly(mdp: MDP, weights: Array) -> Array:
        ahead = jax.linear_transpose(Backup.of(mdp).storage.ahead, mdp.start)
        counts = visits(mdp, weights * ~pinned[:, None], mdp.start)[0]
        cycles = visits(mdp, weights * ~pinned[:, None], *ahead(pinned[:, None] * weights))[0]
        lengths = jnp.where(recurrent, jax.ops.segment_sum(cycles, pin, len(pin))[pin], 1)
        chances = jnp.where(pinned.sum() > 1, counts[pin], 1)
        shares = jnp.where(pinned.any(), recurrent * chances * cycles / lengths, counts)
        return shares / shares.sum()

    return _differentiable(*primals), jax.jvp(plainly, primals[:2], tangents[:2])[1]
