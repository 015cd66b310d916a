"""`off_policy_value`: a policy's value from another's episodes, by importance sampling."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.offline.episodes import Episodes, Terms, require_sound
from jaxrl_tabular.offline.policies import Tables
from jaxrl_tabular.runs.columns import spoiled_unless


def off_policy_value(
    rollout: Any,
    policy: Any,
    behaviour: Any,
    *,
    method: str | None = None,
    q: Any = None,
    discount: Any = None,
) -> Array:
    """Estimate the start value of `policy` from episodes in which `behaviour` acted.

    With w_t the product of policy / behaviour over the actions up to step t, w that of the whole
    episode, G its return, and V the mean of `q` under the policy, the methods are:

        "ordinary":       the mean of w G
        "weighted":       the sum of w G over the sum of w, or 0 if every w is 0
        "per_decision":   the mean of sum_t discount^t w_t r_t
        "doubly_robust":  the mean of V(s_0) + sum_t discount^t w_t (r_t + discount V(s') - q(s, a))

    The last finishes a truncated episode with V. The others lack the rewards that came after it.
    It works under `jit`, `vmap` and `grad`, where what would be an error gives NaN.

    Args:
        rollout: A `Rollout`, or columns as for `replay`.
        policy: [S] actions or [S, A] probabilities, or either with an axis of steps in front.
        behaviour: Likewise. In the states that were visited, it must cover the policy.
        method: By default "doubly_robust" if there is a `q`, and otherwise "per_decision".
        q: An estimate of the policy's Q, [S, A] or [steps, S, A]. Only "doubly_robust" reads it.
        discount: For columns. A `Rollout` has its own.
    """
    if method is None:
        method = "per_decision" if q is None else "doubly_robust"
    if method not in _ESTIMATORS:
        raise ValueError(f"method must be one of {', '.join(_ESTIMATORS)}, not {method!r}")
    if method != "doubly_robust":
        q = None
    elif q is None:
        raise TypeError("the method doubly_robust needs q, an estimate of the policy's Q")
    tables = Tables.of(rollout, policy, behaviour, q)
    episodes, is_valid = Episodes.of(rollout, tables.shape, discount)
    value, is_valid = _estimate(method, episodes, tables, is_valid)
    if checks.is_traced(is_valid) or not is_valid:
        require_sound(rollout, tables)
    return value


@functools.partial(cached_jit, static=(0,))
def _estimate(method: str, episodes: Episodes, tables: Tables, is_valid: Any) -> tuple[Array, Any]:
    terms, is_sound = episodes.terms(tables)
    is_valid &= is_sound
    return spoiled_unless(is_valid, _ESTIMATORS[method](terms)), is_valid


def _backward(step_back: Callable[..., Any], end: Any, terms: Terms) -> Any:
    """`step_back(later, terms of one step)` from each episode's `end` to its first step.

    The results are shaped like `terms.is_first`.
    """

    def one_step(later: Any, now: Terms) -> tuple[Any, Any]:
        if now.is_last is not None:
            later = jax.tree.map(functools.partial(jnp.where, now.is_last), end, later)
        earlier = step_back(later, now)
        return earlier, earlier

    by_step = jax.tree.map(jnp.transpose, terms.replace(is_first=None, first_value=None))
    lanes = jax.tree.map(lambda x: jnp.full_like(terms.ratio[:, 0], x), end)
    first, each = lax.scan(one_step, lanes, by_step, reverse=True)
    return first if terms.is_last is None else jax.tree.map(jnp.transpose, each)


def _mean(estimates: Array, terms: Terms) -> Array:
    return jnp.where(terms.is_first, estimates, 0).sum() / terms.is_first.sum()


def _ordinary(terms: Terms) -> Array:
    def step_back(later: tuple[Array, Array], now: Terms) -> tuple[Array, Array]:
        weight, total = later
        return now.ratio * weight, now.reward + now.discount * total

    weight, total = _backward(step_back, (1.0, 0.0), terms)
    return _mean(weight * total, terms)


def _weighted(terms: Terms) -> Array:
    """All the weights of long episodes may underflow, so each has its exponent apart."""

    def step_back(later: tuple[Array, ...], now: Terms) -> tuple[Array, ...]:
        fraction, exponent, total = later
        fraction, more = jnp.frexp(now.ratio * fraction)
        return fraction, exponent + more, now.reward + now.discount * total

    fraction, exponent, total = _backward(step_back, (1.0, 0.0, 0.0), terms)
    largest = jnp.where(terms.is_first & (fraction > 0), exponent, -jnp.inf).max()
    # A weight of 0 keeps a finite scale, which its derivative needs.
    scale = jnp.exp2(jnp.minimum(exponent - largest, jnp.finfo(total.dtype).maxexp // 2))
    weight = fraction * scale
    mean_weight = _mean(weight, terms)
    return _mean(weight * total, terms) / jnp.where(mean_weight > 0, mean_weight, 1)


def _per_decision(terms: Terms) -> Array:
    def step_back(later: Array, now: Terms) -> Array:
        return now.ratio * (now.reward + now.discount * later)

    return _mean(_backward(step_back, 0.0, terms), terms)


def _doubly_robust(terms: Terms) -> Array:
    """The model's own answer, and the per-decision estimate of its errors."""
    errors = terms.replace(reward=terms.reward + terms.correction, correction=None)
    return _mean(terms.first_value, terms) + _per_decision(errors)


_ESTIMATORS: dict[str, Callable[[Terms], Array]] = {
    "ordinary": _ordinary,
    "weighted": _weighted,
    "per_decision": _per_decision,
    "doubly_robust": _doubly_robust,
}
