"""`for_each`: a function of a state's number, for every state.

A lane or a GPU thread takes each.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.launch import kernel
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.numerics import stored
from jaxrl_tabular.engines import backends

Devices = tuple[Any, ...]
_WORK_FOR_A_LANE, _MOST_TURNS = 2048, 16  # Setting a lane up takes as long as some 50 outcomes.
_WORK_FOR_A_BLOCK, _WORK_FOR_A_GPU = 2**20, 2**26


def for_each(
    function: Callable[[Any, Array], Any],
    fixed: Any,
    count: int,
    work: int,
    devices: Devices = (),
    *,
    fuses: bool = True,
    is_crowded: bool = False,
) -> Any:
    """`function(fixed, number)` for the numbers below `count`, stacked. No derivative passes.

    `work` is the outcomes that one call goes through. With several `devices`, each takes a range
    of the numbers, and all get the results. A function that `is_crowded` holds so many numbers
    at once that it is faster in half as many lanes.
    """
    share = -(-count // max(len(devices), 1))
    part = functools.partial(_range, function, count, share, work, fuses, is_crowded)
    if len(devices) < 2:
        return part(lax.stop_gradient(fixed), np.int32(0))

    def gathered(fixed: Any) -> Any:
        return lax.all_gather(part(fixed, share * lax.axis_index("states")), "states", tiled=True)

    mesh, everywhere = Mesh(np.array(devices), ("states",)), PartitionSpec()
    spread = jax.shard_map(
        gathered, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    return jax.tree.map(lambda x: x[:count], spread(fixed))


def _range(
    function: Any,
    count: int,
    length: int,
    work: int,
    fuses: bool,
    is_crowded: bool,
    fixed: Any,
    first: Any,
) -> Any:
    if fuses and not checks.is_eager():
        try:
            return _in_lanes(function, count, length, work, is_crowded, fixed, first)
        except Unsupported:
            pass
    numbers = jnp.minimum(first + jnp.arange(length, dtype=jnp.int32), count - 1)
    most = _WORK_FOR_A_BLOCK if machine.platform() == "cpu" else _WORK_FOR_A_GPU
    block = min(max(most // work, 1), length)
    numbers = jnp.pad(numbers, (0, -length % block)).reshape(-1, block)
    return _joined(lax.map(jax.vmap(functools.partial(function, fixed)), numbers), length)


def _in_lanes(
    function: Any, count: int, length: int, work: int, is_crowded: bool, fixed: Any, first: Any
) -> Any:
    backend = backends.current()
    if is_crowded and backend != "cuda":
        backend = dataclasses.replace(backend, width=max(backend.width // 2, 1))
    turns = 1 if backend == "cuda" else min(max(_WORK_FOR_A_LANE // work, 1), _MOST_TURNS)
    results = jax.eval_shape(function, fixed, np.int32(0))
    room = jax.tree.map(lambda x: jnp.zeros((turns, *x.shape), x.dtype), results)

    def lane(start: Array) -> Any:
        given, state = (fixed, jnp.int32(count - 1)), (start, jnp.int32(0), room)
        share = kernel.CpuShare(tailored=True)
        return kernel.repeat(_step_of(function), given, state, turns, backend, share=share)[2]

    return _joined(jax.vmap(lane)(first + jnp.arange(0, length, turns, jnp.int32)), length)


@functools.cache
def _step_of(function: Any) -> Any:
    def step(given: Any, state: Any) -> Any:
        (fixed, last), (start, turn, rows) = given, state
        found = function(fixed, jnp.minimum(start + turn, last))
        return start, turn + 1, jax.tree.map(lambda x, row: stored(x, row, turn), rows, found)

    return step


def _joined(blocks: Any, length: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], blocks)
