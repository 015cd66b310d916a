"""Checks of a policy over a horizon, which may differ from step to step."""

from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import checked_policy
from jaxrl_tabular.model.steps import at_step, varies
from jaxrl_tabular.model.stretches import Stretch
from jaxrl_tabular.model.validation import as_indices


def checked_steps_policy(policy: Any, mdp: MDP, horizon: int) -> tuple[Any, bool]:
    """Gives the policy, and whether it has a row for each step. Those rows are checked later."""
    policy, (states, actions) = checks.numeric_array("policy", policy), mdp.legal.shape[-2:]
    is_by_step = policy.ndim == 2 and policy.shape[1] == states and policy.dtype.kind in "iu"
    if policy.ndim == 3 or (
        is_by_step and (len(policy) == horizon or policy.shape != (states, actions))
    ):
        checks.shaped("a policy for each step", policy, (horizon, states, actions)[: policy.ndim])
        if policy.ndim == 3:
            return policy.astype(float_type(), copy=False), True
        return as_indices(policy, actions), True
    if varies(mdp):
        return checked_policy(policy, legal=np.ones((states, actions), bool)), False
    return checked_policy(policy, mdp), False


def checked_at_each_step(policy: Any, per_step: bool, stretches: list[Stretch]) -> list[Any]:
    """Raises the error of the first step whose policy does not suit its model, if there is one."""
    policies = []
    for model, first, length in stretches:
        for step in range(first, first + (length if per_step or varies(model) else 1)):
            own = policy[step] if per_step else policy
            try:
                policies.append(checked_policy(own, at_step(model, step - first)))
            except ValueError as error:
                raise ValueError(f"at step {step}, {error}") from None
    return policies
