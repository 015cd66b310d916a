"""Runs a compiled loop over a batch of arrays, in calls short enough to be stopped."""

import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.compiler.backends import ptx
from jaxrl_tabular.compiler.backends.cpu import MachineCode, Processor
from jaxrl_tabular.compiler.launch import cuda
from jaxrl_tabular.compiler.loop import LARGEST_ARRAY, loop_function
from jaxrl_tabular.core.machine import cancelled, run_in_parallel

_FIRST_CALL, _SECONDS_PER_CALL = 64, 0.02  # Native code cannot be interrupted.
_machine_code = functools.lru_cache(maxsize=256)(MachineCode)
_kernel_ptx = functools.lru_cache(maxsize=256)(ptx.kernel_ptx)


def _in_short_calls(call: Callable[[int], None], count: int) -> None:
    steps = _FIRST_CALL
    while count > 0 and not cancelled():
        steps, started = min(steps, count), time.perf_counter()
        call(steps)
        count -= steps
        steps = int(steps * _SECONDS_PER_CALL / (time.perf_counter() - started)) or 1


def _strides(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """The elements from run to run along each batch axis, which is 0 where they share the array."""
    return tuple(math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for axis in range(rank))


@functools.lru_cache(maxsize=16)
def _blocks(
    shapes: tuple[tuple[int, ...], ...], batch: tuple[int, ...], active: bytes, widest: int
) -> tuple[np.ndarray, np.ndarray]:
    """The element at which each array begins, [blocks, arrays], and each lane's offset from it."""
    runs = np.argwhere(np.frombuffer(active, bool).reshape(batch))
    origins = np.array([_strides(shape, len(batch)) for shape in shapes], np.int64) @ runs.T
    small = max(map(math.prod, shapes)) <= LARGEST_ARRAY
    width = min(1 << (len(runs) - 1).bit_length(), widest if small else 1)
    # Spare lanes repeat the last run, so they write the very values that it does.
    lanes = np.minimum(np.arange(-(-len(runs) // width) * width), len(runs) - 1)
    blocks = origins[:, lanes].reshape(len(shapes), -1, width).swapaxes(0, 1)
    nearest = blocks.min(axis=2)
    return nearest, np.ascontiguousarray(blocks - nearest[..., None], np.int32)


class Kernel:
    """Repeats `state = jaxpr(fixed, state)` in place, for the runs that `active` marks.

    Its arrays are the jaxpr's inputs and then the `scratch`. Each is contiguous, and has the batch
    axes of `active` in front. Those of the fixed inputs may have length 1 instead.

    Raises:
        Unsupported: At once, if the jaxpr cannot be lowered. Machine code is made on first use.
    """

    def __init__(self, jaxpr: Any, processor: Processor) -> None:
        self._processor, self._x64 = processor, jax.enable_x64.value
        lowered = functools.partial(loop_function, jaxpr, has_scatter=processor.has_scatter)
        self._loop = functools.cache(lowered)
        self.scratch = self._loop(processor.width).scratch
        self._compiling = threading.Lock()

    def code(self, width: int) -> MachineCode:
        # XLA may call from a thread of its own, where the caller's setting does not hold.
        with self._compiling, jax.enable_x64(self._x64):
            return _machine_code(self._loop(width).text, self._processor)

    def __call__(self, arrays: Sequence[np.ndarray], count: int, active: np.ndarray) -> None:
        if count < 1 or not (runs := np.count_nonzero(active)):
            return
        shapes = tuple(array.shape for array in arrays)
        nearest, offsets = _blocks(shapes, active.shape, active.tobytes(), self._processor.width)
        addresses, sizes = np.array([(array.ctypes.data, array.itemsize) for array in arrays]).T
        pointers, width = np.ascontiguousarray(addresses + nearest * sizes), offsets.shape[2]

        code = self.code(width)

        def run(block: int) -> None:
            where = pointers[block].ctypes.data, offsets[block].ctypes.data
            real = min(width, int(runs) - block * width)
            _in_short_calls(lambda steps: code.call(*where, steps, real), count)

        if len(offsets) == 1:
            run(0)
        else:
            run_in_parallel(run, range(len(offsets)), join=True)


class GpuKernel:
    """A `Kernel` for arrays on an NVIDIA card, which `count` and `active` are on too."""

    def __init__(self, jaxpr: Any) -> None:
        self._loop = loop_function(jaxpr, 1, has_vectors=False)
        self.scratch = self._loop.scratch
        ptx.require_supported(self._loop.text)

    def ptx(self, arrays: Sequence[Any], active: Any) -> str:
        rank = len(active.shape)
        strides = tuple(
            tuple(stride * array.dtype.itemsize for stride in _strides(array.shape, rank))
            for array in (active, *arrays)
        )
        return _kernel_ptx(self._loop.text, tuple(active.shape), strides)

    def __call__(self, arrays: Sequence[Any], count: Any, active: Any, stream: int) -> None:
        code, queue, runs = self.ptx(arrays, active), cuda.Stream(stream), math.prod(active.shape)
        where, *addresses = (
            x.__cuda_array_interface__["data"][0] for x in (count, active, *arrays)
        )
        block = 32 if runs <= 2**14 else 128  # Small blocks spread few runs over the whole card.
        _in_short_calls(
            lambda steps: queue.launch(code, runs, block, steps, addresses), queue.read_int32(where)
        )
