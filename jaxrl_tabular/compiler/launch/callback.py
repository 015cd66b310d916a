"""Calls into Python from inside `jit`, on XLA's own buffers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core.jax_internals import buffer_callback


def on_host(function: Callable[..., Any], example: Any, *trees: Any) -> Any:
    """`jax.pure_callback` without a copy of the inputs. A shared one has batch axes of length 1."""

    def call(_: Any, outputs: Any, *inputs: Any) -> None:
        found = function(*jax.tree.map(np.asarray, inputs))
        jax.tree.map(lambda output, array: np.copyto(np.asarray(output), array), outputs, found)

    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)
    return buffer_callback(call, types, vmap_method="expand_dims")(*trees)
