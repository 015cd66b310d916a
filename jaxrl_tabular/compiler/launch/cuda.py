"""The few calls into NVIDIA's driver that running a kernel takes."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


def _call(name: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _function(context: int, ptx: str) -> Any:
    """Each device has a context, and so a module, of its own."""
    return _call("cuModuleGetFunction", _call("cuModuleLoadData", ptx.encode() + b"\0"), b"kernel")


class Stream:
    """Work that is queued behind XLA's own. Each method waits for it."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    @contextlib.contextmanager
    def _current(self) -> Iterator[int]:
        from cuda.bindings.utils import get_cuda_native_handle

        context = _call("cuStreamGetCtx", self._handle)
        _call("cuCtxPushCurrent", context)
        try:
            yield get_cuda_native_handle(context)
            _call("cuStreamSynchronize", self._handle)
        finally:
            _call("cuCtxPopCurrent")

    def read_int32(self, address: int) -> int:
        number = np.zeros(1, np.int32)
        with self._current():
            _call("cuMemcpyDtoHAsync", number.ctypes.data, address, number.nbytes, self._handle)
        return int(number[0])

    def launch(self, ptx: str, threads: int, block: int, count: int, arrays: Sequence[int]) -> None:
        """Run `kernel(count, *arrays)`, where the arrays are addresses on the device."""
        parameters = (count, *arrays), (ctypes.c_int32, *[ctypes.c_void_p] * len(arrays))
        shape = -(-threads // block), 1, 1, block, 1, 1
        with self._current() as context:
            _call("cuLaunchKernel", _function(context, ptx), *shape, 0, self._handle, parameters, 0)
