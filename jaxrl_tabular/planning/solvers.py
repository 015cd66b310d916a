"""The public planners for total reward, discounted or not."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import checked_policy, is_legal
from jaxrl_tabular.planning.estimate import MAX_ITERATIONS, Estimate, Goal
from jaxrl_tabular.planning.methods.backups import (
    Evaluating,
    InPlace,
    Method,
    Synchronous,
    back_up_in_place,
)
from jaxrl_tabular.planning.mixing import following
from jaxrl_tabular.planning.operators import action_values, bellman_backup
from jaxrl_tabular.planning.optimise import ADAPTIVE, optimise, quickest_to_compile
from jaxrl_tabular.planning.outcomes import Outcomes


class Evaluation(Struct):
    """The values of a policy."""

    values: Array  # [S]
    q: Array  # [S, A], -inf for illegal actions
    error_bound: Array  # No entry of `values` is further than this from the exact answer.
    converged: Array  # Whether the bound meets the tolerance
    iterations: Array  # Greedy backups, or improvements of the policy
    iterates: Array | None = None  # [n, S, A]: Q after each of the first n passes, on request


class Solution(Evaluation):
    """The optimal values, and a policy for them."""

    policy: Array  # [S] int32; [S, A] probabilities from `soft_value_iteration`


def solve(
    mdp: MDP,
    *,
    tolerance: Any = None,
    initial_values: Any = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Find V*, Q* and an optimal policy, by a method that adapts to the problem.

    Args:
        mdp: The model. Its time limit plays no part.
        tolerance: The largest absolute error allowed in the values. Without one, the aim is
            1e-5 of the largest value, and 1e-3 of it is accepted where rounding allows no better.
        initial_values: [S], a guess to start from.
        max_iterations: The most iterations to spend.

    Raises:
        ConvergenceError: If the tolerance cannot be met, or a value is +inf or has no limit.
            Under `jit` or `vmap`, `converged` is false instead.
    """
    return _solved(mdp, Goal.checked(mdp, tolerance, max_iterations), ADAPTIVE, initial_values)


def value_iteration(
    mdp: MDP,
    *,
    tolerance: Any = None,
    initial_values: Any = None,
    in_place: bool = False,
    order: Any = None,
    iterates: int = 0,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Like `solve`, by repeating Q(s, a) <- E[r + discount * max_b Q(s', b)].

    Args:
        in_place: Whether each state uses the newest values of those before it.
        order: The states in the order of an in-place pass, which it implies. Others follow.
        iterates: For how many of the first passes to return Q, in `iterates`.
    """
    goal = Goal.checked(mdp, tolerance, max_iterations)
    order = _checked_order(order, mdp.num_states) if in_place or order is not None else None
    history = _iterates(mdp, initial_values, iterates, order=order)
    method = Synchronous() if order is None else InPlace(order=order)
    return _solved(mdp, goal, method, initial_values).replace(iterates=history)


def modified_policy_iteration(
    mdp: MDP,
    *,
    sweeps: int = 20,
    tolerance: Any = None,
    initial_values: Any = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Like `solve`, with `sweeps` backups of the greedy policy after each greedy backup."""
    count = checks.whole_number("sweeps", sweeps, least=0, most=2**30)
    method = Evaluating(backups=np.int32(count), adaptive=False)
    return _solved(mdp, Goal.checked(mdp, tolerance, max_iterations), method, initial_values)


def policy_iteration(
    mdp: MDP,
    *,
    tolerance: Any = None,
    initial_policy: Any = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Like `solve`, by evaluating a policy exactly and improving it, from [S] `initial_policy`."""
    goal = Goal.checked(mdp, tolerance, max_iterations)
    if (
        initial_policy is not None
        and (initial_policy := checked_policy(initial_policy, mdp)).ndim != 1
    ):
        raise ValueError("initial_policy must be one action for each state")
    return _solution(mdp, goal, optimise(mdp, goal, None, initial=initial_policy))


def soft_value_iteration(
    mdp: MDP,
    *,
    temperature: Any = 1.0,
    tolerance: Any = None,
    initial_values: Any = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Like `solve`, for reward plus `temperature` times the policy's entropy. It needs a discount.

    V(s) = temperature * log sum_a exp(Q(s, a) / temperature), and the policy is their softmax.
    """
    goal, temperature = (
        Goal.checked(mdp, tolerance, max_iterations),
        checks.positive("temperature", temperature),
    )
    if checks.is_known(mdp.discount, 1):
        raise ValueError(
            "soft_value_iteration needs a discount below 1, or entropy may add up for ever"
        )
    initial, temperature = _initial(mdp, initial_values), jnp.asarray(temperature, float_type())
    estimate = optimise(mdp, goal, Synchronous(), initial=initial, temperature=temperature)
    return _solution(mdp, goal, estimate).replace(policy=_softmax(estimate.q, temperature))


def evaluate(
    mdp: MDP,
    policy: Any,
    *,
    tolerance: Any = None,
    initial_values: Any = None,
    iterates: int = 0,
    max_iterations: int = MAX_ITERATIONS,
) -> Evaluation:
    """Find V and Q of `policy`, which is [S] actions or [S, A] probabilities.

    The other arguments, and the errors, are those of `solve` and `value_iteration`.
    """
    goal, policy = Goal.checked(mdp, tolerance, max_iterations), checked_policy(policy, mdp)
    history = _iterates(mdp, initial_values, iterates, policy=policy)
    estimate = evaluated(mdp, goal, policy, _initial(mdp, initial_values))
    estimate.require(mdp, goal)
    return Evaluation(
        **_public(estimate) | {"q": action_values(mdp, estimate.values)}, iterates=history
    )


def evaluated(mdp: MDP, goal: Goal, policy: Array, initial: Array | None = None) -> Estimate:
    """`evaluate` with no check of the input, no error and no Q."""
    chain, valid = _chain_of(mdp.unnamed(), policy)
    estimate = optimise(
        chain, goal, quickest_to_compile(chain), initial=initial, roundings=2 * policy.ndim - 1
    )
    return estimate.replace(
        error_bound=jnp.where(valid, estimate.error_bound, jnp.inf),
        converged=estimate.converged & valid,
    )


@cached_jit
def _chain_of(mdp: MDP, policy: Array) -> tuple[MDP, Array]:
    return following(mdp, policy), is_legal(mdp, policy)


def _solved(mdp: MDP, goal: Goal, method: Method, initial_values: Any) -> Solution:
    return _solution(mdp, goal, optimise(mdp, goal, method, initial=_initial(mdp, initial_values)))


def _solution(mdp: MDP, goal: Goal, estimate: Estimate) -> Solution:
    estimate.require(mdp, goal)
    return Solution(**_public(estimate), policy=estimate.policy)


def _public(estimate: Estimate) -> dict[str, Any]:
    return {
        name: getattr(estimate, name)
        for name in ("values", "q", "error_bound", "converged", "iterations")
    }


def _initial(mdp: MDP, values: Any) -> Array | None:
    if values is None:
        return None
    return jnp.nan_to_num(
        checks.vector("initial_values", values, mdp.num_states), neginf=0, posinf=0
    )


@cached_jit
def _softmax(q: Array, temperature: Array) -> Array:
    legal = jnp.isfinite(q) | ~jnp.isfinite(q).any(axis=1, keepdims=True)
    q = jnp.where(jnp.isfinite(q), q, 0)
    top = lax.stop_gradient(q.max(axis=1, keepdims=True, where=legal, initial=-jnp.inf))
    return jax.nn.softmax(jnp.where(legal, q - top, 0) / temperature, where=legal)


def _checked_order(order: Any, count: int) -> Array:
    if order is None:
        return jnp.arange(count, dtype=jnp.int32)
    order = checks.numeric_array("order", order)
    if order.ndim != 1 or order.dtype.kind not in "iu":
        raise ValueError(f"order must be a list of states, not {order}")
    if not checks.is_traced(order) and len(np.intersect1d(order, np.arange(count))) != len(order):
        raise ValueError(f"order must list states from 0 to {count - 1}, none of them twice")
    rank = jnp.full(count, count).at[order].set(jnp.arange(len(order)))
    return jnp.argsort(rank, stable=True).astype(jnp.int32)


def _iterates(
    mdp: MDP, initial_values: Any, count: Any, order: Any = None, policy: Any = None
) -> Array | None:
    if not (count := checks.whole_number("iterates", count, least=0, most=2**31 - 1)):
        return None
    require_memory(16 * count * mdp.legal.size, f"keeping {count:,} iterates")
    initial = _initial(mdp, np.zeros(mdp.num_states) if initial_values is None else initial_values)
    return _back_up_repeatedly(mdp.unnamed(), initial, count, order, policy)


@functools.partial(cached_jit, static=(2,))
def _back_up_repeatedly(mdp: MDP, initial: Any, count: int, order: Any, policy: Any) -> Array:
    model = Outcomes.of(mdp)

    def one_pass(values: Array, _: None) -> tuple[Array, Array]:
        if order is None:
            return bellman_backup(mdp, values, policy), action_values(mdp, values)
        values, q = back_up_in_place(model, model.mean_reward, values, order)
        return values, jnp.where(mdp.available, q, -jnp.inf)

    return lax.scan(one_pass, initial, length=count)[1]
