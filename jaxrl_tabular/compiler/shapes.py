"""Primitives that only move elements about, which costs no instruction."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrl_tabular.compiler.arrays import Operand, Table, constants, require_small, unrolled
from jaxrl_tabular.compiler.ir import Builder


def _reshape(b: Builder, x: Operand, *, new_sizes: Any, dimensions: Any, **_: Any) -> Operand:
    if dimensions is not None:
        x = unrolled(b, x).transpose(dimensions)
    return replace(x, shape=new_sizes) if isinstance(x, Table) else x.reshape(new_sizes)


def _broadcast(
    b: Builder, x: Operand, *, shape: Any, broadcast_dimensions: Any, **_: Any
) -> Operand:
    # A view of any size is free, so `where(flag, table, other)` can still see the one flag.
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    in_order = unrolled(b, x).transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(np.expand_dims(in_order, added), shape)


def _iota(b: Builder, *, dtype: Any, shape: Any, dimension: int, **_: Any) -> Operand:
    require_small(shape)
    return constants(b, np.indices(shape)[dimension], np.dtype(dtype))


def _pad(x: np.ndarray, filler: np.ndarray, *, padding_config: Any) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        length = x.shape[axis]
        places = low + np.arange(length) * (interior + 1)
        source = np.full(low + high + length + max(length - 1, 0) * interior, length)
        kept = (places >= 0) & (places < len(source))
        source[places[kept]] = np.flatnonzero(kept)
        edge = np.broadcast_to(filler, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, edge], axis).take(source, axis)
    return x


def _unstack(x: np.ndarray, *, axis: int) -> list[np.ndarray]:
    return [np.moveaxis(x, axis, 0)[i, ...] for i in range(x.shape[axis])]


def _on_unrolled(move: Callable[..., Any]) -> Callable[..., Any]:
    return lambda b, *operands, **params: move(*(unrolled(b, x) for x in operands), **params)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _on_unrolled(lambda *xs, dimension: np.concatenate(xs, dimension)),
    "copy": lambda b, x: x,
    "iota": _iota,
    "pad": _on_unrolled(_pad),
    "reshape": _reshape,
    "rev": _on_unrolled(
        lambda x, dimensions: np.flip(x[None], tuple(1 + d for d in dimensions))[0, ...]
    ),
    "split": _on_unrolled(lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis)),
    "squeeze": _on_unrolled(lambda x, dimensions: x.squeeze(dimensions)),
    "stack": _on_unrolled(lambda *xs, axis: np.stack(xs, axis)),
    "stop_gradient": lambda b, x: x,
    "tile": _on_unrolled(lambda x, reps: np.tile(x, reps)),
    "transpose": _on_unrolled(lambda x, permutation: x.transpose(permutation)),
    "unstack": _on_unrolled(_unstack),
}
