"""Where the in-place passes of one policy are heading.

Beside each value, back up `left`: the share of it that still rests on the first guess. If the last
pass changed every value by between m and M times what it took off `left`, then all later passes
together add between m and M times `left`. That holds at any discount, and the range narrows as fast
as the chain mixes. It is meant for float64.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.numerics import larger
from jaxrl_tabular.core.structs import Struct

_NOISE, _LEAST_PROGRESS = 2.0**-48, 1e-8  # Together they keep rounding below 1e-6 of a value.


class Trend(Struct):
    below: Array  # -m
    above: Array  # M
    left: Array  # The largest

    @classmethod
    def empty(cls) -> Self:
        nothing = jnp.float64(-np.inf)
        return cls(below=nothing, above=nothing, left=nothing)

    def including(self, before: Any, after: Any) -> Self:
        """With one more state, whose value and `left` these are."""
        change, progress, left = after[0] - before[0], before[1] - after[1], after[1]
        noise, inverse = _NOISE * jnp.abs(after[0]), 1 / progress
        known, unknown = progress > _LEAST_PROGRESS * left, jnp.where(left > 0, np.inf, -np.inf)
        return self.replace(
            below=larger(self.below, jnp.where(known, (-change - noise) * inverse, unknown)),
            above=larger(self.above, jnp.where(known, (change - noise) * inverse, unknown)),
            left=larger(self.left, left),
        )
