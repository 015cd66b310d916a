"""The logs of action probabilities, which a learner or an exploration rule may offer."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core import elementary
from jaxrl_tabular.core.numerics import lookup
from jaxrl_tabular.model.behaviour import chances
from jaxrl_tabular.model.sampler import Observation


class NoProbabilities(TypeError):
    """A learner or a rule does not say how likely its actions are."""


def is_overridden_after(cls: type, name: str, other: str) -> bool:
    """Whether the class has its attribute `name` from a nearer ancestor than its `other`."""
    nearest = next(x for x in cls.__mro__ if name in vars(x) or other in vars(x))
    return other not in vars(nearest)


def log_of(probability: Array) -> Array:
    """Where it is -inf its derivative is 0, so it does not spoil those of the other actions."""
    is_zero = probability == 0
    return jnp.where(is_zero, -jnp.inf, elementary.log(jnp.where(is_zero, 1, probability)))


def log_evenly(chosen: Array, dtype: Any) -> Array:
    """Of a uniform choice among the `chosen`."""
    count = chosen.sum(dtype=jnp.int32).astype(dtype)
    return jnp.where(chosen, -elementary.log(count), -jnp.inf)


def log_of_policy(policy: Any, observation: Observation) -> Array:
    """For a learner that acts by these [S] actions or [S, A] probabilities."""
    row = lookup(jnp.asarray(policy), observation.state)
    return log_of(chances(row[None], observation.legal[None])[0])
