"""The public planners."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular import checks
from jaxrl_tabular.mdp import MDP, require_one_mdp
from jaxrl_tabular.numerics import unit_roundoff
from jaxrl_tabular.planning.bellman import Bellman
from jaxrl_tabular.planning.gradients import differentiable
from jaxrl_tabular.planning.iteration import Goal, iterate
from jaxrl_tabular.policies import action_probabilities, checked_policy
from jaxrl_tabular.structs import Struct

MAX_ITERATIONS = 1_000_000
_DEFAULT_AIM, _DEFAULT_ACCEPTANCE = 1e-5, 1e-3


class ConvergenceError(RuntimeError, ValueError):
    """A planner could not prove the accuracy that was asked for."""


class Evaluation(Struct):
    """The values of a policy."""

    values: Array  # [S]
    q: Array  # [S, A], -inf for illegal actions
    error_bound: Array  # No entry of `values` is further than this from the exact answer.
    converged: Array  # Whether the bound meets the tolerance
    iterations: Array  # Bellman backups


class Solution(Evaluation):
    """The optimal values, and a policy that is greedy for them."""

    policy: Array  # [S] int32


def value_iteration(
    mdp: MDP, *, tolerance: Any = None, max_iterations: int = MAX_ITERATIONS
) -> Solution:
    """Find V* and Q* by repeating V(s) <- max_a E[r + discount * V(s')].

    Args:
        mdp: The model, with a discount below 1. Its time limit plays no part.
        tolerance: The largest absolute error allowed in the values. Without one, the aim is
            1e-5 of the largest value, and 1e-3 of it is accepted where rounding allows no better.
        max_iterations: The most backups to spend.

    Raises:
        ConvergenceError: If the tolerance cannot be met. Under `jit` or `vmap`, `converged` is
            false instead.
    """
    goal = _goal(mdp, tolerance, max_iterations)
    solution = _optimise(mdp, goal)
    require_convergence(solution, goal)
    return solution


def solve(mdp: MDP, *, tolerance: Any = None, max_iterations: int = MAX_ITERATIONS) -> Solution:
    """Find V* and Q* by the fastest method at hand. The arguments are `value_iteration`'s."""
    return value_iteration(mdp, tolerance=tolerance, max_iterations=max_iterations)


def evaluate(
    mdp: MDP, policy: Any, *, tolerance: Any = None, max_iterations: int = MAX_ITERATIONS
) -> Evaluation:
    """Find V and Q of `policy`, which is [S] actions or [S, A] probabilities.

    The other arguments, and the errors, are `value_iteration`'s.
    """
    goal = _goal(mdp, tolerance, max_iterations)
    evaluation = fixed_point(mdp, goal, checked_policy(policy, mdp))
    require_convergence(evaluation, goal)
    return evaluation


@jax.jit
def fixed_point(
    mdp: MDP, goal: Goal, policy: Array | None = None, share: Array | None = None
) -> Evaluation:
    """The values of the agent that `Bellman` describes, without any check of the input."""
    if policy is not None:
        policy = action_probabilities(policy, mdp.num_actions)
    bellman = Bellman.of(mdp, policy, share)
    estimate = iterate(bellman, goal, unit_roundoff(mdp.probability))
    values, bound = differentiable(bellman, estimate.values), estimate.error_bound
    if bellman.policy is not None:
        on_legal = jnp.where(bellman.legal, bellman.policy, -jnp.inf * (bellman.policy != 0))
        bound = jnp.where((on_legal.sum(axis=0) > 0).all(), bound, jnp.inf)

    # Where rewards cancel and no value can be told from 0, the rewards set the scale.
    largest, reward = jnp.abs(values).max(), jnp.abs(bellman.reward).max()
    scale = jnp.where(largest > bound, largest, jnp.where(reward > 0, reward, 1))
    accepted = jnp.where(goal.absolute > 0, goal.absolute, _DEFAULT_ACCEPTANCE * scale)
    return Evaluation(
        values=values,
        q=jnp.where(mdp.available, bellman.action_values(values).T, -jnp.inf),
        error_bound=bound,
        converged=(bound <= accepted) & jnp.isfinite(bound),
        iterations=estimate.iterations,
    )


@jax.jit
def _optimise(mdp: MDP, goal: Goal) -> Solution:
    optimum = fixed_point(mdp, goal)
    return Solution(**vars(optimum), policy=jnp.argmax(optimum.q, axis=1).astype(jnp.int32))


def require_discount_below_one(mdp: MDP, remedy: str = "") -> None:
    if not checks.is_traced(mdp.discount) and float(mdp.discount) >= 1:
        raise ValueError(f"planning at discount 1 is not supported: use a discount below 1{remedy}")


def _goal(mdp: MDP, tolerance: Any, max_iterations: int) -> Goal:
    require_one_mdp(mdp)
    require_discount_below_one(mdp)
    limit = checks.whole_number("max_iterations", max_iterations, least=1, most=2**31 - 1)
    if tolerance is None:
        return Goal(absolute=0.0, relative=_DEFAULT_AIM, max_iterations=limit)
    tolerance = checks.numeric_array("tolerance", tolerance)
    if not checks.is_traced(tolerance):
        if tolerance.shape or not tolerance > 0:
            raise ValueError(f"tolerance must be one positive number, not {tolerance}")
        # Zero would mean no tolerance, so a tiny one must not round to it.
        tolerance = max(float(tolerance), float(jnp.finfo(mdp.reward.dtype).tiny))
    return Goal(absolute=tolerance, relative=0.0, max_iterations=limit)


def require_convergence(result: Evaluation, goal: Goal, remedy: str = "") -> None:
    """Raise an error that names the cause and the cure, unless `result` is converged or traced."""
    if checks.is_traced(result.converged) or result.converged:
        return
    wanted = f"the tolerance {goal.absolute:g}" if goal.absolute else "1e-3 of the largest value"
    missed = f"did not converge: the error bound {float(result.error_bound):.3g} is above {wanted}"
    if result.iterations >= goal.max_iterations:
        cause = f"after {int(result.iterations)} backups"
        cure = "raise max_iterations or the tolerance, or lower the discount"
    else:
        cause = f"and {result.values.dtype} allows no better"
        cure = "give a larger tolerance, or lower the discount or the rewards"
        if result.values.dtype == jnp.float32:
            cure += ', or build the model in float64: jax.config.update("jax_enable_x64", True)'
    raise ConvergenceError(f"planning {missed} {cause}; {remedy or cure}")
