"""Counter-based random numbers, and JAX keys whose first draw costs nothing."""

import functools
import math
from typing import Any

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.wide_product import high_word

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_INCREMENTS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_BITS, _SPLIT, _FOLD_IN = range(3)


def philox(key: Array, *counter: ArrayLike) -> tuple[Array, Array, Array, Array]:
    """Philox4x32-10 (Salmon et al., 2011): four words from a key and a counter."""
    k0, k1 = key[0], key[1]
    x0, x1, x2, x3 = jnp.broadcast_arrays(*(jnp.asarray(word, jnp.uint32) for word in counter))
    m0, m1 = _MULTIPLIERS
    for _ in range(10):
        x0, x1, x2, x3 = x1 ^ k0 ^ high_word(x2, m1), x2 * m1, x3 ^ k1 ^ high_word(x0, m0), x0 * m0
        k0, k1 = k0 + _KEY_INCREMENTS[0], k1 + _KEY_INCREMENTS[1]
    return x0, x1, x2, x3


def _words(key: Array, count: int, purpose: int) -> Array:
    blocks = philox(key, jnp.arange(-(-count // 4), dtype=jnp.uint32), 0, 0, purpose)
    return jnp.stack(blocks, axis=-1).reshape(-1)[:count]


def _random_bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    count = math.prod(shape) * (2 if width == 64 else 1)
    # These keys are themselves outputs of Philox, so their two words need no second hashing.
    words = key[:count] if count <= 2 else _words(key, count, _BITS)
    if width == 64:
        words = words[0::2].astype(jnp.uint64) << 32 | words[1::2].astype(jnp.uint64)
    return words.astype(f"uint{width}").reshape(shape)


_KEY_TYPE = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _words(seed_words(seed), 2, _SPLIT),
    split=lambda key, shape: _words(key, 2 * math.prod(shape), _SPLIT).reshape(*shape, 2),
    random_bits=_random_bits,
    fold_in=lambda key, data: jnp.stack(philox(key, data, 0, 0, _FOLD_IN)[:2]),
    name="jaxrl_tabular",
    tag="jt",
)


def key_from_words(first: Array, second: ArrayLike = 0) -> Array:
    """A JAX key that yields these random words; with one word, it is good for one 32-bit draw."""
    words = jnp.stack([first, jnp.asarray(second, jnp.uint32)])
    return jax.random.wrap_key_data(words, impl=_KEY_TYPE)


@functools.cache
def key_type() -> jax.ShapeDtypeStruct:
    """That of the keys that learners are given."""
    return jax.eval_shape(key_from_words, np.uint32(0))


def is_key(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return not isinstance(dtype, np.dtype | None) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def as_numbers(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def like(numbers: Array, original: Any) -> Array:
    """The reverse of `as_numbers`."""
    return jax.random.wrap_key_data(numbers, dtype=original.dtype) if is_key(original) else numbers


def seed_words(seed: Any) -> Any:
    """The Philox key of a run, shape [2]. The seed n and `jax.random.key(n)` give the same one."""
    if is_key(seed):
        if seed.shape:
            raise ValueError(f"seed must be one key, but has shape {seed.shape}; use jax.vmap")
        words = jax.random.key_data(seed)
        return words if words.shape == (2,) else jax.random.bits(seed, (2,), jnp.uint32)
    if getattr(seed, "shape", None) == (2,) and seed.dtype == np.uint32:
        return seed
    if checks.is_traced(seed):
        if seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer):
            raise TypeError(f"seed must be one integer or key, not {jax.typeof(seed)}")
        high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
        return jnp.stack([high, seed]).astype(jnp.uint32)
    return words_of_seeds(np.int64(checks.whole_number("seed", seed, least=0, most=2**63 - 1)))


def words_of_seeds(seeds: Any) -> np.ndarray:
    """[..., 2] from int64 seeds."""
    return np.stack(np.divmod(seeds, 2**32), axis=-1).astype(np.uint32)
