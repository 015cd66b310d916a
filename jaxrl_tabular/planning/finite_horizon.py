"""Backward induction."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.chains.policies import policy_of
from jaxrl_tabular.chains.stages import table_and_steps
from jaxrl_tabular.compiler.launch.routine import run, to_fill
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import on_device, require_memory
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP, with_lists
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.steps import checked_at_each_step, checked_model, checked_steps_policy
from jaxrl_tabular.planning.estimate import checked_goal, require
from jaxrl_tabular.planning.goal import Goal
from jaxrl_tabular.planning.gradients import of_soft_stages, of_stages
from jaxrl_tabular.planning.matrix_free import induction
from jaxrl_tabular.planning.matrix_free.rounds import Rule
from jaxrl_tabular.planning.matrix_free.watching import Watch
from jaxrl_tabular.planning.methods.induction import induct
from jaxrl_tabular.planning.methods.stage import Choice, Stages
from jaxrl_tabular.planning.optimise import is_computed


class HorizonSolution(Struct):
    """Row t of each array is for step t of the episode, with H - t steps left."""

    values: Array  # [H + 1, S]
    q: Array  # [H, S, A]
    policy: Array  # [H, S], greedy for `q`; or with a temperature, [H, S, A] probabilities
    error_bound: Array
    converged: Array
    log_policy: Array | None = None  # Their logs, which are finite wherever `q` is


def finite_horizon(
    mdp: MDP | Sequence[MDP],
    horizon: int | None = None,
    *,
    temperature: Any = None,
    policy: Any = None,
    final_values: Any = None,
    tolerance: Any = None,
) -> HorizonSolution:
    """The best discounted sum of the next `horizon` rewards, and a policy for each step.

    Args:
        mdp: The model; or a list with one for each step, whose own discount applies to what
            follows. They need the same states, but not the same number of actions.
        horizon: The number of steps, which is static. By default the model's time limit.
        temperature: Adds this times the policy's entropy, as in `soft_value_iteration`.
        policy: To evaluate in place of the optimum: [S] actions or [S, A] probabilities, or either
            with an axis of steps in front.
        final_values: [S], paid where the last step leaves an episode that has not ended. A
            value of -inf forbids a state.
        tolerance: As for `solve`, and so are the errors.
    """
    mdp, first, horizon = checked_model(mdp, horizon)
    goal, per_step = checked_goal(first, tolerance), False
    if final_values is not None:
        final_values = checks.vector("final_values", final_values, mdp.num_states)
        if not checks.is_traced(final_values) and not (sound := final_values < np.inf).all():
            raise ValueError(
                f"final_values must be finite or -inf, but state {np.argmin(sound)}'s is not"
            )
    if temperature is not None and policy is not None:
        raise TypeError(
            "give a policy to evaluate, or a temperature to optimise with, but not both"
        )
    if temperature is not None:
        temperature = checks.positive("temperature", temperature)
        temperature = (
            temperature if checks.is_traced(temperature) else float_type().type(temperature)
        )
    if policy is not None:
        policy, per_step = checked_steps_policy(policy, mdp, horizon)
    rule = Rule(policy=policy, temperature=temperature)
    return inducted(mdp, goal, horizon, rule, final_values, per_step=per_step, watch=Watch())[0]


def inducted(
    mdp: MDP,
    goal: Goal,
    horizon: int,
    rule: Rule,
    final: Any = None,
    *,
    per_step: bool = False,
    advantage: bool = False,
    watch: Watch | None = None,
) -> tuple[HorizonSolution, Array]:
    """The solution, and on request the [H, S, A] advantages from its unrounded values."""
    policy, soft = rule.policy, rule.temperature is not None
    require_memory(
        24 * horizon * mdp.num_states * mdp.num_actions, f"a horizon of {horizon:,} steps"
    )
    final = np.zeros(mdp.num_states, float_type()) if final is None else final
    if is_computed(mdp) and not per_step:
        converged, arrays = induction.induct(mdp, goal, horizon, rule, final, watch)
    else:
        mdp = with_lists(mdp)
        converged, arrays = _from_lists(mdp, goal, horizon, rule, final, per_step, advantage)
    values, q, greedy, bound, gaps, chances = arrays
    if policy is not None and not checks.is_traced(converged) and not converged:
        checked_at_each_step(policy, per_step, mdp, horizon)
    require(goal, converged, bound)
    if soft and checks.is_traced(mdp, rule, final):
        values, q, gaps = of_soft_stages(
            mdp.unnamed(), rule.temperature, final, values, q, gaps, converged
        )
        chances = jnp.exp(gaps)
    elif checks.is_traced(mdp, rule, final):
        weights = action_probabilities(greedy if policy is None else policy, mdp.num_actions)
        values, q = of_stages(
            mdp.unnamed(), jnp.broadcast_to(weights, q.shape), final, values, q, converged
        )
    chosen = {"policy": chances, "log_policy": gaps} if soft else {"policy": greedy}
    solution = HorizonSolution(values=values, q=q, error_bound=bound, converged=converged, **chosen)
    return on_device((solution, gaps))


def _from_lists(
    mdp: MDP, goal: Goal, horizon: int, rule: Rule, final: Any, per_step: bool, advantage: bool
) -> tuple[Any, list[Any]]:
    shape, number = (horizon, *mdp.legal.shape[-2:]), float_type()
    soft = rule.temperature is not None
    choice = Choice(
        follows=rule.policy is not None,
        per_step=per_step,
        policy=policy_of(np.zeros(1, np.int32) if rule.policy is None else rule.policy),
        soft=soft,
        temperature=rule.temperature if soft else number.type(0),  # type: ignore[arg-type]
    )
    stages = Stages(
        values=to_fill((horizon + 1, shape[1]), number),
        q=to_fill(shape, number),
        policy=to_fill(shape[:2], np.int32),
        error_bound=to_fill((), number),
        has_advantage=advantage,
        advantage=to_fill(shape if advantage or soft else (1,), number),
        probabilities=to_fill(shape if soft else (1,), number),
    )
    status, arrays = run(induct, *table_and_steps(mdp, horizon), goal, choice, final, stages)
    return np.True_ & (status == 1), arrays
