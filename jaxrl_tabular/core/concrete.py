"""Within a user's `jit`, what depends on no traced value can still be computed, and so checked."""

from collections.abc import Callable
from typing import Any

from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.jax_internals import outside_any_trace


def computed_now(call: Callable[[], Any], *inputs: Any) -> Any:
    """Unless the `inputs` are traced. Another thread is outside the caller's trace."""
    is_direct = outside_any_trace() or checks.is_traced(inputs)
    return call() if is_direct else machine.concurrently(call)[0]
