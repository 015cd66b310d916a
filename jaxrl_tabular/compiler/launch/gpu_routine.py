"""Runs a batch of calls of a routine on an NVIDIA card, a call to a thread."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.compiler.backends.ptx import Argument
from jaxrl_tabular.compiler.launch import gpu, host_trip
from jaxrl_tabular.compiler.launch.kernel import strides_in
from jaxrl_tabular.compiler.loop import PARAMETERS, Loop
from jaxrl_tabular.compiler.routines import LANES, Floats, copied, flat, gpu_runtime, lanes
from jaxrl_tabular.compiler.routines.arguments import Form, main_of
from jaxrl_tabular.compiler.routines.emitter import metadata
from jaxrl_tabular.core import machine

_FEWEST_THREADS = 128  # One thread of a GPU is far slower than one of the host.
_SHARE_OF_MEMORY = 16  # The rooms of all threads take at most one in so many of the card's bytes.


def threads_for(calls: int, room: int) -> int:
    """How many to use if each has `room` bytes, or 0 if the host should make the calls."""
    if not (room and works()):
        return 0
    spare = machine.device_memory(machine.local_devices()[0]) // _SHARE_OF_MEMORY
    threads = min(calls, spare // room)
    return threads if threads >= _FEWEST_THREADS else 0


def call(
    loop: Loop, operands: Sequence[Any], results: Sequence[Any], threads: int, room: int
) -> list[Array]:
    """The last result is the status, whose shape is the batch's."""
    if "@llvm.exp" in loop.text or "@llvm.log" in loop.text:  # LLVM would end the process.
        raise TypeError("a routine for a GPU can use neither math.exp nor math.log")
    batch, grid, arrays = results[-1].shape, gpu.grid_for(threads), [*operands, *results]
    strides = gpu.strides_in_bytes(loop, strides_in(arrays, batch))
    strides.append([*(0 for _ in batch), room])
    rooms = jax.ShapeDtypeStruct((grid.threads, room), np.uint8)
    entry = gpu_runtime.entry(PARAMETERS, len(strides))
    text = "\n".join([gpu_runtime.MODULE, metadata(has_vectors=False), entry, loop.text])
    # The size of the room stands for the count of steps, so it must all go in the first slice.
    arguments, given = [Argument(1)] * len(strides), (jnp.int32(room), jnp.ones(batch, bool))
    found = gpu.launch(
        text, arguments, strides, grid, [*results, rooms], {}, [*given, *operands], room
    )
    return list(found[:-1])


def works() -> bool:
    """Whether JAX computes on an NVIDIA card, and routines can be launched there."""
    return gpu.is_present() and _passes_trial()


@functools.cache
def _passes_trial() -> bool:
    if fault := gpu.outcome_of(trial_fault):
        logging.getLogger("jaxrl_tabular").warning("Planning and scoring slowly, since %s", fault)
    return not fault


def trial_fault() -> str | None:
    """Why a small routine and a trip to the host do not give NumPy's numbers, if they do not."""
    terms = np.arange(70 * LANES, dtype=np.float32).reshape(70, LANES)
    loop = main_of(_trial_routine, (Form("array", terms.dtype), Form("wanted", terms.dtype)), False)
    results = jax.ShapeDtypeStruct(terms.shape, np.float32), jax.ShapeDtypeStruct((70,), np.int32)

    def negated_squares(*operands: Array) -> tuple[Array, Array]:
        squares, status = call(loop, operands, results, threads=33, room=2**10)
        return host_trip.call(lambda x: [-x], results[:1], [squares])[0], status

    found, status = jax.device_get(jax.jit(negated_squares)(np.zeros((1, 1), np.int32), terms))
    right = (status == 1).all() and np.array_equal(found, -terms * terms)
    return None if right else "a trial kernel gave wrong numbers"


def _trial_routine(terms: Floats, squares: Floats) -> int:
    vector = lanes(1)
    copied(flat(vector), LANES, terms)
    vector[0] *= vector[0]
    copied(squares, LANES, flat(vector))
    return 1
