"""The exact answers that runs are scored against."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks, wording
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.mdp import MDP, tidied
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.targets import Criterion, EpsilonGreedyQ, PolicyValues, Target
from jaxrl_tabular.planning.average_reward import average_reward
from jaxrl_tabular.planning.estimate import ConvergenceError, Estimate, Goal
from jaxrl_tabular.planning.finite_horizon import finite_horizon
from jaxrl_tabular.planning.mixing import exploring
from jaxrl_tabular.planning.operators import action_values
from jaxrl_tabular.planning.optimise import optimise, quickest_to_compile
from jaxrl_tabular.planning.solvers import evaluated

# A learner's error may be tiny, so take all the accuracy there is.
ROUNDING_FLOOR = Goal(absolute=0.0, relative=0.0)
_exploring = cached_jit(exploring)


class Optimum(Struct):
    q: Array  # [S, A], or [H, S, A]
    values: Array  # V*, or the best gain
    error_bound: Array  # Of the values
    converged: Array
    determined: Array  # Whether `q` is the only answer, up to a constant


class Reference(Struct):
    """The answer for one MDP and one target. It is NaN where planning failed without raising."""

    table: Array  # Like the learner's
    counted: Array  # [S, A] or [S]: the entries that a run can update
    tolerance: Array  # Of a policy's value
    discounted: bool = static(default=False)  # Known to be below 1, which makes scoring simpler


def optimum(mdp: MDP, criterion: Criterion) -> Optimum:
    best: Any
    if criterion == Criterion():
        best = _trusted(mdp, optimise(mdp, ROUNDING_FLOOR, quickest_to_compile(mdp)))
    else:
        try:
            if criterion.horizon:
                best = finite_horizon(mdp, criterion.horizon)
            else:
                best = average_reward(lax.stop_gradient(mdp) if checks.is_traced(mdp) else mdp)
        except ConvergenceError as error:
            error.add_note(f"Or {_without_planning()}.")
            raise
    return Optimum(
        q=best.q,
        values=best.gain if criterion.average else best.values,
        error_bound=best.error_bound,
        converged=best.converged,
        determined=jnp.isfinite(best.bias_error_bound) if criterion.average else best.converged,
    )


def reference(mdp: MDP, optimal: Optimum, target: Target) -> Reference:
    policy = None
    match target:
        case EpsilonGreedyQ(epsilon=epsilon):
            noisy = _exploring(mdp.unnamed(), epsilon)
            method, roundings = quickest_to_compile(noisy), 4 + mdp.num_actions
            best = optimise(noisy, ROUNDING_FLOOR, method, roundings=roundings)
            table, converged = action_values(mdp, _trusted(mdp, best).values), best.converged
        case PolicyValues(policy=policy):
            found = _trusted(mdp, evaluated(mdp, ROUNDING_FLOOR, jax.tree.map(jnp.asarray, policy)))
            table, converged = found.values, found.converged
        case _:
            table, converged = optimal.q, optimal.determined
    discounted = not checks.is_traced(mdp.discount) and float(mdp.discount) < 1
    return _reference(mdp.unnamed(), optimal, table, converged, policy).replace(
        discounted=discounted
    )


def _without_planning() -> str:
    return f"record only {wording.options.only_totals}, which need no planning"


def _trusted(mdp: MDP, result: Estimate) -> Estimate:
    # Values past the range of floats make the learners diverge too, and the result shows that.
    if not checks.is_traced(result) and not result.converged and not _overflows(mdp):
        remedy = f"lower the discount, {wording.options.float64}, or {_without_planning()}"
        result.require(mdp, ROUNDING_FLOOR, remedy)
    return result


@cached_jit
def _overflows(mdp: MDP) -> Array:
    horizon = jnp.where(mdp.discount < 1, 1 / (1 - mdp.discount), mdp.num_states)
    return jnp.isinf(16 * jnp.abs(tidied(mdp).reward).max() * horizon)


@cached_jit
def _reference(
    mdp: MDP, optimal: Optimum, table: Array, converged: Array, policy: Array | None
) -> Reference:
    if policy is None:
        counted = _reachable(mdp, mdp.available)[:, None] & mdp.available
    else:
        counted = _reachable(mdp, action_probabilities(policy, mdp.num_actions) > 0)
    largest = jnp.where(optimal.values == -jnp.inf, 0, jnp.abs(optimal.values)).max()
    return Reference(
        table=jnp.where(converged, table, jnp.nan),
        counted=counted,
        tolerance=jnp.where(optimal.converged, 1e-4 * largest, jnp.nan),
    )


def _reachable(mdp: MDP, taken: Array) -> Array:
    """[S]: the states in which an agent can have to act, if it takes only the actions `taken`."""
    mdp = tidied(lax.stop_gradient(mdp))
    goes_on = taken[..., None] & (mdp.probability > 0) & ~mdp.terminated
    limit = mdp.num_states if mdp.time_limit is None else mdp.time_limit

    def widen(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reached, _, time = carry
        wider = reached.at[mdp.next_state].max(reached[:, None, None] & goes_on)
        return wider, (wider != reached).any(), time + 1

    start = mdp.start > 0, jnp.bool_(True), jnp.int32(1)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < limit), widen, start)[0]
