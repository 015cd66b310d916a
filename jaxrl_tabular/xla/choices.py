"""What each rule makes of a state's Q. A criterion is one entry of `CHOICES`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.contract.rule import LOWEST_LOG, Choice, Rule
from jaxrl_tabular.model.policies import action_probabilities


@dataclass(frozen=True)
class Chooser:
    """From Q to V, in each state. The methods and their bounds need no more than this."""

    # From [S, A] Q, with -inf where an action is not usable, to V and the [S, A] weights by which
    # V moves with Q. V must be monotone in Q, and a constant added to Q must be added to V.
    combine: Callable[[Rule, Array], tuple[Array, Array]]
    # Whether the rule's traced numbers are in range
    is_valid: Callable[[Rule], Any] = lambda rule: True
    # From the [S, A] available actions to those that it cannot avoid, so that the state is lost if
    # one of them risks an infeasible state. With None, it is lost only if all its actions do.
    unavoidable: Callable[[Rule, Array], Array | None] = lambda rule, available: None


def weighted(weights: Array, per_pair: Array) -> Array:
    """An action that has no weight does not count, whatever it is worth."""
    return (weights * jnp.where(weights > 0, per_pair, 0)).sum(axis=-1)


def normalised(weights: Array) -> Array:
    """Each row sums to 1, or stays 0."""
    total = weights.sum(axis=-1, keepdims=True)
    return weights / jnp.where(total > 0, total, 1)


def softmax(q: Array, temperature: Array) -> tuple[Array, Array]:
    """[S] soft maxima and the [S, A] logs of the policy, which sums to 1 however large they are."""
    top = q.max(axis=1, keepdims=True)
    gaps = (q - top) / temperature
    # With the best action left out of the sum, a small entropy keeps its digits.
    others = jnp.where(_greedy_weights(q) > 0, 0, jnp.exp(gaps))
    added = jnp.log1p(others.sum(axis=1, keepdims=True))
    logs = jnp.where(q > -np.inf, jnp.maximum(gaps - added, LOWEST_LOG), -np.inf)
    return jnp.where(top > -np.inf, top + temperature * added, top)[:, 0], logs


def _greedy_weights(q: Array) -> Array:
    return action_probabilities(q.argmax(axis=1), q.shape[1])


def _greedy(rule: Rule, q: Array) -> tuple[Array, Array]:
    return q.max(axis=1), _greedy_weights(q)


def _soft(rule: Rule, q: Array) -> tuple[Array, Array]:
    values, logs = softmax(q, rule.temperature)
    return values, jnp.exp(logs)


def _exploring(rule: Rule, q: Array) -> tuple[Array, Array]:
    uniform = normalised((q > -np.inf).astype(q.dtype))
    weights = rule.epsilon * uniform + (1 - rule.epsilon) * _greedy_weights(q)
    return weighted(weights, q), weights


def _given(rule: Rule, q: Array) -> tuple[Array, Array]:
    weights = normalised(action_probabilities(rule.policy(), q.shape[1]))
    return weighted(weights, q), weights


def _taken(rule: Rule, available: Array) -> Array:
    return action_probabilities(rule.policy(), available.shape[1]) > 0


CHOICES = {
    Choice.GREEDY: Chooser(_greedy),
    Choice.SOFT: Chooser(_soft, lambda rule: (rule.temperature > 0) & (rule.temperature < np.inf)),
    Choice.EXPLORING: Chooser(_exploring, lambda rule: (rule.epsilon > 0) & (rule.epsilon <= 1)),
    Choice.ACTIONS: Chooser(_given, unavoidable=_taken),
    Choice.PROBABILITIES: Chooser(_given, unavoidable=_taken),
}
