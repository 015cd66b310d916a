"""Each state's residual under a rule, with a true bound on either side of it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.xla.choices import CHOICES, softmax, weighted
from jaxrl_tabular.xla.model import Model


class Measured(Struct):
    """A state's residual is its backup less its value. The true one is between the bounds."""

    residual: Array
    lower: Array
    upper: Array
    policy: Array  # [S] actions or [S, A] weights
    advantage: Array | None  # It is left out where that saves much work.


def measured(model: Model, rule: Rule, values: Array) -> Measured:
    if rule.choice not in (Choice.GREEDY, Choice.ACTIONS):
        return measured_in_full(model, rule, values, values)
    # A model finds its best actions without an array for all the pairs.
    found = model.backed_up(values, values, rule.actions if rule.is_given() else None, ())
    return Measured(
        residual=found.best,
        lower=found.best - found.best_noise,
        upper=found.upper,
        policy=found.action,
        advantage=None if rule.is_given() else found.advantage,
    )


def measured_in_full(
    model: Model, rule: Rule, values: Array, centres: Array, carried: Any = 0
) -> Measured:
    """From the `centres`, if the [S, A] errors `carried` are in Q besides its own noise.

    The rule is monotone, so moving each Q by its error moves V by the most that it can.
    """
    found: Any = model.backed_up(values, centres, None, ("advantage", "noise"))
    advantage, combine = found.advantage, CHOICES[rule.choice].combine
    residual, weights = combine(rule, advantage)
    # From the residual, a small error is not lost beside a large advantage.
    gaps = advantage - jnp.where(residual > -np.inf, residual, 0)[:, None]
    errors = jnp.where(advantage > -np.inf, found.noise + carried, 0)
    lowest, highest = (combine(rule, gaps + change)[0] for change in (-errors, errors))
    # A mean over actions, of which a softmax takes exponentials and then a log; and the rounding
    # of the rule's own numbers
    deviation, arithmetic = weighted(weights, abs(gaps)), unit_roundoff(values)
    rounding = (2 * model.actions + 8) * arithmetic * (deviation + weighted(weights, errors))
    rounding += 2 * model.roundoff * deviation
    is_certain = rule.choice in (Choice.GREEDY, Choice.ACTIONS)
    error = jnp.maximum(highest, -lowest) + rounding + arithmetic * abs(residual)
    return Measured(
        residual=residual,
        lower=residual - error,
        upper=residual + error,
        policy=weights.argmax(axis=1).astype(jnp.int32) if is_certain else weights,
        advantage=advantage,
    )


def reported_advantage(
    model: Model, rule: Rule, advantage: Array, residual: Array, stops: Array
) -> Array:
    """Q - V; or the log of a soft policy, which is uniform where the state `stops`."""
    if not rule.is_soft():
        return advantage - jnp.where(stops, 0, residual)[:, None]
    logs = softmax(advantage, rule.temperature)[1]
    return jnp.where(stops[:, None], model.uniform_policy()[1], logs)
