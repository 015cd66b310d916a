"""The engine that runs the step as one native loop, on XLA's own buffers."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.launch.kernel import GpuKernel, Kernel
from jaxrl_tabular.core.jax_internals import buffer_callback
from jaxrl_tabular.core.randomness import as_numbers, is_key, like
from jaxrl_tabular.engines.scan import Step

Backend = cpu.Processor | Literal["cuda"]


def repeat(
    step: Step, fixed: Any, state: Any, count: Array, active: Array, backend: Backend
) -> Any:
    leaves, structure = jax.tree.flatten(state)
    constants, initial = (
        [as_numbers(x) for x in jax.tree.leaves(fixed)],
        [as_numbers(x) for x in leaves],
    )
    results = _launcher(kernel(step, fixed, state, backend))(count, active, constants, initial)
    return jax.tree.unflatten(structure, map(like, results, leaves))


def _launcher(kernel: Kernel | GpuKernel) -> Any:
    """Under vmap every array has the batch axes in front, with length 1 where it is shared."""

    def run(context: Any, results: list[Any], count: Any, active: Any, *inputs: Any) -> None:
        arrays = [*inputs[: len(inputs) - len(results) + len(kernel.scratch)], *results]
        if isinstance(kernel, GpuKernel):
            kernel(arrays, count, active, context.stream)
        else:
            kernel(list(map(np.asarray, arrays)), np.asarray(count).item(), np.asarray(active))

    @custom_vmap
    def launch(count: Array, active: Array, constants: list[Array], state: list[Array]) -> Any:
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in state]
        types += [jax.ShapeDtypeStruct((*active.shape, n), dtype) for dtype, n in kernel.scratch]
        in_place = {2 + len(constants) + i: i for i in range(len(state))}
        call = buffer_callback(run, types, input_output_aliases=in_place)
        return call(count, active, *constants, *state)[: len(state)]

    @launch.def_vmap
    def launch_many(size: int, batched: Any, count: Array, *arguments: Any) -> Any:
        active, constants, state = jax.tree.map(
            lambda x, mapped: x if mapped else x[None], arguments, tuple(batched[1:])
        )
        active, state = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), (active, state)
        )
        return launch(count, active, constants, state), [True] * len(state)

    return launch


@jax.disable_jit(False)
def kernel(step: Step, fixed: Any, state: Any, backend: Backend) -> Kernel | GpuKernel:
    """Lower the step, or raise `Unsupported`."""
    leaves, structure = jax.tree.flatten((fixed, state))
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    raw = (_raw_type.eval_shape(x) if is_key(x) else x for x in types)
    # JAX caches the jaxpr, so kernels go stale exactly when its own compilations do.
    return _lowered(_flat_step.trace(step, structure, types, *raw).jaxpr, backend)


@functools.lru_cache(maxsize=256)
def _lowered(jaxpr: Any, backend: Backend) -> Kernel | GpuKernel:
    return Kernel(jaxpr, backend) if isinstance(backend, cpu.Processor) else GpuKernel(jaxpr)


_raw_type = jax.jit(jax.random.key_data)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _flat_step(step: Step, structure: Any, types: tuple[Any, ...], *raw: Array) -> list[Array]:
    state = step(*structure.unflatten(map(like, raw, types)))
    return [as_numbers(leaf) for leaf in jax.tree.leaves(state)]
