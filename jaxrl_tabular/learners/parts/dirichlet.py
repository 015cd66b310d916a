"""Draws from a posterior. Weights come as logarithms, since those of small shapes underflow."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.randomness import philox
from jaxrl_tabular.core.wide_product import high_word

STICKS = 25  # Of a prior worth one visit, the last is left 2^-24 on average.
# A kernel stores what passes this. Several short passes overlap, and are faster than a long one.
_kept = lax.optimization_barrier


def _random_words(key: Array, count: int, attempt: Any = 0) -> tuple[Array, ...]:
    """Four arrays of this length. `jax.random.bits` would hash once for each."""
    places = jnp.arange(count, dtype=jnp.uint32)
    return philox(jax.random.bits(key, (2,), jnp.uint32), places, attempt, 1, 0)


def _uniform(words: Array) -> Array:
    """In float32, and strictly between 0 and 1."""
    return (words >> 9).astype(jnp.float32) * 2.0**-23 + 2.0**-24


def _normal(uniform: Array) -> Array:
    return _kept(math.sqrt(2) * lax.erf_inv(2 * uniform - 1))


def normal_draws(key: Array, like: Array) -> Array:
    uniform = _kept(_uniform(_random_words(key, like.size)[0]))
    return _normal(uniform).reshape(like.shape).astype(like.dtype)


def log_gamma_draws(key: Array, shapes: Array) -> Array:
    """By Marsaglia and Tsang (2000), a whole array at a time. A shape of 0 gives -inf.

    JAX's own sampler loops over the elements.
    """
    flat = _kept(shapes).ravel()
    is_sound = (flat > 0) & (flat < 2.0**64)
    waiting = jnp.where(is_sound, jnp.inf, jnp.where(flat == 0, -jnp.inf, jnp.nan * flat))
    d, scale, log_d = _kept((flat + 2 / 3, 1 / jnp.sqrt(9 * flat + 6), jnp.log(flat + 2 / 3)))

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        number, logs = carry
        first, *others = _kept([*map(_uniform, _random_words(key, len(flat), number)[:3])])
        trial, boost = _kept([jnp.log(u.astype(flat.dtype)) for u in others])
        x = _normal(first).astype(flat.dtype)
        y = x * scale
        cube = (1 + y) ** 3
        log_cube = jnp.log(cube)
        # Their x^2 / 2 + d (1 - v + log v) for v = (1 + y)^3. Its terms cancel where y is small.
        series = -d * y**4 * (3 / 4 - y * (3 / 5 - y / 2))
        bound = jnp.where(jnp.abs(y) < 0.05, series, x * x / 2 + d * (1 - cube + log_cube))
        accepted = (logs == jnp.inf) & (trial <= bound)
        return number + 1, jnp.where(accepted, log_d + log_cube + boost / flat, logs)

    def goes_on(carry: tuple[Array, Array]) -> Array:
        return (carry[1] == jnp.inf).astype(jnp.int32).max() > 0

    return lax.while_loop(goes_on, attempt, (jnp.uint32(0), waiting))[1].reshape(shapes.shape)


def broken_sticks(key: Array, worth: Array, choices: Array, like: Array) -> tuple[Array, Array]:
    """The logs of shares that sum to 1, and their owners below `choices`, on a new last axis.

    The owners' totals are Dirichlet, with `worth` spread evenly (Sethuraman, 1994). That must be
    at most 1, so that what the last stick stands for is lost in rounding.
    """
    shape = *like.shape, STICKS
    cuts, picks, *_ = _random_words(key, math.prod(shape))
    cuts, owners = _kept((_uniform(cuts), high_word(picks, choices)))
    rests = _kept(jnp.log(cuts.astype(like.dtype)) / worth).reshape(shape)
    is_last = lax.broadcasted_iota(jnp.int32, shape, like.ndim) == STICKS - 1
    before = jnp.cumsum(rests, axis=-1) - rests
    return before + jnp.where(is_last, 0, jnp.log(-jnp.expm1(rests))), owners.reshape(shape)
