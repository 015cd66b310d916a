"""The gaps V*(s) - Q*(s, a) that regret adds up, to far more digits than Q* has.

Subtracting rounded values would lose any gap below their last digit. So the rewards are shaped by
the values found (Ng, Harada and Russell, 1999), in twice the precision. That changes no gap, and
leaves an MDP whose values are only the errors of the first. It is solved in turn.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit, numpy_if_small
from jaxrl_tabular.core.numerics import namespace, two_product, two_sum
from jaxrl_tabular.metrics.references import ROUNDING_FLOOR, Optimum
from jaxrl_tabular.model.mdp import MDP, tidied
from jaxrl_tabular.model.targets import Criterion
from jaxrl_tabular.planning.average_reward import relative_values
from jaxrl_tabular.planning.optimise import optimise, quickest_to_compile
from jaxrl_tabular.planning.outcomes import Outcomes


def regret_table(mdp: MDP, optimal: Optimum, criterion: Criterion) -> Array:
    """[S, A], or [H, S, A]. It is exactly 0 for the best action."""
    if not checks.is_traced(mdp):
        return _precise_gaps(mdp.unnamed(), optimal, criterion)
    plain = _finite(_below_best(optimal.q))  # It gives the derivative.
    precise = _precise_gaps(*lax.stop_gradient((mdp.unnamed(), optimal)), criterion)
    return precise + (plain - lax.stop_gradient(plain))


def _precise_gaps(mdp: MDP, optimal: Optimum, criterion: Criterion) -> Array:
    if criterion.horizon:
        return _gaps_by_step(mdp, optimal)
    if criterion.average:
        mdp = mdp.with_arrays(discount=jnp.ones_like(mdp.discount))
        shaped = mdp.with_pair_rewards(_differential_rewards(mdp, optimal))
        errors = relative_values(shaped, ROUNDING_FLOOR)[0]
        return _gaps(shaped, errors.bias, errors.error_bound, optimal)
    shaped = mdp.with_pair_rewards(_shaped_rewards(mdp, optimal))
    rest = optimise(shaped, ROUNDING_FLOOR, quickest_to_compile(shaped))
    return _gaps(shaped, rest.values, rest.error_bound, optimal)


def _advantages(mdp: MDP, here: Array, ahead: Array, less: Any = 0.0) -> Array:
    """[S, A]: the mean of r - less + discount * ahead(s') - here(s), rounded only once."""
    if (xp := namespace(mdp, here)) is jnp:  # XLA would regroup sums of constants.
        mdp, here, ahead, less = lax.optimization_barrier((mdp, here, ahead, less))
    tidy = tidied(mdp)
    following = xp.where(tidy.terminated, 0, ahead[tidy.next_state])
    total, lost = two_product(tidy.discount.astype(following.dtype), following)
    for term in -here[:, None, None], tidy.reward, -less:
        total, error = two_sum(total, term)
        lost += error
    total, error = two_product(tidy.probability, total)
    lost = tidy.probability * lost + error
    while (count := total.shape[-1]) > 1:
        if count % 2:
            total, lost = (
                xp.concatenate([x, xp.zeros_like(x[..., :1])], -1) for x in (total, lost)
            )
        total, error = two_sum(total[..., ::2], total[..., 1::2])
        lost = lost[..., ::2] + lost[..., 1::2] + error
    return xp.where(mdp.available, (total + lost)[..., 0], -np.inf)


def _finite(values: Array) -> Array:
    xp = namespace(values)
    return xp.where(xp.isfinite(values), values, 0)


def _for_each_outcome(rewards: Array, mdp: MDP) -> Array:
    return namespace(rewards).broadcast_to(rewards[..., None], mdp.reward.shape)


@numpy_if_small
def _shaped_rewards(mdp: MDP, optimal: Optimum) -> Array:
    # At discount 1, idling for ever earns 0 in both MDPs. That is the same choice in both only if
    # the potential is 0 where idling is best, and is no more than V* wherever it is possible.
    xp, values = namespace(optimal), _finite(optimal.values)
    bound = xp.where(mdp.discount == 1, optimal.error_bound, 0)
    potential = xp.sign(values) * xp.maximum(xp.abs(values) - 2 * bound, 0)
    return _for_each_outcome(_advantages(mdp, potential, potential), mdp)


@numpy_if_small
def _differential_rewards(mdp: MDP, optimal: Optimum) -> Array:
    bias = _finite(optimal.q.max(axis=1))
    return _for_each_outcome(_advantages(mdp, bias, bias, optimal.values), mdp)


@numpy_if_small
def _gaps(shaped: MDP, values: Array, error_bound: Array, optimal: Optimum) -> Array:
    xp = namespace(values)
    values = xp.where(xp.isfinite(error_bound), _finite(values), 0)
    return _checked_gaps(_advantages(shaped, values, values), optimal)


@cached_jit
def _gaps_by_step(mdp: MDP, optimal: Optimum) -> Array:
    def step_back(errors: Array, values: tuple[Array, Array]) -> tuple[Array, Array]:
        shaped = mdp.with_pair_rewards(_for_each_outcome(_advantages(mdp, *values), mdp))
        model = Outcomes.of(shaped)
        earlier = model.best(model.action_values(errors))
        return earlier, _advantages(shaped, earlier, errors)

    values = optimal.values
    advantages = lax.scan(step_back, 0 * values[-1], (values[:-1], values[1:]), reverse=True)[1]
    return _checked_gaps(advantages, optimal)


def _checked_gaps(advantages: Array, optimal: Optimum) -> Array:
    """With the infinities of Q*, and NaN if that is not known."""
    xp = namespace(advantages)
    gaps = _below_best(xp.where(optimal.q == -np.inf, -np.inf, advantages))
    return xp.where(optimal.converged, gaps, np.nan)


def _below_best(q: Array) -> Array:
    best = q.max(axis=-1, keepdims=True)
    return namespace(q).where(best == -np.inf, 0, best - q)
