"""The exact answers that runs are scored against."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.compiler.launch.routine import run, to_fill
from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.core import checks, wording
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.metrics.greedy_value import start_value
from jaxrl_tabular.metrics.planned import engine_for, evaluated
from jaxrl_tabular.metrics.projection import Projection
from jaxrl_tabular.model.feasibility import endangered_states
from jaxrl_tabular.model.mdp import MDP, concrete_if_known
from jaxrl_tabular.model.policies import action_probabilities, checked_policy
from jaxrl_tabular.model.targets import (
    Criterion,
    EpsilonGreedyQ,
    LinearValues,
    OfPolicy,
    PolicyQ,
    Tabulated,
    Target,
)
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.native.scoring.reachable import mark_reachable
from jaxrl_tabular.planning.asking import goal_of, request_of, rule_of
from jaxrl_tabular.planning.criteria import long_run, over_horizon, total_reward
from jaxrl_tabular.planning.engines import Attempt
from jaxrl_tabular.planning.results import ConvergenceError, require
from jaxrl_tabular.planning.tables import table_of

_ALL_DIGITS = 1e-14  # A learner's error, or the gap between two actions, may be tiny.


class Optimum(Struct):
    q: Array  # [S, A], or [H, S, A]
    values: Array  # V*, or the best gain
    gaps: Array  # V* - Q*, which regret adds up. They keep digits that the rounded values lack.
    converged: Array
    determined: Array  # Whether `q` is the only answer, up to a constant


class Reference(Struct):
    """The answer for one MDP and one target. It is NaN where planning failed without raising."""

    table: Array  # Like the learner's
    counted: Array  # [S, A] or [S]: the entries that a run can update
    tolerance: Array  # Of a policy's value
    policy_value: Array | None  # Of the policy whose Q is predicted
    projection: Projection | None


def optimum(mdp: MDP, criterion: Criterion) -> Optimum:
    engine, goal = engine_for(mdp), _goal()
    if criterion == Criterion():
        request = request_of(keeps_advantage=True)
        attempt = _trusted(mdp, total_reward(mdp, rule_of(), goal, request, engine))
    else:
        if horizon := criterion.horizon:
            attempt = over_horizon(mdp, rule_of(), goal, horizon, engine, keeps_advantage=True)
        else:
            attempt = long_run(mdp, rule_of(), goal, engine)
        try:
            require(attempt, mdp, goal)
            attempt = _with_one_gain(attempt, mdp) if criterion.average else attempt
        except ConvergenceError as error:
            error.add_note(f"Or {_without_planning()}.")
            raise
    best, converged = attempt.answer, attempt.converged
    xp = namespace(best.q)
    doomed = best.q.max(axis=-1, keepdims=True) == -np.inf
    gaps = xp.where(converged, xp.where(doomed, 0, 0 - best.advantage), np.nan)
    if checks.is_traced(best.q):
        plain = best.q.max(axis=-1, keepdims=True) - best.q  # It gives the derivative.
        plain = jnp.where(jnp.isfinite(plain), plain, 0)
        gaps += plain - lax.stop_gradient(plain)
    return Optimum(
        q=best.q,
        values=best.gains.max() if criterion.average else best.values,
        gaps=gaps,
        converged=converged,
        determined=xp.isfinite(best.bias_error_bound) if criterion.average else converged,
    )


def _with_one_gain(attempt: Attempt[Estimate], mdp: MDP) -> Attempt[Estimate]:
    """Where the best gain differs among states, neither differential Q nor regret is defined."""
    found = attempt.answer
    xp = checks.namespace_for(found.gains)
    gains = xp.asarray(found.gains)
    worst, best = xp.where(gains > -np.inf, gains, np.inf).argmin(), gains.argmax()
    differ = gains[best] > gains[worst] + 2 * xp.asarray(found.error_bound)
    if checks.is_traced(differ):
        status = jnp.where(differ, jnp.int32(Status.FELL_SHORT), attempt.status)
        return dataclasses.replace(attempt, status=status)
    if differ:
        raise ConvergenceError(
            f"the MDP is multichain: state {mdp.state_name(int(worst))!r} cannot earn as much per "
            f"step as state {mdp.state_name(int(best))!r}, so an average-reward learner has no one "
            "gain to be scored against; learn on its parts separately"
        )
    return attempt


def reference(mdp: MDP, optimal: Optimum, target: Target) -> Reference:
    if not checks.is_traced(optimal):  # So that looking at it compiles nothing
        optimal = jax.tree.map(np.asarray, optimal)
    table, converged, taken = optimal.q, optimal.determined, concrete_if_known(mdp).available
    value = None
    match target:
        case EpsilonGreedyQ(epsilon=epsilon) if not checks.is_known(epsilon, 0):
            rule = rule_of(
                epsilon=namespace(epsilon == np.int32(0)).where(epsilon == 0, 1, epsilon)
            )
            found = _trusted(mdp, total_reward(mdp, rule, _goal(), request_of(), engine_for(mdp)))
            xp = namespace(found.answer, epsilon == np.int32(0))
            table = xp.where(epsilon == 0, table, found.answer.q)
            converged = xp.where(epsilon == 0, converged, found.converged)
        case Tabulated():
            return _of_own_table(mdp, optimal, target, taken)
        case OfPolicy(policy=policy):
            policy = checked_policy(policy, mdp)
            found = _trusted(mdp, evaluated(mdp, _goal(), policy))
            table, converged = found.answer.values, found.converged
            if isinstance(target, PolicyQ):
                table, policy = found.answer.q, checked_policy(target.acting, mdp)
                value = jnp.where(converged, start_value(mdp, found.answer.values), np.nan)
            taken = action_probabilities(policy, mdp.num_actions) > 0
    xp = namespace(optimal, table, converged)
    counted = _reachable(mdp, taken) | ~converged  # So that the NaN of a failure shows
    is_linear = isinstance(target, LinearValues) and mdp.storage.is_listed
    return Reference(
        table=xp.where(converged, table, np.nan),
        counted=counted if table.ndim == 1 else counted[:, None] & taken,
        tolerance=_tolerance(optimal),
        policy_value=value,
        projection=Projection.of(mdp, target) if is_linear else None,  # type: ignore[arg-type]
    )


def _of_own_table(mdp: MDP, optimal: Optimum, target: Tabulated, taken: Any) -> Reference:
    table: Any = np.zeros(1, float_type()) if target.table is None else target.table
    if target.acting is not None:
        taken = action_probabilities(checked_policy(target.acting, mdp), mdp.num_actions) > 0
    counted = table != -np.inf
    if table.shape[:1] == taken.shape[:1]:
        reachable = _reachable(mdp, taken).reshape(-1, *[1] * (table.ndim - 1))
        is_q = target.table_name == "q" and target.table is not None
        counted = counted & reachable & (taken if is_q else available_entries(taken, table.shape))
    return Reference(
        table=table,
        counted=counted,
        tolerance=_tolerance(optimal),
        policy_value=None,
        projection=None,
    )


def available_entries(available: Any, shape: tuple[int, ...]) -> Any:
    """Of a table that is not Q. Only one of shape [S, A, ...] is taken to be by action."""
    if len(shape) > 2 and shape[:2] == available.shape:
        return available.reshape(*shape[:2], *[1] * (len(shape) - 2))
    return np.True_


def robust_q(mdp: MDP, ambiguity: Any) -> Any:
    attempt = total_reward(mdp, rule_of(), _goal(), request_of(), "auto", ambiguity=ambiguity)
    attempt = _trusted(mdp, attempt)
    return namespace(attempt.answer.q).where(attempt.converged, attempt.answer.q, np.nan)


def _tolerance(optimal: Optimum) -> Any:
    xp = namespace(optimal)
    largest = xp.where(optimal.values == -np.inf, 0, xp.abs(optimal.values)).max()
    return xp.where(optimal.converged, 1e-4 * largest, np.nan)


def _reachable(mdp: MDP, taken: Any) -> Any:
    """[S]. Searching a model that is not stored would take a pass for each step, so all count.

    Only those that can lead to a dead end do not, since a run is known not to reach them.
    """
    if not mdp.storage.is_listed:
        return ~endangered_states(mdp.storage, mdp.legal, concrete_if_known(mdp).available, taken)
    limit = np.int32(mdp.num_states) if mdp.time_limit is None else mdp.time_limit
    marks = to_fill((mdp.num_states,), bool)
    return run(mark_reachable, table_of(mdp), taken, mdp.start, limit, marks)[1][0]


def _goal() -> Goal:
    return goal_of(relative=_ALL_DIGITS)


def _without_planning() -> str:
    return f"record only {wording.options.only_totals}, which need no planning"


def _trusted(mdp: MDP, result: Attempt[Estimate]) -> Attempt[Estimate]:
    # Values past the range of floats make the learners diverge too, and the result shows that.
    if not checks.is_traced(result.converged) and not result.converged and not _overflows(mdp):
        remedy = f"lower the discount, {wording.options.float64}, or {_without_planning()}"
        require(result, mdp, _goal(), remedy)
    return result


def _overflows(mdp: MDP) -> Array:
    horizon = jnp.where(mdp.discount < 1, 1 / (1 - mdp.discount), mdp.num_states)
    return jnp.isinf(16 * jnp.abs(Task.of(mdp).reward_range).max() * horizon)
