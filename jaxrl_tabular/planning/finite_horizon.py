"""Backward induction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import on_device
from jaxrl_tabular.model.ambiguity import Ambiguity
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.steps_policies import checked_at_each_step, checked_steps_policy
from jaxrl_tabular.model.stretches import Stretch, checked_model
from jaxrl_tabular.planning.asking import goal_of, rule_of
from jaxrl_tabular.planning.criteria import over_horizon
from jaxrl_tabular.planning.engines import Attempt
from jaxrl_tabular.planning.joining import over_stretches
from jaxrl_tabular.planning.results import Result, common_fields, require
from jaxrl_tabular.xla.watching import Watch


class HorizonSolution(Result):
    """Row t of each array is for step t of the episode, with H - t steps left."""

    values: Array  # [H + 1, S]
    q: Array  # [H, S, A]
    policy: Array  # [H, S], greedy for `q`; or with a temperature, [H, S, A] probabilities
    log_policy: Array | None = None  # Their logs, which are finite wherever `q` is


def finite_horizon(
    mdp: MDP | Sequence[MDP],
    horizon: int | None = None,
    *,
    ambiguity: Ambiguity | None = None,
    temperature: Any = None,
    policy: Any = None,
    final_values: Any = None,
    tolerance: Any = None,
    engine: str = "auto",
) -> HorizonSolution:
    """The best discounted sum of the next `horizon` rewards, and a policy for each step.

    Args:
        mdp: The model; or a list with one for each step, whose own discount applies to what
            follows. They need the same states, but not the same number of actions.
        horizon: The number of steps, which is static. By default the model's time limit.
        ambiguity: As for `solve`. Nature picks anew at each step.
        temperature: Adds this times the policy's entropy, as in `soft_value_iteration`.
        policy: To evaluate in place of the optimum: [S] actions or [S, A] probabilities, or either
            with an axis of steps in front.
        final_values: [S], paid where the last step leaves an episode that has not ended. A
            value of -inf forbids a state.
        tolerance: As for `solve`, and so are the errors.
        engine: As for `solve`.
    """
    stretches, first, horizon = checked_model(mdp, horizon)
    goal, per_step = goal_of(tolerance), False
    if final_values is not None:
        final_values = checks.vector("final_values", final_values, first.num_states)
        if not checks.is_traced(final_values) and not (sound := final_values < np.inf).all():
            raise ValueError(
                f"final_values must be finite or -inf, but state {np.argmin(sound)}'s is not"
            )
    if temperature is not None and policy is not None:
        raise TypeError(
            "give a policy to evaluate, or a temperature to optimise with, but not both"
        )
    if policy is not None:
        policy, per_step = checked_steps_policy(policy, stretches[0].model, horizon)

    def induct(stretch: Stretch, final: Any) -> Attempt[Estimate]:
        own = policy[stretch.steps] if per_step else policy
        rule = rule_of(policy=own, per_step=per_step, temperature=temperature)
        question = rule, goal, stretch.length, engine, final
        watch = Watch(shares_devices=True)
        return over_horizon(stretch.model, *question, watch=watch, ambiguity=ambiguity)

    attempt = over_stretches(induct, stretches, final_values, goal)
    if policy is not None and not checks.is_traced(attempt.status) and not attempt.converged:
        checked_at_each_step(policy, per_step, stretches)
    require(attempt, first, goal)
    found = attempt.answer
    chosen = {"policy": found.policy}
    if temperature is not None:
        chosen = {"policy": found.probabilities, "log_policy": found.advantage}
    return on_device(HorizonSolution(**common_fields(attempt), values=found.values, **chosen))
