"""The largest and the root-mean-square error of a table.

It is a routine because XLA takes seven passes over the table for them, which outlast a short run.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.compiler.routines import Flags, Floats, Record, unordered

_ROOM = 256  # Bytes, for its one record
_SAFE_TO_SQUARE = 1e100  # And its inverse


class _Tables(Record):
    size: int
    table: Floats
    exact: Floats
    counted: Flags

    def sums(self, level: float, scale: float) -> tuple[float, float, float, int]:
        """Of the counted differences from `level`: largest, sum, sum of scaled squares, count."""
        largest = total = squares = 0.0
        count, table, exact, counted = 0, self.table, self.exact, self.counted
        for i in unordered(0, self.size):
            difference = table[i] - exact[i] - level
            difference = difference if counted[i] else 0.0
            largest = max(largest, abs(difference))
            total += difference
            squares += (scale * difference) * (scale * difference)
            count += counted[i]
        return largest, total, squares, count


def _measure(tables: _Tables, centred: bool, errors: Floats) -> int:
    level, scale = 0.0, 1.0
    if centred:
        _, total, _, count = tables.sums(0.0, 1.0)
        level = total / count
    largest, _, squares, count = tables.sums(level, 1.0)
    if 0 < largest < 1 / _SAFE_TO_SQUARE or _SAFE_TO_SQUARE < largest < math.inf:
        scale = (
            1 / _SAFE_TO_SQUARE / _SAFE_TO_SQUARE
            if largest > 1
            else _SAFE_TO_SQUARE * _SAFE_TO_SQUARE
        )
        squares = tables.sums(level, scale)[2]
    errors[0], errors[1] = largest, math.sqrt(squares / count) / scale
    return 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def table_errors(centred: bool, table: Array, exact: Array, counted: Array) -> tuple[Array, Array]:
    """Over the `counted` entries. If `centred`, the mean difference is removed first."""
    tables = _Tables(size=table.size, table=table, exact=exact, counted=counted)
    wanted = jax.ShapeDtypeStruct((2,), table.dtype)
    _, (errors,) = run(_measure, tables, centred, wanted, room=_ROOM)
    return errors[0], errors[1]


@table_errors.defjvp
def _differentiate(centred: bool, primals: Any, tangents: Any) -> Any:
    counted, count = primals[2], primals[2].sum(dtype=primals[0].dtype)

    def differences(table: Array, exact: Array) -> Array:
        found = jnp.where(counted, table, 0) - jnp.where(counted, exact, 0)
        return found - counted * (found.sum() / count) if centred else found

    difference, change = jax.jvp(differences, primals[:2], tangents[:2])
    largest, rms = table_errors(centred, *primals)
    of_largest = jax.jvp(lambda x: jnp.abs(x).max(), (difference,), (change,))[1]
    of_rms = (difference / jnp.where(rms > 0, rms, 1) * change).sum() / count
    return (largest, rms), (of_largest, of_rms)
