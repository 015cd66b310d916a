"""Backward induction."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import two_sum
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities, checked_policy, is_legal
from jaxrl_tabular.planning.estimate import Goal
from jaxrl_tabular.planning.model import Model, chosen
from jaxrl_tabular.planning.outcomes import Outcomes


class HorizonSolution(Struct):
    """Row t of each array is for step t of the episode, with H - t steps left."""

    values: Array  # [H + 1, S]
    q: Array  # [H, S, A]
    policy: Array  # [H, S], greedy for `q`
    error_bound: Array
    converged: Array


def finite_horizon(
    mdp: MDP,
    horizon: int | None = None,
    *,
    policy: Any = None,
    final_values: Any = None,
    tolerance: Any = None,
) -> HorizonSolution:
    """The best discounted sum of the next `horizon` rewards, and a policy for each step.

    Args:
        mdp: The model.
        horizon: The number of steps, which is static. By default the model's time limit.
        policy: [S] actions or [S, A] probabilities, to evaluate in place of the optimum.
        final_values: [S], paid where the last step leaves an episode that has not ended.
        tolerance: As for `solve`, and so are the errors.
    """
    goal = Goal.checked(mdp, tolerance)
    if horizon is None and mdp.time_limit is None:
        raise ValueError("give a horizon, since the MDP has no time limit")
    horizon = checks.whole_number(
        "horizon", mdp.time_limit if horizon is None else horizon, least=1, most=2**31 - 1
    )
    require_memory(16 * horizon * mdp.legal.size, f"a horizon of {horizon:,} steps")
    final = checks.vector(
        "final_values",
        np.zeros(mdp.num_states) if final_values is None else final_values,
        mdp.num_states,
    )
    if not checks.is_traced(final) and not np.isfinite(final).all():
        raise ValueError(
            f"final_values must be finite, but state {np.argmin(np.isfinite(final))}'s is not"
        )
    policy = None if policy is None else checked_policy(policy, mdp)
    solution = _induct(mdp.unnamed(), goal, final, policy, horizon)
    goal.require(solution.converged, solution.error_bound)
    return solution


@functools.partial(cached_jit, static=(4,))
def _induct(mdp: MDP, goal: Goal, final: Array, policy: Any, horizon: int) -> HorizonSolution:
    model = Outcomes.of(lax.optimization_barrier(mdp))
    weights = None if policy is None else action_probabilities(policy, mdp.num_actions).T

    def step_back(carry: Any, _: None) -> Any:
        """V is `values + rest`, within `error`. In one float, long horizons would lose digits."""
        values, rest, error = carry
        advantage, noise = model.advantage(values)
        gaps = advantage + model.discount * model.ahead(rest)
        noise += 4 * model.roundoff * jnp.abs(gaps) + model.backup_error(rest)
        noise += (model.discount + 16 * model.roundoff) * model.ahead(error)
        greedy = model.greedy(gaps)
        if weights is None:
            change = chosen(gaps, greedy)
            error = model.best(gaps - change[None] + noise)
        else:
            change = (weights * gaps).sum(axis=0)
            noise += (len(gaps) + 2) * model.roundoff * jnp.abs(gaps)
            error = (weights * noise).sum(axis=0)
        values, rest = two_sum(values, change)
        return (values, rest, error), (values, greedy, (error + jnp.abs(rest)).max())

    def with_plain_derivative(carry: Any, _: None) -> Any:
        later, exact = carry
        exact, (values, greedy, error) = step_back(lax.stop_gradient(exact), None)
        q = Model.action_values(model, later)
        plain = chosen(q, greedy) if weights is None else (weights * q).sum(axis=0)
        values = lax.stop_gradient(values) + (plain - lax.stop_gradient(plain))
        return (values, lax.stop_gradient(exact)), (values, q.T, greedy, lax.stop_gradient(error))

    start = final, (final, jnp.zeros_like(final), model.roundoff * jnp.abs(final))
    _, (values, q, greedy, errors) = lax.scan(
        with_plain_derivative, start, length=horizon, reverse=True
    )
    bound = jnp.where(
        jnp.isfinite(values).all(), 1.01 * jnp.maximum(errors.max(), start[1][2].max()), jnp.inf
    )
    if weights is None:
        rewards = jax.vmap(functools.partial(chosen, model.reward_size))(greedy)
    else:
        rewards, bound = (
            weights * model.reward_size,
            jnp.where(is_legal(mdp, policy), bound, jnp.inf),
        )
    return HorizonSolution(
        values=jnp.concatenate([values, final[None]]),
        q=jnp.where(mdp.available[None], q, -jnp.inf),
        policy=greedy,
        error_bound=lax.stop_gradient(bound),
        converged=goal.accepts(bound, values, rewards),
    )
