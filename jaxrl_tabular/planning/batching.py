"""Branches that stay branches under `vmap`."""

from typing import Any

from jax import Array
from jax.custom_batching import custom_vmap


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """`flag`, or under `vmap` whether it is set for any member of the batch.

    `lax.cond` on a batched flag computes both branches for everyone. On this it computes one.
    """
    return flag


@any_in_batch.def_vmap
def _over_batch(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return any_in_batch(flag.any()), False
