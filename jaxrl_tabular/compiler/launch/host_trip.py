"""Calls a function of NumPy's arrays in the middle of a program on an NVIDIA card.

`jax.pure_callback` does that too, but it copies each array by way of fresh memory, at under 1 GB/s.
"""

import collections
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_tabular.compiler.launch import cuda, gpu
from jaxrl_tabular.core import machine

_LEAST_PINNED, _MOST_PINNED = 2**20, 2**29  # Bytes. They are kept, since pinning is slow.
_spare: dict[int, list[np.ndarray]] = collections.defaultdict(list)


def call(
    function: Callable[..., Sequence[Any]], results: Sequence[Any], operands: Sequence[Array]
) -> Sequence[Array]:
    """`function` must keep none of its arguments, whose memory is used again."""
    sizes = [machine.size_in_bytes(x) for x in operands]
    starts = [0, *itertools.accumulate(size + -size % machine.CACHE_LINE for size in sizes)]
    forms = [(x.shape, x.dtype) for x in operands]

    def run(stream: cuda.Stream, outputs: list[int], inputs: list[int]) -> None:
        with _borrowed(stream, starts[-1]) as memory:
            given = [np.ndarray(*x, memory, start) for x, start in zip(forms, starts, strict=False)]
            stream.copy((x.ctypes.data, at, x.nbytes) for x, at in zip(given, inputs, strict=True))
            found = [np.asarray(x, order="C") for x in function(*given)]
            stream.copy((at, x.ctypes.data, x.nbytes) for x, at in zip(found, outputs, strict=True))

    return gpu.on_stream(run, results, {}, operands)


def works() -> bool:
    """Whether JAX computes on an NVIDIA card, from which a trip can be made."""
    return gpu.is_present() and _passes_trial()


@functools.cache
def _passes_trial() -> bool:
    if fault := gpu.outcome_of(trial_fault):
        logging.getLogger("jaxrl_tabular").warning("Planning and scoring slowly, since %s", fault)
    return not fault


def trial_fault() -> str | None:
    """Why a small trip does not give NumPy's numbers, if it does not."""
    terms = np.arange(70, dtype=np.float32)
    result = jax.ShapeDtypeStruct(terms.shape, terms.dtype)
    (found,) = jax.jit(lambda x: call(lambda squares: [-squares], [result], [x * x]))(terms)
    is_right = np.array_equal(jax.device_get(found), -terms * terms)
    return None if is_right else "a trip to the host gave wrong numbers"


@contextlib.contextmanager
def _borrowed(stream: cuda.Stream, size: int) -> Iterator[np.ndarray]:
    if size > _MOST_PINNED:
        yield machine.aligned_empty((size,), np.dtype(np.uint8))
        return
    size = max(1 << (size - 1).bit_length(), _LEAST_PINNED)
    try:
        memory = _spare[size].pop()
    except IndexError:
        memory = stream.pinned(size)
    try:
        yield memory
    finally:
        _spare[size].append(memory)
