"""The exact answers that runs are scored against."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular import checks
from jaxrl_tabular.learners.protocol import EpsilonGreedyQ, OptimalQ, PolicyValues, Target
from jaxrl_tabular.mdp import MDP, tidied
from jaxrl_tabular.planning.iteration import Goal
from jaxrl_tabular.planning.solvers import (
    MAX_ITERATIONS,
    Evaluation,
    fixed_point,
    require_convergence,
    require_discount_below_one,
)
from jaxrl_tabular.policies import action_probabilities
from jaxrl_tabular.structs import Struct

# Regret adds up the error of Q* at every step, so take all the accuracy there is.
_ROUNDING_FLOOR = Goal(absolute=0.0, relative=0.0, max_iterations=MAX_ITERATIONS)
_WITHOUT_PLANNING = 'record only metrics=("reward", "episodes"), which need no planning'


class Reference(Struct):
    """The answer for one MDP and one target. It is NaN where planning failed without raising."""

    table: Array  # [S, A] or [S]
    counted: Array  # Like `table`: the entries that a run can update
    largest_value: Array  # max |V*|


def optimum(mdp: MDP) -> Evaluation:
    require_discount_below_one(mdp, f", or {_WITHOUT_PLANNING}")
    return _solved(mdp)


@jax.jit
def regret_table(optimal: Evaluation) -> Array:
    """[S, A]: V*(s) - Q*(s, a), which is exactly 0 for the best action."""
    gap = optimal.q.max(axis=1, keepdims=True) - optimal.q
    return jnp.where(optimal.converged, gap, jnp.nan)


def reference(mdp: MDP, optimal: Evaluation, target: Target) -> Reference:
    match target:
        case OptimalQ():
            return _reference(mdp, optimal, optimal, None)
        case EpsilonGreedyQ(epsilon=epsilon):
            return _reference(mdp, optimal, _solved(mdp, _uniform_policy(mdp), epsilon), None)
        case PolicyValues(policy=policy):
            return _reference(mdp, optimal, _solved(mdp, policy), policy)
    raise TypeError(f"a target is OptimalQ, EpsilonGreedyQ or PolicyValues, not {target!r}")


def _solved(mdp: MDP, *behaviour: Any) -> Evaluation:
    result = fixed_point(mdp, _ROUNDING_FLOOR, *behaviour)
    # Values past the range of floats make the learners diverge too, and the result shows that.
    if not checks.is_traced(result) and not _overflows(mdp):
        require_convergence(
            result,
            _ROUNDING_FLOOR,
            f"lower the discount, turn on JAX's x64 mode, or {_WITHOUT_PLANNING}",
        )
    return result


@jax.jit
def _overflows(mdp: MDP) -> Array:
    return jnp.isinf(16 * jnp.abs(tidied(mdp).reward).max() / (1 - mdp.discount))


@jax.jit
def _uniform_policy(mdp: MDP) -> Array:
    legal = tidied(mdp).legal
    return legal / legal.sum(axis=1, keepdims=True, dtype=mdp.reward.dtype)


@jax.jit
def _reference(
    mdp: MDP, optimal: Evaluation, target: Evaluation, policy: Array | None
) -> Reference:
    if policy is None:
        table, counted = target.q, _reachable(mdp, mdp.available)[:, None] & mdp.available
    else:
        table, counted = (
            target.values,
            _reachable(mdp, action_probabilities(policy, mdp.num_actions) > 0),
        )
    return Reference(
        table=jnp.where(target.converged, table, jnp.nan),
        counted=counted,
        largest_value=jnp.where(optimal.converged, jnp.abs(optimal.values).max(), jnp.nan),
    )


def _reachable(mdp: MDP, taken: Array) -> Array:
    """[S]: the states in which an agent can have to act, if it takes only the actions `taken`."""
    mdp = tidied(lax.stop_gradient(mdp))
    goes_on = taken[..., None] & ~mdp.terminated
    limit = mdp.num_states if mdp.time_limit is None else mdp.time_limit

    def widen(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reached, _, time = carry
        wider = reached.at[mdp.next_state].max(reached[:, None, None] & goes_on)
        return wider, (wider != reached).any(), time + 1

    start = mdp.start > 0, jnp.bool_(True), jnp.int32(1)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < limit), widen, start)[0]
