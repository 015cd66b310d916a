"""What a model from afterstates was given, where its storage no longer shows that."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np


class Table(NamedTuple):
    """An [S, A] argument, without a copy of it."""

    stored: Any
    dtype: np.dtype
    strays: np.ndarray | None = None  # The afterstates out of range, which are stored as -1

    @classmethod
    def of_afterstates(cls, stored: Any, given: Any) -> Self:
        seen = np.asarray(stored)
        return cls(stored, given.dtype, np.asarray(given)[seen < 0] if seen.min() < 0 else None)

    def array(self) -> np.ndarray:
        array = np.array(self.stored).astype(self.dtype, copy=False)
        if self.strays is not None:
            array[np.asarray(self.stored) < 0] = self.strays
        return array


class Built(NamedTuple):
    """The arguments of `from_afterstates`."""

    afterstate: Table | Callable[..., Any]
    reward: Table | Callable[..., Any]


class Replaced(NamedTuple):
    """After `replace` with `reward` or `legal`."""

    reward: Any  # Also of the illegal actions, for which the storage has -inf
