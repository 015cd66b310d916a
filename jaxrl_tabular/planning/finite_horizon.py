"""Backward induction."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.chains.policies import policy_of
from jaxrl_tabular.chains.rows import table_of
from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import on_device, require_memory
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities, checked_policy
from jaxrl_tabular.planning.bounds.accuracy import Goal
from jaxrl_tabular.planning.estimate import checked_goal, require
from jaxrl_tabular.planning.gradients import of_stages
from jaxrl_tabular.planning.matrix_free import other_criteria
from jaxrl_tabular.planning.matrix_free.rounds import Rule
from jaxrl_tabular.planning.matrix_free.watching import Watch
from jaxrl_tabular.planning.methods.induction import Stages, induct
from jaxrl_tabular.planning.optimise import is_computed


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
    goal = checked_goal(mdp, tolerance)
    if horizon is None and mdp.time_limit is None:
        raise ValueError("give a horizon, since the MDP has no time limit")
    if horizon is None and checks.is_traced(mdp.time_limit):
        raise TypeError("give a horizon, since the time limit of a traced MDP is not known")
    horizon = checks.whole_number(
        "horizon", mdp.time_limit if horizon is None else horizon, least=1, most=2**31 - 1
    )
    if final_values is not None:
        final_values = checks.vector("final_values", final_values, mdp.num_states)
        if not checks.is_traced(final_values) and not (finite := np.isfinite(final_values)).all():
            raise ValueError(f"final_values must be finite, but state {np.argmin(finite)}'s is not")
    policy = None if policy is None else checked_policy(policy, mdp)
    return inducted(mdp, goal, horizon, policy, final_values, watch=Watch())[0]


def inducted(
    mdp: MDP,
    goal: Goal,
    horizon: int,
    policy: Any = None,
    final: Any = None,
    advantage: bool = False,
    watch: Watch | None = None,
) -> tuple[HorizonSolution, Array]:
    """The solution, and on request the [H, S, A] advantages from its unrounded values."""
    require_memory(16 * horizon * mdp.legal.size, f"a horizon of {horizon:,} steps")
    (states, actions), number, array = mdp.legal.shape, float_type(), jax.ShapeDtypeStruct
    final = np.zeros(states, number) if final is None else final
    stages = Stages(
        horizon=horizon,
        values=array((horizon + 1, states), number),
        q=array((horizon, states, actions), number),
        policy=array((horizon, states), np.int32),
        error_bound=array((), number),
        has_advantage=advantage,
        advantage=array((horizon, states, actions) if advantage else (1,), number),
    )
    if is_computed(mdp):
        converged, arrays = other_criteria.induct(
            mdp, goal, horizon, Rule(policy=policy), final, watch
        )
    else:
        followed = (
            policy is not None,
            policy_of(np.zeros(1, np.int32) if policy is None else policy),
        )
        status, arrays = run(induct, table_of(mdp), goal, *followed, final, stages)
        converged = np.True_ & (status == 1)
    values, q, greedy, bound, gaps = arrays
    require(goal, converged, bound)
    if checks.is_traced(mdp, policy, final):
        weights = action_probabilities(greedy.reshape(-1) if policy is None else policy, actions)
        weights = weights.reshape(q.shape) if policy is None else jnp.broadcast_to(weights, q.shape)
        values, q = of_stages(mdp.unnamed(), weights, final, values, q, converged)
    solution = HorizonSolution(
        values=values, q=q, policy=greedy, error_bound=bound, converged=converged
    )
    return on_device((solution, gaps))
