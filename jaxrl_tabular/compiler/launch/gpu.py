"""Calls a kernel on an NVIDIA card, from Python, on XLA's own stream and buffers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxrl_tabular.compiler.backends import ptx
from jaxrl_tabular.compiler.launch import cuda
from jaxrl_tabular.compiler.loop import Loop
from jaxrl_tabular.core import machine
from jaxrl_tabular.core.jax_internals import buffer_callback
from jaxrl_tabular.core.slicing import Slices

_FIRST_STEPS = 64
_kernel_ptx = functools.lru_cache(maxsize=256)(ptx.kernel_ptx)


def is_present() -> bool:
    """Whether JAX computes on an NVIDIA card by default."""
    return (
        machine.platform() != "cpu"
        and "cuda" in machine.local_devices()[0].client.platform_version.lower()
    )


def outcome_of(trial: Callable[[], str | None]) -> str | None:
    """The fault that it finds, or its error. Whatever went wrong, there is a slower way."""
    try:
        return machine.concurrently(trial)[0]  # A thread of its own is outside the caller's trace.
    except Exception as error:
        hint = "; install the package's cuda12 or cuda13 extra" * ("named 'cuda" in str(error))
        return f"a trial kernel failed: {error}{hint}"


def kernel_ptx(
    loop: Loop, batch: Sequence[int], strides: Sequence[Sequence[int]], threads: int = 0
) -> str:
    of_flags = tuple(math.prod(batch[axis + 1 :]) for axis in range(len(batch)))
    pairs = zip(loop.dtypes, strides, strict=True)
    in_bytes = (tuple(step * dtype.itemsize for step in steps) for dtype, steps in pairs)
    return _kernel_ptx(loop.text, tuple(batch), (of_flags, *in_bytes), threads)


def call(
    loop: Loop,
    strides: Sequence[Sequence[int]],
    results: Sequence[Any],
    aliases: dict[int, int],
    operands: Sequence[Array],
    threads: int = 0,
) -> Sequence[Array]:
    """As `ffi.call`. `threads` is as for `ptx.thread_function`."""
    batch, fixed = operands[1].shape, len(strides) - len(results)
    code, runs = kernel_ptx(loop, batch, strides, threads), threads or math.prod(batch)
    block = 32 if runs <= 2**14 else 128  # Small blocks spread few runs over the whole card.

    def run(context: Any, outputs: list[Any], *inputs: Any) -> None:
        count, *addresses = (
            x.__cuda_array_interface__["data"][0] for x in (*inputs[: 2 + fixed], *outputs)
        )
        stream = cuda.Stream(context.stream)
        for steps in Slices(_FIRST_STEPS).of(stream.read_int32(count)):
            stream.launch(code, runs, block, steps, addresses)

    return buffer_callback(run, list(results), input_output_aliases=aliases)(*operands)
