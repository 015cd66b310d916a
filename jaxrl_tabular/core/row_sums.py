"""The one test of whether probabilities sum to 1. It serves routines, NumPy and JAX alike."""

from typing import Any

_TOLERANCE = 2e-6  # Times the root of the number of terms. Six typed digits pass.


def sums_to_one(total: Any, terms: int) -> Any:
    return (total - 1) * (total - 1) <= _TOLERANCE * _TOLERANCE * terms
