"""Where the runs of each setting lie."""

import numpy as np
import xarray as xr

from jaxrl_tabular.stats import intervals
from jaxrl_tabular.stats.recording import meaning_of
from jaxrl_tabular.stats.samples import Over, checked, pooled, ranked, summarised, unit_means


def mean(values: xr.DataArray, *, over: Over = "seed", confidence: float = 0.95) -> xr.Dataset:
    """The mean, with Student's interval. One run's NaN or infinity makes the mean so too.

    `over` names the random dimensions. With `["mdp", "seed"]` the interval counts the variation
    between MDPs too.

    Returns:
        `estimate`, `low` and `high`, and the counts `runs`, `diverged` and `minus_infinity`.
    """
    meaning = meaning_of(checked(values))
    values, units = pooled(values, over)
    found = intervals.student(unit_means(values.values, units), confidence)
    return summarised(values, meaning, **found)


def quantile(
    values: xr.DataArray,
    share: float,
    *,
    over: Over = "seed",
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> xr.Dataset:
    """The value below which `share` of the runs lie, with a bootstrap interval.

    A diverged run ranks as the worst. For a metric of your own, or after arithmetic, say which
    way that is.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"share must be between 0 and 1, not {share}")
    meaning = meaning_of(checked(values))
    values, units = pooled(values, over)
    below, weight = divmod(share * (values.shape[-1] - 1), 1)

    def of(ordered: np.ndarray, indices: np.ndarray) -> np.ndarray:
        low = ordered[..., indices[..., int(below)]]
        if not weight:
            return low
        high = ordered[..., indices[..., int(below) + 1]]
        with np.errstate(invalid="ignore"):
            return np.where(low == high, low, (1 - weight) * low + weight * high)

    found = intervals.of_ordered(of, ranked(values, meaning, higher_is_better), units, confidence)
    return summarised(values, meaning, **found)


def median(
    values: xr.DataArray,
    *,
    over: Over = "seed",
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> xr.Dataset:
    """`quantile` at one half."""
    return quantile(
        values, 0.5, over=over, confidence=confidence, higher_is_better=higher_is_better
    )


def interquartile_mean(
    values: xr.DataArray,
    *,
    over: Over = "seed",
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> xr.Dataset:
    """The mean of the middle half of the runs, ranked as by `quantile`, with its interval."""
    meaning = meaning_of(checked(values))
    values, units = pooled(values, over)
    count = values.shape[-1]

    def of(ordered: np.ndarray, indices: np.ndarray) -> np.ndarray:
        middle = indices[:, count // 4 : count - count // 4]
        finite, ends = (
            np.where(np.isfinite(ordered), ordered, 0),
            (ordered[..., middle[:, i]] for i in (0, -1)),
        )
        with np.errstate(invalid="ignore"):
            infinite = sum(np.where(np.isfinite(end), 0, end) for end in ends)
        if ordered.ndim == 1:
            return finite[middle].mean(axis=-1) + infinite
        return finite @ intervals.tallied(middle, count) + infinite

    found = intervals.of_ordered(of, ranked(values, meaning, higher_is_better), units, confidence)
    return summarised(values, meaning, **found)
