"""The gaps V*(s) - Q*(s, a) that regret adds up, to far more digits than Q* has.

Subtracting rounded values would lose any gap below their last digit. So the rewards are shaped by
the values found (Ng, Harada and Russell, 1999), in twice the precision. That changes no gap, and
leaves an MDP whose values are only the errors of the first. It is solved in turn.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import quick_jit
from jaxrl_tabular.core.numerics import two_product, two_sum
from jaxrl_tabular.metrics.references import ROUNDING_FLOOR, Optimum
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import Criterion
from jaxrl_tabular.planning.average_reward import relative_values
from jaxrl_tabular.planning.optimise import optimise, quickest_to_compile
from jaxrl_tabular.planning.outcomes import Outcomes


def regret_table(mdp: MDP, optimal: Optimum, criterion: Criterion) -> Array:
    """[S, A], or [H, S, A]. It is exactly 0 for the best action."""
    mdp, known = mdp.unnamed(), optimal
    if checks.is_traced(mdp):
        mdp, known = lax.stop_gradient((mdp, optimal))
    if criterion.horizon:
        return _gaps_by_step(mdp, optimal)
    if criterion.average:
        mdp = mdp.with_arrays(discount=jnp.ones_like(mdp.discount))
        shaped = mdp.with_pair_rewards(_differential_rewards(mdp, known))
        errors = relative_values(shaped, ROUNDING_FLOOR)[0]
        return _gaps(shaped, errors.bias, errors.error_bound, optimal)
    shaped = mdp.with_pair_rewards(_shaped_rewards(mdp, known))
    rest = optimise(shaped, ROUNDING_FLOOR, quickest_to_compile(shaped))
    return _gaps(shaped, rest.values, rest.error_bound, optimal)


def _advantages(mdp: MDP, here: Array, ahead: Array, less: Any = 0.0) -> Array:
    """[S, A]: the mean of r - less + discount * ahead(s') - here(s), rounded only once."""
    model = Outcomes.of(mdp)
    model, here, ahead, less = lax.optimization_barrier((model, here, ahead, less))

    def add_outcome(mean: tuple[Array, Array], outcome: tuple[Array, ...]) -> Any:
        probability, reward, following = outcome
        total, lost = two_product(model.discount, following)
        for term in -here[None], reward, -less:
            total, error = two_sum(total, term)
            lost += error
        total, error = two_product(probability, total)
        lost = probability * lost + error
        total, error = two_sum(mean[0], total)
        return (total, mean[1] + (lost + error)), None

    zeros = jnp.zeros_like(model.mean_reward)
    outcomes = model.probability, model.reward, model.successors(ahead)
    total, lost = lax.scan(add_outcome, (zeros, zeros), outcomes)[0]
    return jnp.where(mdp.available, (total + lost).T, -jnp.inf)


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


@quick_jit
def _shaped_rewards(mdp: MDP, optimal: Optimum) -> Array:
    # At discount 1, idling for ever earns 0 in both MDPs. That is the same choice in both only if
    # the potential is 0 where idling is best, and is no more than V* wherever it is possible.
    values, bound = _finite(optimal.values), jnp.where(mdp.discount == 1, optimal.error_bound, 0)
    potential = jnp.sign(values) * jnp.maximum(jnp.abs(values) - 2 * bound, 0)
    return _broadcast(_advantages(mdp, potential, potential), mdp)


@quick_jit
def _differential_rewards(mdp: MDP, optimal: Optimum) -> Array:
    bias = _finite(optimal.q.max(axis=1))
    return _broadcast(_advantages(mdp, bias, bias, optimal.values), mdp)


def _broadcast(rewards: Array, mdp: MDP) -> Array:
    return jnp.broadcast_to(rewards[..., None], mdp.reward.shape)


@quick_jit
def _gaps(shaped: MDP, values: Array, error_bound: Array, optimal: Optimum) -> Array:
    values = jnp.where(jnp.isfinite(error_bound), _finite(values), 0)
    return _below_best(_advantages(shaped, values, values), optimal)


@quick_jit
def _gaps_by_step(mdp: MDP, optimal: Optimum) -> Array:
    def step_back(errors: Array, values: tuple[Array, Array]) -> tuple[Array, Array]:
        shaped = mdp.with_pair_rewards(_broadcast(_advantages(mdp, *values), mdp))
        model = Outcomes.of(shaped)
        earlier = model.best(model.action_values(errors))
        return earlier, _advantages(shaped, earlier, errors)

    values = lax.stop_gradient(optimal.values)
    pairs = values[:-1], values[1:]
    return _below_best(lax.scan(step_back, 0 * values[-1], pairs, reverse=True)[1], optimal)


def _below_best(advantages: Array, optimal: Optimum) -> Array:
    """With the infinities and the derivative of Q*."""

    def gaps(q: Array) -> Array:
        best = q.max(axis=-1, keepdims=True)
        return jnp.where(best == -jnp.inf, 0, best - q)

    plain = _finite(gaps(optimal.q))
    precise = gaps(jnp.where(optimal.q == -jnp.inf, -jnp.inf, advantages))
    return jnp.where(optimal.converged, precise + (plain - lax.stop_gradient(plain)), jnp.nan)
