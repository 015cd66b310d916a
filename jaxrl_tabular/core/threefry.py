"""JAX's default random bits, sooner on a CPU, where XLA passes over memory at every few rounds."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_FEWEST = 64  # Fewer words do not repay the longer compiling.


def unrolled_bits(equation: JaxprEqn) -> Callable[[Array], Array] | None:
    """A substitute for an equation that draws many 32-bit words from a Threefry key."""
    if equation.primitive.name != "random_bits" or not jax.threefry_partitionable.value:
        return None
    shape, keys = equation.params["shape"], equation.invars[0].aval
    is_threefry = keys.dtype == jax.random.key_dtype("threefry2x32")  # type: ignore[attr-defined]
    if not is_threefry or equation.params["bit_width"] != 32 or math.prod(shape) < _FEWEST:
        return None
    return lambda keys: _words(keys, math.prod(shape)).reshape(*keys.shape, *shape)


def _words(keys: Array, count: int) -> Array:
    """Threefry-2x32-20 (Salmon et al., 2011) of each counter, with its two words combined."""
    data = jax.random.key_data(keys)
    schedule = data[..., :1], data[..., 1:], data[..., :1] ^ data[..., 1:] ^ _PARITY
    x, y = (
        schedule[0],
        schedule[1] + lax.broadcasted_iota(np.uint32, (*keys.shape, count), keys.ndim),
    )
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x += y
            y = (y << bits | y >> (32 - bits)) ^ x
        x, y = x + schedule[group % 3], y + schedule[(group + 1) % 3] + np.uint32(group)
    return lax.optimization_barrier(x ^ y)
