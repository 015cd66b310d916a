"""The public planners for total reward, discounted or not."""

import functools
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.machine import on_device, require_memory
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import checked_policy
from jaxrl_tabular.planning.estimate import Estimate, endless_goal
from jaxrl_tabular.planning.goal import Goal
from jaxrl_tabular.planning.matrix_free.watching import SavedValues, Watch
from jaxrl_tabular.planning.methods.plan import MAX_ITERATIONS
from jaxrl_tabular.planning.methods.total_reward import METHODS
from jaxrl_tabular.planning.methods.value_iteration import back_up_in_place
from jaxrl_tabular.planning.operators import action_values, bellman_backup
from jaxrl_tabular.planning.optimise import Request, evaluated, optimise, softened


class Evaluation(Struct):
    """The values of a policy."""

    values: Array  # [S]
    q: Array  # [S, A], -inf for illegal actions
    state_bounds: Array  # [S]: no value is further than its own from the exact answer.
    error_bound: Array  # The largest of them
    converged: Array  # Whether the bounds meet the tolerance
    iterations: Array  # Greedy backups, or improvements of the policy
    method_number: Array
    iterates: Array | None = None  # [n, S, A]: Q after each of the first n passes, on request

    @property
    def method(self) -> str:
        """The name of the method that ran. For a batch, the names of all that did."""
        if checks.is_traced(self.method_number):
            return "not chosen until it runs"
        return ", ".join(METHODS[number] for number in np.unique(self.method_number))


class Solution(Evaluation):
    """The optimal values, and a policy for them."""

    policy: Array  # [S] int32; [S, A] probabilities from `soft_value_iteration`
    log_policy: Array | None = None  # Their logs, which are finite wherever `q` is


def solve(
    mdp: MDP,
    *,
    tolerance: Any = None,
    initial_values: Any = None,
    max_iterations: int = MAX_ITERATIONS,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Solution:
    """Find V*, Q* and an optimal policy, by a method that adapts to the problem.

    Args:
        mdp: The model. Its time limit plays no part.
        tolerance: The largest absolute error allowed in the values. Without one, each is right
            to 1e-5 of its state's scale, or to 1e-3 where the inputs' rounding allows no better.
        initial_values: [S], a guess to start from.
        max_iterations: The most iterations to spend.
        progress: Whether a model that is not stored draws a bar; by default only on a terminal.
        checkpoint: A folder to save the values in, and to resume from.

    Raises:
        ConvergenceError: If the tolerance cannot be met, or a value is +inf or has no limit.
            Under `jit` or `vmap`, `converged` is false instead.
    """
    goal = endless_goal(mdp, tolerance, max_iterations)
    return _solution(
        mdp, goal, _watched(mdp, goal, "fastest", initial_values, progress, checkpoint)
    )


def value_iteration(
    mdp: MDP,
    *,
    tolerance: Any = None,
    initial_values: Any = None,
    in_place: bool = False,
    order: Any = None,
    iterates: int = 0,
    max_iterations: int = MAX_ITERATIONS,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Solution:
    """Like `solve`, by repeating Q(s, a) <- E[r + discount * max_b Q(s', b)].

    Args:
        in_place: Whether each state uses the newest values of those before it.
        order: The states in the order of an in-place pass, which it implies. Others follow.
        iterates: For how many of the first passes to return Q, in `iterates`.
    """
    goal = endless_goal(mdp, tolerance, max_iterations)
    order = _checked_order(order, mdp.num_states) if in_place or order is not None else None
    history = _iterates(mdp, initial_values, iterates, order=order)
    request: Request = "backups" if order is None else 0
    found = _watched(mdp, goal, request, initial_values, progress, checkpoint, order)
    return _solution(mdp, goal, found, iterates=history)


def modified_policy_iteration(
    mdp: MDP,
    *,
    sweeps: int = 20,
    tolerance: Any = None,
    initial_values: Any = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Like `solve`, with up to `sweeps` backups of the greedy policy after each greedy backup."""
    count = checks.whole_number("sweeps", sweeps, least=0, most=2**30)
    goal = endless_goal(mdp, tolerance, max_iterations)
    return _solution(mdp, goal, _watched(mdp, goal, count, initial_values))


def policy_iteration(
    mdp: MDP,
    *,
    tolerance: Any = None,
    initial_policy: Any = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Like `solve`, by evaluating a policy exactly and improving it, from [S] `initial_policy`."""
    goal = endless_goal(mdp, tolerance, max_iterations)
    if (
        initial_policy is not None
        and (initial_policy := checked_policy(initial_policy, mdp)).ndim != 1
    ):
        raise ValueError("initial_policy must be one action for each state")
    return _solution(mdp, goal, optimise(mdp, goal, "exact", policy=initial_policy, watch=Watch()))


def soft_value_iteration(
    mdp: MDP,
    *,
    temperature: Any = 1.0,
    tolerance: Any = None,
    initial_values: Any = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Like `solve`, for reward plus `temperature` times the policy's entropy.

    V(s) = temperature * log sum_a exp(Q(s, a) / temperature), and the policy is their softmax.
    At discount 1, a state whose soft value is unbounded raises an error that names it.
    """
    goal = endless_goal(mdp, tolerance, max_iterations)
    temperature = checks.positive("temperature", temperature)
    found = softened(mdp, goal, temperature, _initial(mdp, initial_values), Watch())
    policy = namespace(found.advantage).exp(found.advantage)
    return _solution(mdp, goal, found, policy=policy, log_policy=found.advantage)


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
    goal, policy = endless_goal(mdp, tolerance, max_iterations), checked_policy(policy, mdp)
    history = _iterates(mdp, initial_values, iterates, policy=policy)
    found = evaluated(mdp, goal, policy, _initial(mdp, initial_values), Watch())
    found.require(mdp, goal)
    return on_device(Evaluation(**_public(found), iterates=history))


def _watched(
    mdp: MDP,
    goal: Goal,
    request: Request,
    initial_values: Any,
    progress: bool | None = None,
    checkpoint: Any = None,
    order: Any = None,
) -> Estimate:
    saved = None if checkpoint is None else SavedValues(checkpoint, mdp)
    earlier = saved and saved.read()
    values = _initial(mdp, initial_values if earlier is None else earlier)
    found = optimise(mdp, goal, request, values=values, order=order, watch=Watch(progress, saved))
    if saved:
        saved.write(found.values)
    return found


def _solution(mdp: MDP, goal: Goal, found: Estimate, **fields: Any) -> Solution:
    found.require(mdp, goal)
    return on_device(Solution(**_public(found) | {"policy": found.policy} | fields))


def _public(found: Estimate) -> dict[str, Any]:
    names = "values", "q", "state_bounds", "error_bound", "converged", "iterations"
    return {name: getattr(found, name) for name in names} | {"method_number": found.method}


def _initial(mdp: MDP, values: Any) -> Array | None:
    if values is None:
        return None
    values = checks.vector("initial_values", values, mdp.num_states)
    return namespace(values).nan_to_num(values, neginf=0, posinf=0)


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
    def one_pass(values: Array, _: None) -> tuple[Array, Array]:
        if order is None:
            return bellman_backup(mdp, values, policy), action_values(mdp, values)
        return back_up_in_place(mdp, values, order)

    return lax.scan(one_pass, initial, length=count)[1]
