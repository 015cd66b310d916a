"""Runs a compiled loop over a batch of NumPy arrays, a vector of runs at a time."""

import functools
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.compiler.cpu import MachineCode, Target
from jaxrl_tabular.compiler.loop import LARGEST_ARRAY, loop_function
from jaxrl_tabular.machine import cancelled, run_in_parallel

_FIRST_CALL, _SECONDS_PER_CALL = 64, 0.02  # Native code cannot be interrupted.
_machine_code = functools.lru_cache(maxsize=256)(MachineCode)


def _width_for(runs: int, target: Target) -> int:
    """The full width, one register or one lane: a spare lane costs as much as a run."""
    if runs > target.width // 2:
        return target.width
    return target.width // 4 if runs > target.width // 16 else 1


class Kernel:
    """Repeats `state = jaxpr(fixed, state)` in place.

    Raises:
        Unsupported: At once, if the jaxpr cannot be lowered. Machine code is made on first use.
    """

    def __init__(self, jaxpr: Any, target: Target) -> None:
        self._target, self._x64 = target, jax.enable_x64.value
        self._shapes = [variable.aval.shape for variable in jaxpr.invars]
        self._loop = functools.cache(functools.partial(loop_function, jaxpr))
        self._scratch = self._loop(target.width).scratch
        self._compiling = threading.Lock()

    def __call__(self, arrays: Sequence[np.ndarray], count: int, active: np.ndarray) -> None:
        """Repeat the step `count` times for the runs that `active` marks.

        Each array is contiguous, with batch axes before those of its input. Those of the state
        are `active`'s, and those of the others broadcast to them.
        """
        runs = np.flatnonzero(active)
        if count < 1 or not len(runs):
            return
        origins = np.empty((len(arrays), len(runs)), np.int64)
        for origin, array, shape in zip(origins, arrays, self._shapes, strict=True):
            batch = array.shape[: array.ndim - len(shape)]
            places = np.arange(math.prod(batch)).reshape(batch) * math.prod(shape)
            origin[:] = np.broadcast_to(places, active.shape).ravel()[runs]

        sizes = [x.size for x in arrays] + [n * self._target.width for _, n in self._scratch]
        width = _width_for(len(runs), self._target) if max(sizes) <= LARGEST_ARRAY else 1
        # Spare lanes repeat the last run, so they write the very values that it does.
        lanes = np.minimum(np.arange(-(-len(runs) // width) * width), len(runs) - 1)
        blocks = origins[:, lanes].reshape(len(arrays), -1, width).swapaxes(0, 1)
        nearest = blocks.min(axis=2)
        addresses, strides = np.array([(array.ctypes.data, array.itemsize) for array in arrays]).T

        # XLA may call from a thread of its own, where the caller's setting does not hold.
        with self._compiling, jax.enable_x64(self._x64):
            code = _machine_code(self._loop(width).text, self._target)

        def run(block: int) -> None:
            real = min(width, len(runs) - block * width)
            scratch = [np.zeros((real, size), dtype) for dtype, size in self._scratch]
            pointers = np.array(
                [*(addresses + nearest[block] * strides), *(x.ctypes.data for x in scratch)]
            )
            rows = np.minimum(np.arange(width), real - 1)
            offsets = np.array(
                [*(blocks[block] - nearest[block, :, None]), *(rows * x.shape[1] for x in scratch)],
                np.int32,
            )
            left, steps = count, _FIRST_CALL
            while left and not cancelled():
                steps, started = min(steps, left), time.perf_counter()
                code.call(pointers.ctypes.data, offsets.ctypes.data, steps, real)
                left -= steps
                steps = int(steps * _SECONDS_PER_CALL / (time.perf_counter() - started)) or 1

        if len(blocks) == 1:
            run(0)
        else:
            run_in_parallel(run, range(len(blocks)), join=True)
