"""Runs a batch of calls of a kernel on the host's cores, with no help from XLA.

JAX has no CPU device if `JAX_PLATFORMS` names only a GPU.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.launch import ffi
from jaxrl_tabular.compiler.loop import Loop

_MOST_THREADS = 1024


class _Job(ctypes.Structure):
    """The handler's `%Job`, up to its arrays."""

    _fields_ = (
        ("next_block", ctypes.c_int64),
        ("unfinished_blocks", ctypes.c_int64),
        ("holders", ctypes.c_int64),
        ("api", ctypes.c_void_p),
        ("future", ctypes.c_void_p),
        ("kernel", ctypes.c_void_p),
        ("layout", ctypes.c_void_p),
        ("blocks", ctypes.c_int64),
        ("active_runs", ctypes.c_int64),
        ("count", ctypes.c_int32),
        ("source", ctypes.c_char_p),
        ("source_length", ctypes.c_int64),
    )


def call(
    loop: Loop,
    threads: int,
    batch: Sequence[int],
    strides: Sequence[Sequence[int]],
    count: int,
    fixed: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
) -> None:
    """Fill the `results`, as `ffi.call` would. All the arrays are contiguous."""
    runs = math.prod(batch)
    if (blocks := -(-runs // loop.width)) == 0:
        return
    threads = min(threads, blocks)
    layout = ffi.layout_of(loop, 0, threads, batch, strides, len(fixed))
    code = ffi.code_of(loop, cpu.host_processor().name)
    job = _Job(
        unfinished_blocks=blocks,
        holders=threads + 1,  # The last holder would free the job, which is Python's to do.
        kernel=ctypes.addressof(code.entry),
        layout=layout.ctypes.data,
        blocks=blocks,
        active_runs=runs,
        count=count,
        source=code.source,
        source_length=len(code.source),
    )
    addresses = np.array([x.ctypes.data for x in (*fixed, *results)], np.intp)
    record = np.concatenate([np.frombuffer(bytes(job), np.intp), addresses])
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ffi.handler_code().address("work"))

    def work_on(record: np.ndarray, *_: object) -> None:
        """It holds the arrays, which must last even if Ctrl-C has ended the call."""
        work(record.ctypes.data)

    share = functools.partial(work_on, record, layout, fixed, results)
    helpers = [_pool().submit(share) for _ in range(threads - 1)]
    share()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """It starts a thread only when none is idle."""
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="jaxrl_tabular")
