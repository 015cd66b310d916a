"""Confidence intervals over the last axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # It loads `scipy.stats`, which is slow and of no use to a sweep, at first use.

from jaxrl_tabular.stats.samples import checked_confidence

RESAMPLES = 2000


def student(samples: np.ndarray, confidence: float) -> dict[str, np.ndarray]:
    count, half = samples.shape[-1], np.nan
    with np.errstate(invalid="ignore"):
        estimate = samples.mean(axis=-1)
        quantile = scipy.stats.t.ppf((1 + checked_confidence(confidence)) / 2, count - 1)
        if count > 1:
            half = quantile * samples.std(axis=-1, ddof=1) / np.sqrt(count)
        return {"estimate": estimate, "low": estimate - half, "high": estimate + half}


def resampled(count: int) -> np.ndarray:
    """[RESAMPLES, count] sorted indices. They are always the same, so a figure is too."""
    return np.sort(np.random.default_rng(0).integers(count, size=(RESAMPLES, count)), axis=1)


def tallied(indices: np.ndarray, count: int) -> np.ndarray:
    """[count, rows]: each index's share of each row, so that one product gives all their means."""
    return np.stack([np.bincount(row, minlength=count) / len(row) for row in indices], axis=1)


def of_ordered(
    statistic: Callable[[np.ndarray, np.ndarray], np.ndarray],
    samples: np.ndarray,
    units: int,
    confidence: float,
) -> dict[str, np.ndarray]:
    """`statistic(sorted samples, rows of sorted indices)`, with a bootstrap of whole units."""
    ordered, count, chosen = np.sort(samples), samples.shape[-1], resampled(units)
    estimate = np.where(
        np.isnan(ordered[..., -1]), np.nan, statistic(ordered, np.arange(count)[None])[..., 0]
    )
    if units == count:
        return percentiles(estimate, statistic(ordered, chosen), units, confidence)
    times = np.rint(units * tallied(chosen, units).T).astype(int)
    ranks = np.tile(np.arange(count, dtype=np.int32), RESAMPLES)
    replicates = np.empty((*estimate.shape, RESAMPLES))
    for place in np.ndindex(estimate.shape):  # Each ranks its units' runs in another order.
        unit_of_rank = np.argsort(samples[place]) // (count // units)
        indices = np.repeat(ranks, times[:, unit_of_rank].ravel()).reshape(RESAMPLES, count)
        replicates[place] = statistic(ordered[place], indices)
    return percentiles(estimate, replicates, units, confidence)


def percentiles(
    estimate: np.ndarray, replicates: np.ndarray, count: int, confidence: float
) -> dict[str, np.ndarray]:
    """Hesterberg's expanded percentile interval. The plain one is too narrow for few seeds."""
    tail = (1 - checked_confidence(confidence)) / 2
    if count < 2:
        return {"estimate": estimate, "low": estimate * np.nan, "high": estimate * np.nan}
    tail = scipy.stats.norm.cdf(np.sqrt(count / (count - 1)) * scipy.stats.t.ppf(tail, count - 1))
    ordered, rank = np.sort(replicates, axis=-1), int(tail * RESAMPLES)
    unknown = np.isnan(estimate) | np.isnan(ordered[..., -1])
    low, high = (np.where(unknown, np.nan, ordered[..., i]) for i in (rank, -1 - rank))
    return {"estimate": estimate, "low": low, "high": high}


def wilson(share: np.ndarray, count: Any, confidence: float) -> tuple[np.ndarray, np.ndarray]:
    z = scipy.stats.norm.ppf((1 + confidence) / 2)
    centre, half = (
        share + z * z / (2 * count),
        z * np.sqrt((share * (1 - share) + z * z / (4 * count)) / count),
    )
    return (centre - half) / (1 + z * z / count), (centre + half) / (1 + z * z / count)
