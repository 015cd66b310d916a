"""Runs a compiled loop over a batch of NumPy arrays, a vector of runs at a time."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.compiler.cpu import MachineCode, Target
from jaxrl_tabular.compiler.loop import LARGEST_ARRAY, loop_function
from jaxrl_tabular.machine import cancelled, run_in_parallel

_STEPS_PER_CALL = 2**17  # Native code cannot be interrupted.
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
        self._loop(target.width)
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

        small = max(array.size for array in arrays) <= LARGEST_ARRAY
        width = _width_for(len(runs), self._target) if small else 1
        # Spare lanes repeat the last run, so they write the very values that it does.
        lanes = np.minimum(np.arange(-(-len(runs) // width) * width), len(runs) - 1)
        blocks = origins[:, lanes].reshape(len(arrays), -1, width).swapaxes(0, 1)
        nearest = blocks.min(axis=2)
        addresses, sizes = np.array([(array.ctypes.data, array.itemsize) for array in arrays]).T
        pointers = np.ascontiguousarray(addresses + nearest * sizes)
        offsets = np.ascontiguousarray(blocks - nearest[..., None], np.int32)

        # XLA may call from a thread of its own, where the caller's setting does not hold.
        with self._compiling, jax.enable_x64(self._x64):
            code = _machine_code(self._loop(width), self._target)

        def run(block: int) -> None:
            for done in range(0, count, _STEPS_PER_CALL):
                if cancelled():
                    return
                steps = min(count - done, _STEPS_PER_CALL)
                code.call(pointers[block].ctypes.data, offsets[block].ctypes.data, steps)

        if len(pointers) == 1:
            run(0)
        else:
            run_in_parallel(run, range(len(pointers)), join=True)
