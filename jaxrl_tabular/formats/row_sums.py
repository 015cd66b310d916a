"""Rows of probabilities that do not sum to 1: `normalise=True`, and the error that offers it.

A row with no positive and finite sum stays as it is, and a negative entry stays negative. So the
model's validation still refuses such a row, unless it is never used.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, namespace

_WRONG_SUM = re.compile(r"the probabilities of state .* sum to (\S+), not 1", re.DOTALL)


def _divisors(totals: Any) -> Any:
    return namespace(totals).where((totals > 0) & (totals < np.inf), totals, 1)


def normalised(rows: Any) -> Any:
    """Along the last axis of an array, which may be traced."""
    rows = rows.astype(float_type() if checks.is_traced(rows) else np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        return rows / _divisors(rows.sum(axis=-1, keepdims=True))


def normalised_sparse(matrix: Any) -> Any:
    """Of a matrix of compressed rows."""
    matrix = matrix.astype(np.float64, copy=True)
    with np.errstate(invalid="ignore", over="ignore"):
        matrix.data /= np.repeat(_divisors(matrix.sum(axis=1)), np.diff(matrix.indptr))
    return matrix


@contextlib.contextmanager
def naming_remedies() -> Iterator[None]:
    """Validation serves every importer, so it cannot know their options."""
    try:
        yield
    except ValueError as error:
        if not (found := _WRONG_SUM.fullmatch(str(error))):
            raise
        if 0 < float(found[1]) < np.inf:
            remedy = "if the axes of P are right, normalise=True divides each row by its sum"
        else:
            remedy = (
                "normalise=True cannot mend that; if the row is not meant to be used, give the "
                "action a reward of -inf, or make the state terminal"
            )
        raise ValueError(f"{error}; {remedy}") from None
