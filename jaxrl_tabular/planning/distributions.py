"""Where a policy spends its time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.model.policies import action_probabilities, checked_policy, is_legal
from jaxrl_tabular.planning import graph
from jaxrl_tabular.planning.estimate import MAX_ITERATIONS, ConvergenceError
from jaxrl_tabular.planning.gradients import sum_of_powers
from jaxrl_tabular.planning.mixing import following
from jaxrl_tabular.planning.outcomes import Outcomes

_MOST_STATES_TO_SQUARE, _SQUARINGS = 1024, 64


def occupancy(mdp: MDP, policy: Any) -> Array:
    """[S, A]: the expected discounted number of visits to each pair in an episode from the start.

    So `(occupancy * mean reward).sum()` is the policy's start value. At discount 1 it is inf in
    a loop that the policy can enter and never leave. It is differentiable.
    """
    require_one_mdp(mdp)
    return _settled("the occupancy", _occupancy(mdp.unnamed(), checked_policy(policy, mdp)))


def stationary_distribution(mdp: MDP, policy: Any) -> Array:
    """[S]: the long-run share of steps that begin in each state, from the start.

    An episode that terminates starts again. The discount and the time limit play no part. The
    chain may be periodic, or fall into several parts.
    """
    require_one_mdp(mdp)
    return _settled("the distribution", _stationary(mdp.unnamed(), checked_policy(policy, mdp)))


def _settled(subject: str, result: Array) -> Array:
    if not checks.is_traced(result) and jnp.isnan(result).any():
        raise ConvergenceError(
            f"{subject} did not settle in {MAX_ITERATIONS:,} steps of the policy"
        )
    return result


@cached_jit
def _occupancy(mdp: MDP, policy: Array) -> Array:
    chain = Outcomes.of(following(mdp, policy))
    fixed = lax.stop_gradient(chain)
    looping = graph.end_components(fixed, fixed.legal & (fixed.discount == 1))[0][0]
    visits = sum_of_powers(
        lambda x: chain.discount * chain.pushed(jnp.where(looping, 0, x)), mdp.start
    )
    entered = looping & (
        graph.largest_behind(fixed, fixed.legal, (mdp.start > 0).astype(jnp.int32)) > 0
    )
    weights = action_probabilities(policy, mdp.num_actions)
    pairs = jnp.where(entered[:, None] & (weights > 0), jnp.inf, visits[:, None] * weights)
    return jnp.where(is_legal(mdp, policy), pairs, jnp.nan)


@cached_jit
def _stationary(mdp: MDP, policy: Array) -> Array:
    """Staying put half the time leaves the shares as they are, and removes any period."""
    chain, start = (
        Outcomes.of(following(mdp, policy)),
        jnp.where(is_legal(mdp, policy), mdp.start, jnp.nan),
    )

    def step(shares: Array) -> Array:
        shares = shares + chain.pushed(shares) + (shares * chain.ending[0]).sum() * start
        return shares / shares.sum()

    if mdp.num_states <= _MOST_STATES_TO_SQUARE:

        def square(_: Any, moves: Array) -> Array:
            moves = jnp.matmul(moves, moves, precision=lax.Precision.HIGHEST)
            return moves / moves.sum(axis=1, keepdims=True)

        limit = lax.fori_loop(
            0, _SQUARINGS, square, jax.vmap(step)(jnp.eye(len(start), dtype=start.dtype))
        )
        return jnp.matmul(start, limit, precision=lax.Precision.HIGHEST)

    def double(carry: Any) -> Any:
        shares, count, _ = carry
        later = lax.fori_loop(0, count, lambda _, shares: step(shares), shares)
        return later, 2 * count, jnp.abs(later - shares).sum() > 128 * jnp.finfo(start.dtype).eps

    first = start, jnp.int32(1024), jnp.bool_(True)
    shares, _, moving = lax.while_loop(lambda c: c[2] & (c[1] < MAX_ITERATIONS), double, first)
    return jnp.where(moving, jnp.nan, shares)
