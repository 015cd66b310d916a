"""Inexact policy iteration.

A round corrects the values under the last policy, and backs them up.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.chains.expectations import Unlisted, backed_up, shifted, under, weighted
from jaxrl_tabular.chains.matrix_free import accelerated, swept
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.planning.methods.policy_iteration import FORCING
from jaxrl_tabular.planning.methods.softmax import LOWEST_LOG

_MOST_FORCING = 1e4  # One correction in float32 gains no more.
_WORK_FOR_A_ROUND, _MOST_PRODUCTS = 2**32, 2**14  # Outcomes. Ctrl-C waits for the round.
_MOST_PLAIN_ROUNDS = 1000
# In rounds with no progress
_PATIENCE, PATIENCE_WITH_ONE_POLICY, _PATIENCE_AT_THE_FLOOR = 1000, 12, 2
_MANY_EVENTS = 8  # Keeping each advantage then costs little beside finding it.


class Rule(Struct):
    """How a state chooses: by a given policy, by a softmax, or else its best action."""

    policy: Array | None = None
    temperature: Array | None = None
    average: bool = static(default=False)


class Measured(Struct):
    """What the rule makes of a backup. Its true advantage in each state is between the bounds."""

    held: Array
    lower: Array  # For the policy,
    upper: Array  # and for any that the rule could choose
    policy: Array
    advantage: Array | None
    noise: Array | None  # Of each advantage


def softmax(advantage: Array, temperature: Array) -> tuple[Array, Array]:
    """[S] soft maxima and the [S, A] logs of the policy, which sums to 1 however large they are."""
    top = advantage.max(axis=-1, keepdims=True)
    gaps = (advantage - top) / temperature
    # With the best action left out of the sum, a small entropy keeps its digits.
    is_best = advantage.argmax(axis=-1, keepdims=True) == jnp.arange(advantage.shape[-1])[None]
    added = jnp.log1p(jnp.where(is_best, 0, jnp.exp(gaps)).sum(axis=-1, keepdims=True))
    logs = jnp.where(advantage > -np.inf, jnp.maximum(gaps - added, LOWEST_LOG), -np.inf)
    return jnp.where(top > -np.inf, top + temperature * added, top)[..., 0], logs


def measured(
    model: Unlisted, rule: Rule, values: Array, keeps: bool = False, centres: Array | None = None
) -> Measured:
    """If it `keeps` them it has the advantages and noise of all actions. It may have the former."""
    policy: Any = rule.policy
    temperature: Any = rule.temperature
    kept: tuple[str, ...] = ("advantage", "noise")
    if temperature is None and (policy is None or (policy.ndim == 1 and not keeps)):
        if not keeps:
            kept = ("advantage",) if policy is None and model.storage.events >= _MANY_EVENTS else ()
        found = backed_up(model, values, policy, kept, centres)
        return Measured(
            held=found.best,
            lower=found.best - found.best_noise,
            upper=found.upper,
            policy=found.action,
            advantage=found.advantage,
            noise=found.noise,
        )
    found = backed_up(model, values, None, kept, centres)
    advantage: Any = found.advantage
    if policy is None:
        held, logs = softmax(advantage, temperature)
        weights, risk = jnp.exp(logs), softmax(advantage + found.noise, temperature)[0] - held
    else:
        weights = action_probabilities(policy, model.storage.actions)
        weights /= weights.sum(axis=1, keepdims=True)
        held, risk = weighted(weights, advantage), jnp.zeros((), values.dtype)
    # A mean over actions, of which a softmax takes exponentials and then a log
    sizes = weighted(weights, jnp.abs(advantage))
    if temperature is not None:
        sizes += temperature * weighted(weights, -logs)
    noise = jnp.maximum(risk, weighted(weights, found.noise))  # type: ignore[arg-type]
    noise += (2 * model.storage.actions + 8) * unit_roundoff(held) * sizes
    return Measured(
        held=held,
        lower=held - noise,
        upper=held + noise,
        policy=weights if policy is None or policy.ndim == 2 else policy,
        advantage=advantage,
        noise=found.noise if keeps else None,
    )


class Aim(Struct):
    """A residual may be `absolute + relative * |V|`, or an eighth of its possible rounding."""

    bonus: Array  # [S], paid in each state besides
    absolute: Array
    relative: Array
    sweeps: Array  # Between backups, or -1 for as many as pay
    limit: Array  # Of rounds
    patience: Array  # In rounds with no progress and no change of policy


class Iterate(Struct):
    values: Array  # [S, 2]
    last: Measured  # At those values
    rounds: Array  # 0 before the first backup
    misfit: Array  # The largest residual, over what its state is allowed
    least_misfit: Array
    stale: Array  # Rounds since that fell
    idle: Array  # Those since the policy changed, too
    switched: Array
    budget: Array  # Of products, for the next correction
    finished: Array
    goes_on: Array


@cached_jit
def first_iterate(model: Unlisted, rule: Rule, values: Any) -> Iterate:
    last = jax.tree.map(jnp.zeros_like, jax.eval_shape(measured, model, rule, values))
    zero, infinity = jnp.int32(0), jnp.asarray(np.inf, values.dtype)
    return Iterate(
        values=model.stand_in(values),
        last=last,
        rounds=zero,
        misfit=infinity,
        least_misfit=infinity,
        stale=zero,
        idle=zero,
        switched=jnp.bool_(True),
        budget=jnp.int32(2 * min(model.storage.actions, 256) + 32),
        finished=jnp.bool_(False),
        goes_on=jnp.bool_(True),
    )


def _residuals(rule: Rule, aim: Aim, values: Array, last: Measured) -> tuple[Array, Array, Array]:
    """With what each is allowed, and what rounding could make it."""
    residual, noise = last.held + aim.bonus, last.held - last.lower
    if rule.average:
        residual -= residual.min() / 2 + residual.max() / 2
        noise = jnp.maximum(noise, noise.mean())
    allowed = jnp.maximum(aim.absolute + aim.relative * jnp.abs(values[:, 0]), noise / 8)
    return residual, jnp.maximum(allowed, 2**20 * np.finfo(values.dtype).tiny), noise


@cached_jit
def next_iterate(model: Unlisted, rule: Rule, aim: Aim, now: Iterate) -> Iterate:
    is_plain = (aim.sweeps >= 0) & (now.rounds < _MOST_PLAIN_ROUNDS)
    change, fell_short = _correction(model, rule, aim, now, is_plain)
    values = shifted(now.values, change)
    last = model.stand_in(measured(model, rule, values))
    residual, allowed, noise = _residuals(rule, aim, values, last)
    misfit, rounds = jnp.abs(residual / allowed).max(), now.rounds + 1
    # Values that grow without end are allowed ever more, which is no progress.
    earlier = jnp.where(now.rounds > 0, _residuals(rule, aim, now.values, now.last)[1], allowed)
    fell = jnp.maximum(misfit, jnp.abs(residual / earlier).max()) < 0.99 * now.least_misfit
    switched = (last.policy != now.last.policy).any()
    stale = jnp.where(fell, 0, now.stale + 1)
    idle = jnp.where(fell | switched | is_plain, 0, now.idle + 1)
    at_floor = (jnp.abs(residual) <= allowed + noise).all() & (stale >= _PATIENCE_AT_THE_FLOOR)
    finished = (misfit <= 1) | at_floor
    futile = (
        ~jnp.isfinite(residual).all()
        | (stale >= _PATIENCE)
        | (idle >= aim.patience)
        | (rounds > aim.limit)
    )
    work = (
        model.storage.states
        * model.storage.shape[2]
        * (model.storage.actions if last.policy.ndim == 2 else 1)
    )
    most = min(max(_WORK_FOR_A_ROUND // work, 16), _MOST_PRODUCTS)
    return Iterate(
        values=values,
        last=last,
        rounds=rounds,
        misfit=misfit,
        least_misfit=jnp.where(fell, misfit, now.least_misfit),
        stale=jnp.where(is_plain, jnp.minimum(stale, _PATIENCE_AT_THE_FLOOR), stale),
        idle=idle,
        switched=switched,
        budget=jnp.minimum(
            now.budget * (1 + (fell_short & ~switched | fell_short & (rounds % 8 == 0))), most
        ),
        finished=finished,
        goes_on=~(finished | futile),
    )


def _correction(
    model: Unlisted, rule: Rule, aim: Aim, now: Iterate, is_plain: Array
) -> tuple[Array, Array]:
    """What the residuals add to the values under the last policy; and if that is unfinished."""
    residual, allowed, _ = _residuals(rule, aim, now.values, now.last)
    residual = jnp.where(now.rounds > 0, residual, 0)

    def product(x: Array) -> Array:
        # The gain takes the place of state 0's bias.
        return x - under(model, now.last.policy, x) + (x[0] if rule.average else 0)

    _, actions, longest = model.storage.shape
    forcing = min(max(FORCING, (actions * model.storage.events / longest) ** 1.3), FORCING**2)
    misfit = jnp.abs(residual / allowed).max()
    slack = jnp.maximum(misfit / jnp.where(now.switched, forcing, _MOST_FORCING), 0.5)
    x, left = accelerated(product, residual, slack * allowed, jnp.where(is_plain, 0, now.budget))
    # Half steps keep a periodic chain from swinging for ever.
    share, broke = 0.5 if rule.average else 1, left > jnp.maximum(misfit / slack / 2, 1)
    x = jnp.where(is_plain, share * (residual + _level(model, residual)), x)
    sweeps = jnp.where(is_plain, aim.sweeps * (now.rounds > 0), now.budget * broke)
    x = swept(product, residual, x, sweeps, share)
    return x - x[0] if rule.average else x, left > 1


def _level(model: Unlisted, residual: Array) -> Array:
    """What all states are sure to gain from the backups to come (MacQueen, 1966)."""
    assert model.storage.survey
    sure = jnp.clip(0, residual.min(), residual.max())
    counts = (model.discount < 1) & ~model.storage.survey.can_terminate
    return jnp.where(counts, sure * model.discount / (1 - model.discount), 0)
