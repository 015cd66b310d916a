"""A given policy that acts, and how likely another would have been to do the same."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.model.alias import Categorical
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.task import Task


def chances(policy: Any, legal: Array) -> Array:
    """[S, A].

    Where a terminal state's row is empty, or it has but one action, it takes a legal one.
    """
    weights, count = action_probabilities(policy, legal.shape[1]), legal.sum(1, keepdims=True)
    is_open = (count == 1) | (weights == 0).all(axis=1, keepdims=True)
    return namespace(weights, legal).where(is_open, legal / count.astype(weights.dtype), weights)


def sampler(policy: Any, task: Task) -> Categorical:
    return Categorical.of(chances(policy, task.legal))


def acting(policy: Any, behaviour: Any, task: Task) -> tuple[Categorical, Array | None]:
    """What draws the actions, and with a behaviour its [S, A] importance ratios.

    Those are all NaN if it does not cover the policy.
    """
    if behaviour is None:
        return sampler(policy, task), None
    wanted, taken = chances(policy, task.legal), chances(behaviour, task.legal)
    is_covered = ((taken > 0) | (wanted == 0)).all()
    ratios = jnp.where(is_covered, wanted / jnp.where(taken > 0, taken, 1), jnp.nan)
    return Categorical.of(taken), ratios


def require_coverage(policy: Any, behaviour: Any, task: Task) -> None:
    if behaviour is None:
        return
    task.checked_policy(behaviour)
    if checks.is_transformed(policy, behaviour, task):
        return
    wanted, taken = (np.asarray(chances(np.asarray(x), task.legal)) for x in (policy, behaviour))
    if (missed := (wanted > 0) & (taken == 0)).any():
        raise ValueError(
            "the behaviour does not cover the policy: in state {}, the policy takes action {}, "
            "and the behaviour never does".format(*checks.first_index(missed))
        )
