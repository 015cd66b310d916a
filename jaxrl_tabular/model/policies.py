"""Policies as users give them: one action for each state, or a row of probabilities."""

from typing import Any

import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP, concrete_if_known


def checked_policy(policy: Any, mdp: MDP | None = None, *, legal: Any = None) -> Any:
    """[S] int32 actions or [S, A] probabilities, checked against an MDP or its legal actions."""
    policy = checks.numeric_array("policy", policy)
    if policy.ndim not in (1, 2):
        raise ValueError(
            f"policy must be [S] actions or [S, A] probabilities, but has shape {policy.shape}"
        )
    legal = legal if mdp is None else concrete_if_known(mdp).available
    shape = None if legal is None else legal.shape
    if shape is not None and policy.shape != shape[: policy.ndim]:
        raise ValueError(
            f"policy has shape {policy.shape}, but there are {shape[0]} states "
            f"and {shape[1]} actions"
        )
    if not checks.is_traced(policy):
        if policy.ndim == 2:
            policy = checks.distributions(policy, "the policy in state {}".format)
        elif (wrong := ~((policy >= 0) & (policy < 2**31) & (policy == np.floor(policy)))).any():
            state = np.argmax(wrong)
            raise ValueError(f"policy gives {policy[state]} in state {state}, which is no action")
        if shape is not None:
            _require_legal(
                policy, np.ones(shape, bool) if checks.is_traced(legal) else np.asarray(legal)
            )
    return policy.astype(np.int32 if policy.ndim == 1 else float_type())


def _require_legal(policy: np.ndarray, available: np.ndarray) -> None:
    actions = np.arange(available.shape[1])
    if policy.ndim == 1 and (wrong := policy >= len(actions)).any():
        state = np.argmax(wrong)
        raise ValueError(
            f"policy takes action {policy[state]} in state {state}, "
            f"but the actions are 0 to {len(actions) - 1}"
        )
    taken = policy[:, None] == actions[None] if policy.ndim == 1 else policy > 0
    if (wrong := taken & ~available & available.any(axis=1, keepdims=True)).any():
        raise ValueError(
            "in state {}, policy takes action {}, which is illegal".format(
                *checks.first_index(wrong)
            )
        )


def action_probabilities(policy: Any, num_actions: int) -> Array:
    """Either form of a policy as [S, A] probabilities."""
    if policy.ndim == 1:
        policy = policy[:, None] == np.arange(num_actions, dtype=np.int32)[None]
    return policy.astype(float_type())
