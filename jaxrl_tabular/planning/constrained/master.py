"""The master problems: linear programs for the best mixture of the policies found so far."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_tabular.planning.constrained.pricing import Column

PRECISION = 1e-10  # Of each row's unit. HiGHS takes no finer tolerance.
_OPTIONS = {
    "presolve": False,
    "primal_feasibility_tolerance": PRECISION,
    "dual_feasibility_tolerance": PRECISION,
}
_WIDEST = 1e3  # A column whose entries are larger is scaled down, and so is a unit that proves so.


class Mixture(NamedTuple):
    weights: np.ndarray  # Of the columns that there were
    totals: np.ndarray  # These two are as in a `Column`.
    sizes: np.ndarray
    prices: np.ndarray  # [1 + C]. Only a column that is worth more at these can improve it.


def nearest(
    columns: Sequence[Column], limits: np.ndarray, sizes: np.ndarray, least: np.ndarray
) -> Mixture | None:
    """The mixture that exceeds a limit by the least share, or None if HiGHS fails.

    The `sizes` are a guess of its own, and the `least` stand in where those are 0.
    """
    return _in_own_units(_nearest, columns, limits, sizes, least)


def best(
    columns: Sequence[Column], limits: np.ndarray, sizes: np.ndarray, least: np.ndarray
) -> Mixture | None:
    """Likewise the one that earns most within them."""
    return _in_own_units(_best, columns, limits, sizes, least)


def units_of(sizes: np.ndarray, limits: np.ndarray, least: np.ndarray) -> np.ndarray:
    """[1 + C]: the scale of the reward and of each cost, for a mixture of these sizes."""
    units = sizes + np.append(0, abs(limits))
    return np.where(units > 0, units, least)


def _in_own_units(
    program: Callable[[np.ndarray], Any],
    columns: Sequence[Column],
    limits: np.ndarray,
    sizes: np.ndarray,
    least: np.ndarray,
) -> Mixture | None:
    """A policy that pays a huge penalty must not drown the differences among the others."""
    totals, all_sizes = np.array([x.totals for x in columns]), np.array([x.sizes for x in columns])
    units = units_of(sizes, limits, least)
    while True:
        if (solved := program((totals - np.append(0, limits)) / units)) is None:
            return None
        weights, prices = solved
        weights = weights / weights.sum()
        found = Mixture(weights, weights @ totals, weights @ all_sizes, prices / units)
        own = units_of(found.sizes, limits, least)
        if (units <= _WIDEST * own).all():
            return found
        units = np.minimum(units, own)


def _nearest(table: np.ndarray) -> Any:
    """After the weights comes the largest excess."""
    count, limits = len(table), table.shape[1] - 1
    shrinking = _shrinking(table[:, 1:])
    found = _minimised(
        np.append(np.zeros(count), 1),
        np.hstack([table[:, 1:].T * shrinking[None], -np.ones((limits, 1))]),
        np.append(shrinking, 0),
    )
    return found and (found[0][:count] * shrinking, np.append(0, found[1]))


def _best(table: np.ndarray) -> Any:
    shrinking = _shrinking(table)
    scaled = table.T * shrinking[None]
    found = _minimised(-scaled[0], scaled[1:], shrinking)
    if found is None:
        return None
    weights, prices = found[0] * shrinking, np.append(1, found[1])
    # A huge cost is ruled out by a price too small for HiGHS to tell from 0.
    for row in table[table[:, 1:].max(axis=1, initial=0) > _WIDEST]:
        dearest, gain = 1 + row[1:].argmax(), prices @ (row - weights @ table)
        prices[dearest] -= 2 * max(gain, 0) / row[dearest]
    return weights, prices


def _shrinking(table: np.ndarray) -> np.ndarray:
    return _WIDEST / abs(table).max(axis=1, initial=_WIDEST)


def _minimised(objective: np.ndarray, rows: np.ndarray, total: np.ndarray) -> Any:
    """Over x >= 0 with `rows @ x <= 0` and `total @ x == 1`: x and the rows' duals, or None."""
    from scipy.optimize import linprog  # It takes a third of a second to import.

    found = linprog(
        objective, rows, np.zeros(len(rows)), total[None], [1], method="highs-ds", options=_OPTIONS
    )
    if not found.success:
        return None
    return found.x.clip(min=0), found.ineqlin.marginals.clip(max=0)
