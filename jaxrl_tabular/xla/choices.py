"""What each rule makes of a state's backup. Another criterion is another function here."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.contract.rule import LOWEST_LOG, Choice, Rule
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.xla.model import Backed, Model, weighted

BOTH = "advantage", "noise"


class Measured(Struct):
    """A state's residual is its backup less its value. The true one is between the bounds."""

    residual: Array
    lower: Array  # For the policy,
    upper: Array  # and for any that the rule could choose
    policy: Array  # [S] actions or [S, A] probabilities
    advantage: Array | None
    noise: Array | None  # Of each advantage


def measured(
    model: Model, rule: Rule, values: Array, centres: Array | None = None, keeps: bool = False
) -> Measured:
    """From the `centres`, which are by default the values.

    If it `keeps` them, it has the advantages and noise of all actions. It may have the former.
    """
    centres = values if centres is None else centres

    def back_up(actions: Array | None = None, needs_all: bool = False) -> Backed:
        return model.backed_up(values, centres, actions, BOTH if keeps or needs_all else ())

    if keeps and rule.choice == Choice.ACTIONS:
        weights = rule.actions[:, None] == jnp.arange(model.actions, dtype=jnp.int32)[None]
        found = _mixed(model, back_up(), weights.astype(values.dtype)).replace(policy=rule.actions)
    else:
        found = CHOICES[rule.choice](model, rule, back_up)
    return found if keeps else found.replace(noise=None)


def _greedy(model: Model, rule: Rule, back_up: Callable[..., Backed]) -> Measured:
    found = back_up(rule.actions if rule.is_given() else None)
    return Measured(
        residual=found.best,
        lower=found.best - found.best_noise,
        upper=found.upper,
        policy=found.action,
        advantage=None if rule.is_given() else found.advantage,
        noise=found.noise,
    )


def _by_probabilities(model: Model, rule: Rule, back_up: Callable[..., Backed]) -> Measured:
    total = rule.probabilities.sum(axis=1, keepdims=True)
    weights = rule.probabilities / jnp.where(total > 0, total, 1)
    return _mixed(model, back_up(needs_all=True), weights, 2 * model.roundoff)


def _mixed(model: Model, found: Backed, weights: Array, weight_error: float = 0) -> Measured:
    advantage, noise = _tables(found)
    residual, sizes = weighted(weights, advantage), weighted(weights, abs(advantage))
    deviation = weighted(weights, abs(advantage - residual[:, None]))
    error = weighted(weights, noise) + _rounding(model, sizes) + weight_error * deviation
    return _within(residual, error, weights, found)


def _soft(model: Model, rule: Rule, back_up: Callable[..., Backed]) -> Measured:
    advantage, noise = _tables(found := back_up(needs_all=True))
    residual, logs = softmax(advantage, rule.temperature)
    weights, highest = jnp.exp(logs), softmax(advantage + noise, rule.temperature)[0]
    entropy = rule.temperature * weighted(weights, -logs)
    error = jnp.maximum(highest - residual, weighted(weights, noise)) + model.roundoff * entropy
    error += _rounding(model, weighted(weights, abs(advantage)) + entropy)
    return _within(residual, error, weights, found)


CHOICES = {
    Choice.GREEDY: _greedy,
    Choice.ACTIONS: _greedy,
    Choice.PROBABILITIES: _by_probabilities,
    Choice.SOFT: _soft,
}


def softmax(advantage: Array, temperature: Array) -> tuple[Array, Array]:
    """[S] soft maxima and the [S, A] logs of the policy, which sums to 1 however large they are."""
    top = advantage.max(axis=1, keepdims=True)
    gaps = (advantage - top) / temperature
    # With the best action left out of the sum, a small entropy keeps its digits.
    is_best = advantage.argmax(axis=1, keepdims=True) == jnp.arange(advantage.shape[1])[None]
    added = jnp.log1p(jnp.where(is_best, 0, jnp.exp(gaps)).sum(axis=1, keepdims=True))
    logs = jnp.where(advantage > -np.inf, jnp.maximum(gaps - added, LOWEST_LOG), -np.inf)
    return jnp.where(top > -np.inf, top + temperature * added, top)[:, 0], logs


def _tables(found: Any) -> tuple[Array, Array]:
    return found.advantage, found.noise


def _rounding(model: Model, sizes: Array) -> Array:
    """Of a mean over actions, of which a softmax takes exponentials and then a log."""
    return (2 * model.actions + 8) * unit_roundoff(sizes) * sizes


def _within(residual: Array, error: Array, weights: Array, found: Backed) -> Measured:
    return Measured(
        residual=residual,
        lower=residual - error,
        upper=residual + error,
        policy=weights,
        advantage=found.advantage,
        noise=found.noise,
    )
