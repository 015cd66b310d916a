"""Scalar JAX code, with float64 at hand, as a native call on NumPy arrays."""

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.launch.kernel import Kernel
from jaxrl_tabular.core import machine
from jaxrl_tabular.core.randomness import is_key

_MOST_LANES = 16


class Routine:
    """Repeats `state = step(*fixed, state)` in place. Get one from `of`, which keeps them."""

    def __init__(
        self, step: Callable[..., Any], structure: Any, types: Any, processor: Any
    ) -> None:
        self._step, self._arguments, self._processor = step, structure.unflatten(types), processor
        self._kernel, self._compiling = functools.cache(self._compiled), threading.Lock()

    @staticmethod
    def of(step: Callable[..., Any], *arguments: Any) -> "Routine | None":
        """For arguments of these shapes and types. None if no code can be made for them."""
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        try:
            routine = _routine(step, structure, types, cpu.host_processor())
        except Unsupported:
            return None
        with routine._compiling:
            return routine if not any(map(is_key, types)) and routine._kernel(1) else None

    def _compiled(self, width: int) -> Any:
        try:
            with jax.enable_x64(True), jax.disable_jit(False):
                jaxpr = jax.make_jaxpr(self._step)(*self._arguments)
                kernel = Kernel(jaxpr, replace(self._processor, width=width))
        except Unsupported:
            return None
        kernel.code(width)
        return kernel

    def __call__(self, *arguments: Any, count: int = 1, batch: tuple[int, ...] = ()) -> None:
        """Each array has the axes of the `batch` in front. Fixed ones may have length 1 there."""
        share = max(math.prod(batch) // (4 * machine.thread_count()), 1)
        kernel = self._kernel(min(1 << share.bit_length() - 1, _MOST_LANES))
        arrays = [np.asarray(x, order="C") for x in jax.tree.leaves(arguments)]
        arrays += [np.empty((*batch, size), dtype) for dtype, size in kernel.scratch]
        kernel(arrays, count, np.ones(batch, bool))
        if machine.cancelled():  # The kernel may have stopped short.
            raise machine.Cancelled


_routine = functools.lru_cache(maxsize=128)(Routine)
