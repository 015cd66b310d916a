"""Any number of arrays as one argument of a routine, which a plain call does not copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_tabular.compiler.routines import checked
from jaxrl_tabular.compiler.routines.blocks import PAGE, Blocks
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.jax_internals import outside_any_trace


class _Lowest(np.ndarray):
    """The array with the lowest address, which keeps the others alive."""

    others: list[np.ndarray]


def blocks_of(arrays: Sequence[Any], which: Any) -> Blocks:
    """Block i is `arrays[which[i]]`. They have one dtype, and none is empty."""
    numbers: Any
    if len(arrays) == 1:
        numbers, starts = arrays[0], np.zeros(1, np.int64)
    elif outside_any_trace() and not checked.is_on():
        own = [np.asarray(x, order="C") for x in arrays]
        addresses = np.array([x.ctypes.data for x in own])
        numbers = own[addresses.argmin()].view(_Lowest)
        numbers.others, starts = own, (addresses - addresses.min()) // numbers.itemsize
    else:  # XLA may move its buffers, and a checked index must stay within one array.
        xp = checks.namespace_for(arrays)
        numbers = xp.concatenate([xp.ravel(x) for x in arrays])
        starts = np.cumsum([0, *(x.size for x in arrays[:-1])])
    pages, places = np.divmod(starts[np.asarray(which)], PAGE)
    return Blocks(numbers=numbers, pages=pages.astype(np.int32), places=places.astype(np.int32))
