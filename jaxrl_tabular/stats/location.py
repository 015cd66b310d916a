"""Where the runs of each setting lie. Each statistic is taken over `seed`."""

import numpy as np
import xarray as xr

from jaxrl_tabular.stats import intervals
from jaxrl_tabular.stats.samples import checked, ranked, summarised


def mean(values: xr.DataArray, *, confidence: float = 0.95) -> xr.Dataset:
    """The mean, with Student's interval. One run's NaN or infinity makes the mean so too.

    Returns:
        `estimate`, `low` and `high`, and the counts `runs`, `diverged` and `minus_infinity`.
    """
    values = checked(values)
    return summarised(values, **intervals.student(values.values, confidence))


def quantile(
    values: xr.DataArray,
    share: float,
    *,
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> xr.Dataset:
    """The value below which `share` of the runs lie, with a bootstrap interval.

    A diverged run ranks as the worst. For a metric of your own, say which way that is.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"share must be between 0 and 1, not {share}")
    values = checked(values)
    ordered, count = np.sort(ranked(values, higher_is_better)), values.shape[-1]
    below, weight = divmod(share * (count - 1), 1)

    def of(indices: np.ndarray) -> np.ndarray:
        low = ordered[..., indices[..., int(below)]]
        if not weight:
            return low
        high = ordered[..., indices[..., int(below) + 1]]
        with np.errstate(invalid="ignore"):
            return np.where(low == high, low, (1 - weight) * low + weight * high)

    estimate = np.where(np.isnan(ordered[..., -1]), np.nan, of(np.arange(count)))
    found = intervals.percentiles(estimate, of(intervals.resampled(count)), count, confidence)
    return summarised(values, **found)


def median(
    values: xr.DataArray, *, confidence: float = 0.95, higher_is_better: bool | None = None
) -> xr.Dataset:
    """`quantile` at one half."""
    return quantile(values, 0.5, confidence=confidence, higher_is_better=higher_is_better)


def interquartile_mean(
    values: xr.DataArray, *, confidence: float = 0.95, higher_is_better: bool | None = None
) -> xr.Dataset:
    """The mean of the middle half of the runs, ranked as by `quantile`, with its interval."""
    values = checked(values)
    ordered, count = np.sort(ranked(values, higher_is_better)), values.shape[-1]
    finite = np.where(np.isfinite(ordered), ordered, 0)

    def of(indices: np.ndarray) -> np.ndarray:
        middle = indices[:, count // 4 : count - count // 4]
        ends = (ordered[..., middle[:, i]] for i in (0, -1))
        with np.errstate(invalid="ignore"):
            infinite = sum(np.where(np.isfinite(end), 0, end) for end in ends)
        return finite @ intervals.tallied(middle, count) + infinite

    estimate = np.where(np.isnan(ordered[..., -1]), np.nan, of(np.arange(count)[None])[..., 0])
    found = intervals.percentiles(estimate, of(intervals.resampled(count)), count, confidence)
    return summarised(values, **found)
