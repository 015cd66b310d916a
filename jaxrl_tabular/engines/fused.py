"""The engine that runs the step as one native loop, on XLA's own buffers."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from jaxrl_tabular.compiler.cpu import Target, host_target
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.kernel import Kernel
from jaxrl_tabular.engines.scan import Step
from jaxrl_tabular.machine import platform
from jaxrl_tabular.randomness import is_key


def prepare(step: Step, fixed: Any, state: Any) -> Target:
    """Lower the step for this machine, or raise `Unsupported`."""
    if platform() != "cpu":
        raise Unsupported(f"the platform {platform()}")
    target = host_target()
    _kernel(step, fixed, state, target)
    return target


def repeat(step: Step, fixed: Any, state: Any, count: Array, active: Array, target: Target) -> Any:
    kernel = _kernel(step, fixed, state, target)
    leaves, structure = jax.tree.flatten(state)
    constants, initial = [_raw(x) for x in jax.tree.leaves(fixed)], [_raw(x) for x in leaves]
    first_rank = initial[0].ndim

    # Under vmap every buffer has the batch axes in front, with length 1 where it is shared.
    def run(_: Any, *buffers: Any) -> None:
        results, count, active, constants, initial = jax.tree.map(np.asarray, buffers)
        for result, start in zip(results, initial, strict=True):
            result[...] = start
        batch = results[0].shape[: results[0].ndim - first_rank]
        kernel(constants + results, count.item(), np.broadcast_to(active, batch))

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in initial]
    results = buffer_callback(run, types, vmap_method="expand_dims")(
        count, active, constants, initial
    )
    return jax.tree.unflatten(structure, map(_like, results, leaves))


def _kernel(step: Step, fixed: Any, state: Any, target: Target) -> Kernel:
    leaves, structure = jax.tree.flatten((fixed, state))
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    raw = (_raw_type.eval_shape(x) if is_key(x) else x for x in types)
    # JAX caches the jaxpr, so kernels go stale exactly when its own compilations do.
    return _lowered(_flat_step.trace(step, structure, types, *raw).jaxpr, target)


_lowered = functools.lru_cache(maxsize=256)(Kernel)
_raw_type = jax.jit(jax.random.key_data)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _flat_step(step: Step, structure: Any, types: tuple[Any, ...], *raw: Array) -> list[Array]:
    state = step(*structure.unflatten(map(_like, raw, types)))
    return [_raw(leaf) for leaf in jax.tree.leaves(state)]


def _raw(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _like(raw: Array, original: Any) -> Array:
    return jax.random.wrap_key_data(raw, dtype=original.dtype) if is_key(original) else raw
