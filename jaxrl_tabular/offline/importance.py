"""`off_policy_value`: a policy's value from another's episodes, by importance sampling."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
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
        rollout: A `Rollout`, or columns as for `replay`. Those hold whole episodes in order, whose
            ends `terminated`, `truncated` or `episode` marks.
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
    value = _estimate(method, episodes, tables, is_valid)
    if checks.is_traced(value) or np.isnan(np.asarray(value)):
        require_sound(rollout, tables)
    return value


@functools.partial(cached_jit, static=(0,))
def _estimate(method: str, episodes: Episodes, tables: Tables, is_valid: Any) -> Array:
    value = _ESTIMATORS[method](episodes.terms(tables))
    return spoiled_unless(is_valid & ~jnp.isnan(value), value)


class _Return(NamedTuple):
    """Of a stretch of steps. If `later` follows it, the whole is `total + discount * later`."""

    total: Any = 0.0
    discount: Any = 1.0

    def then(self, later: "_Return") -> "_Return":
        return _Return(self.total + self.discount * later.total, self.discount * later.discount)


class _WeightedReturn(NamedTuple):
    """All the weights of long episodes may underflow, so a weight is `fraction * 2^exponent`."""

    fraction: Any = 1.0
    exponent: Any = 0
    rewards: _Return = _Return()

    def then(self, later: "_WeightedReturn") -> "_WeightedReturn":
        fraction, exponent = _normalised(self.fraction * later.fraction)
        exponent += self.exponent + later.exponent
        return _WeightedReturn(fraction, exponent, self.rewards.then(later.rewards))


Stretch = TypeVar("Stretch", _Return, _WeightedReturn)


def _normalised(weight: Array) -> tuple[Array, Array]:
    """`frexp` in a few instructions, for a number that is not negative."""
    info, integer = jnp.finfo(weight.dtype), f"int{8 * weight.dtype.itemsize}"
    biased = lax.bitcast_convert_type(lax.stop_gradient(weight), integer) >> info.nmant
    exponent = jnp.where(weight > 0, biased - (info.maxexp - 1), 0)
    return weight * _power_of_two(-exponent, weight.dtype), exponent.astype(np.int32)


def _power_of_two(exponent: Array, dtype: Any) -> Array:
    """0 where it is too small to hold."""
    info = jnp.finfo(dtype)
    biased = jnp.maximum(exponent.astype(f"int{info.bits}") + (info.maxexp - 1), 0)
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def _of_episodes(steps: Stretch, is_last: Array | None) -> Stretch:
    """Each episode's steps joined into one stretch, which is where `Terms.is_first` holds."""
    nothing = jax.tree.map(lambda x, like: np.asarray(x, like.dtype), type(steps)(), steps)
    if is_last is None:
        return _joined_in_pairs(steps, nothing)

    def step_back(later: Stretch, row: tuple[Stretch, Array]) -> tuple[Stretch, Stretch]:
        step, ends = row
        rest = step.then(jax.tree.map(functools.partial(jnp.where, ends), nothing, later))
        return rest, rest

    return lax.scan(step_back, nothing, (steps, is_last), reverse=True)[1]


def _joined_in_pairs(steps: Stretch, nothing: Stretch) -> Stretch:
    """Along the last axis. XLA does this twice as fast as a loop or a cumulative product."""
    while jax.tree.leaves(steps)[0].shape[1] > 1:

        def paired(x: Array, filler: Any) -> Array:
            return lax.pad(x, filler, [(0, 0, 0), (0, x.shape[1] % 2, 0)]).reshape(len(x), -1, 2)

        pairs = jax.tree.map(paired, steps, nothing)
        earlier = jax.tree.map(lambda x: x[..., 0], pairs)
        steps = earlier.then(jax.tree.map(lambda x: x[..., 1], pairs))
    return jax.tree.map(lambda x: x[:, 0], steps)


def _mean(estimates: Array, terms: Terms) -> Array:
    return jnp.where(terms.is_first, estimates, 0).sum() / terms.is_first.sum()


def _scaled_weights(terms: Terms) -> tuple[Array, Array, Array]:
    """Each episode's weight over 2^scale, that scale, and each episode's return."""
    steps = _WeightedReturn(*_normalised(terms.ratio), _Return(terms.reward, terms.discount))
    fraction, exponent, rewards = _of_episodes(steps, terms.is_last)
    counts = terms.is_first & (fraction > 0)
    scale = jnp.where(counts.any(), exponent.max(where=counts, initial=-(2**31)), 0)
    # A weight of 0 keeps a finite factor, which its derivative needs.
    excess = jnp.minimum(exponent - scale, jnp.finfo(fraction.dtype).maxexp // 2)
    return fraction * _power_of_two(excess, fraction.dtype), scale, rewards.total


def _ordinary(terms: Terms) -> Array:
    weight, scale, total = _scaled_weights(terms)
    return _mean(weight * total, terms) * 2.0 ** scale.astype(total.dtype)


def _weighted(terms: Terms) -> Array:
    weight, _, total = _scaled_weights(terms)
    mean_weight = _mean(weight, terms)
    return _mean(weight * total, terms) / jnp.where(mean_weight > 0, mean_weight, 1)


def _per_decision(terms: Terms) -> Array:
    steps = _Return(terms.ratio * terms.reward, terms.ratio * terms.discount)
    return _mean(_of_episodes(steps, terms.is_last).total, terms)


def _doubly_robust(terms: Terms) -> Array:
    """The model's own answer, and the per-decision estimate of its errors."""
    errors = terms.replace(reward=terms.reward + terms.correction)
    return _mean(terms.first_value, terms) + _per_decision(errors)


_ESTIMATORS: dict[str, Callable[[Terms], Array]] = {
    "ordinary": _ordinary,
    "weighted": _weighted,
    "per_decision": _per_decision,
    "doubly_robust": _doubly_robust,
}
