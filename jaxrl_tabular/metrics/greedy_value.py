"""The values of the policy that is greedy for a Q table, for many runs at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxrl_tabular.core.numerics import pairwise_sum, unit_roundoff
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning import graph
from jaxrl_tabular.planning.gradients import FixedPoint, differentiable
from jaxrl_tabular.planning.methods.linear import Chains
from jaxrl_tabular.planning.operators import greedy_policy
from jaxrl_tabular.planning.outcomes import Outcomes


def greedy_choice(model: Outcomes, q: Array) -> Array:
    """[A, S] probabilities, with ties shared evenly."""
    return greedy_policy(jnp.where(model.legal.T, q, -jnp.inf), share_ties=True).T


def greedy_values(mdp: MDP, q: Array, guess: Array, tolerance: Array, *, discounted: bool) -> Array:
    """[S] values within `tolerance`, with ties shared evenly. A good `guess` saves time.

    `discounted` promises a discount below 1. Otherwise the optimum must be known to be below
    +inf, which proves that every loop either pays nothing or loses.
    """
    model = Outcomes.of(mdp)
    policy = greedy_choice(model, q)
    evaluate = _with_runs_last(_discounted_values if discounted else _total_values)
    values, constant = evaluate(*lax.stop_gradient((model, policy, guess, tolerance)))
    known = FixedPoint(
        values=values, q=policy.T, policy=policy.T, constant=constant, valid=jnp.bool_(True)
    )
    return differentiable(mdp, None, known)[0]


def _solve(chains: Chains, b: Array, guess: Array, tolerance: Array, horizon: Array) -> Array:
    """No value is off by more than the largest residual times the horizon."""
    hopeless = ~(tolerance >= 0) | ~jnp.isfinite(horizon) | ~jnp.isfinite(b).all(axis=0)
    absolute = jnp.where(hopeless, jnp.inf, tolerance / horizon / 2)
    guess = jnp.where(jnp.isfinite(guess), guess, 0)
    values, solved = chains.solve(
        jnp.where(hopeless[None], 0, b), guess, absolute, 4 * unit_roundoff(b) / horizon
    )
    return jnp.where((solved & ~hopeless)[None], values, jnp.nan)


def _discounted_values(
    model: Outcomes, policies: Array, guess: Array, tolerance: Array
) -> tuple[Array, Array]:
    reward = pairwise_sum(policies * model.mean_reward[..., None])
    values = _solve(Chains.of(model, policies), reward, guess, tolerance, 1 / (1 - model.discount))
    return values, jnp.zeros(values.shape, bool)


def _total_values(
    model: Outcomes, policies: Array, guess: Array, tolerance: Array
) -> tuple[Array, Array]:
    taken, fades = policies > 0, model.discount < 1
    pays = (taken & ~model.pays_nothing[..., None]).any(axis=0)
    idle = ~graph.can_reach(model, taken, pays | fades)
    trapped = ~graph.can_reach(model, taken, idle | fades, or_end=True)
    doomed = graph.can_reach(model, taken, trapped)
    policies = jnp.where((idle | doomed)[None], 0, policies)
    chains = Chains.of(model, policies)

    def solve(horizon: Array, problem: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        values = _solve(chains, *problem, horizon)
        return 2 * values.max(axis=0), values

    # First the length of an episode, to within a half, and with it the values.
    reward = pairwise_sum(policies * model.mean_reward[..., None])
    lengths = jnp.ones_like(reward), jnp.zeros_like(guess), jnp.where(tolerance >= 0, 1, tolerance)
    problems = jax.tree.map(lambda *both: jnp.stack(both), lengths, (reward, guess, tolerance))
    values = lax.scan(solve, jnp.ones_like(tolerance), problems)[1][1]
    return jnp.where(doomed & (tolerance >= 0)[None], -jnp.inf, values), idle | doomed


@functools.cache
def _with_runs_last(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    """The function for one run. Under `vmap`, runs that share their model go last, not first."""

    def one(model: Outcomes, *per_run: Array) -> Any:
        return jax.tree.map(lambda x: x[..., 0], evaluate(model, *(x[..., None] for x in per_run)))

    function = custom_vmap(one)

    @function.def_vmap
    def many(size: int, batched: Any, model: Outcomes, *per_run: Array) -> Any:
        if any(jax.tree.leaves(batched[0])):
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
            return jax.vmap(one, axes)(model, *per_run), (True, True)
        runs_last = (
            jnp.moveaxis(array if mapped else jnp.broadcast_to(array, (size, *array.shape)), 0, -1)
            for array, mapped in zip(per_run, batched[1:], strict=True)
        )
        return jax.tree.map(jnp.transpose, evaluate(model, *runs_last)), (True, True)

    return function
