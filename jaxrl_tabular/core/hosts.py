"""Meetings of the processes that `jax.distributed` has joined. All must come to each."""

import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxrl_tabular.core import jax_internals
from jaxrl_tabular.core.hashing import digest

_PATIENCE_MS = 24 * 24 * 3600 * 1000
_meetings = itertools.count()


def wait_for_all() -> None:
    """A collective gives up on a late process, at first after 30 seconds. The coordinator waits for
    as long as that process is alive."""
    jax_internals.wait_at_barrier(f"jaxrl_tabular {next(_meetings)}", _PATIENCE_MS)


def from_all(array: np.ndarray) -> np.ndarray:
    """[processes, ...]: the array of each."""
    if jax.process_count() == 1:
        return array[None]
    gathered = np.asarray(jax_internals.process_allgather(_as_bytes(array)))
    return gathered.view(array.dtype).reshape(-1, *array.shape)


def from_first(array: np.ndarray) -> np.ndarray:
    """Process 0's array. The others give one of the same shape and type."""
    content = np.asarray(jax_internals.broadcast_one_to_all(_as_bytes(array)), np.uint8)
    return content.view(array.dtype).reshape(array.shape)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """JAX would narrow 64-bit numbers."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def first_to_differ(description: Any) -> int | None:
    """The first process whose description is not process 0's, once all have come."""
    wait_for_all()
    names = from_all(np.array([digest(description)]))[:, 0]
    return next((process for process, name in enumerate(names) if name != names[0]), None)


@functools.cache
def connect(devices: tuple[Any, ...]) -> None:
    """Make the first collective among these devices, right after all processes have come.

    Left to a large program, it would time out whenever one host takes longer to compile that.
    """
    mesh, everywhere = Mesh(np.array(devices), ("devices",)), PartitionSpec()
    gather = functools.partial(jax.lax.all_gather, axis_name="devices")
    spread = jax.shard_map(
        gather, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    jax.jit(spread)(np.float32(0)).block_until_ready()
