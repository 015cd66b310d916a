"""The engine that defines the results: a JAX loop, which `vmap` batches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxrl_tabular.compiler.rules.flow import parts_ways
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.rounding import rounded_as_written

Step = Callable[[Any, Any], Any]


def repeat(step: Step, fixed: Any, state: Any, count: Array, active: Array) -> Any:
    """A loop of traced length, so that one compilation serves every number of steps."""
    step = rounded_as_written(step, fixed, state)

    def run(fixed: Any, state: Any, count: Array) -> Any:
        return lax.fori_loop(0, count, lambda _, state: step(fixed, state), state)

    # `vmap` would take every branch for every run, and copy all tables at each turn of a `while`.
    compiled_for_cpu = machine.platform() == "cpu" and not checks.is_eager()
    if compiled_for_cpu and parts_ways(jax.make_jaxpr(step)(fixed, state)):
        return sequential_vmap(run)(fixed, state, jnp.where(active, count, 0))
    return run(fixed, state, count)


def repeat_differentiably(step: Step, fixed: Any, state: Any, count: Array, longest: int) -> Any:
    """Reverse mode needs a static length, so this skips the steps from `count` to `longest`."""
    step = rounded_as_written(step, fixed, state)

    def maybe_step(state: Any, index: Array) -> tuple[Any, None]:
        return lax.cond(
            index < count, lambda state: step(fixed, state), lambda same: same, state
        ), None

    return lax.scan(maybe_step, state, jnp.arange(longest))[0]
