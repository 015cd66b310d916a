"""The engine that defines the results: a JAX loop, which `vmap` batches."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.engines.rounding import rounded_as_written

Step = Callable[[Any, Any], Any]


def repeat(step: Step, fixed: Any, state: Any, count: Array) -> Any:
    """A loop of traced length, so that one compilation serves every number of steps."""
    step = rounded_as_written(step, fixed, state)
    return lax.fori_loop(0, count, lambda _, state: step(fixed, state), state)


def repeat_differentiably(step: Step, fixed: Any, state: Any, count: Array, longest: int) -> Any:
    """Reverse mode needs a static length, so this skips the steps from `count` to `longest`."""
    step = rounded_as_written(step, fixed, state)

    def maybe_step(state: Any, index: Array) -> tuple[Any, None]:
        return lax.cond(
            index < count, lambda state: step(fixed, state), lambda same: same, state
        ), None

    return lax.scan(maybe_step, state, jnp.arange(longest))[0]
