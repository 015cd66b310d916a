"""Which setting is better, and how sure that is."""

from collections.abc import Callable, Iterable

import numpy as np
import xarray as xr
from scipy import stats

from jaxrl_tabular.stats import intervals
from jaxrl_tabular.stats.location import mean
from jaxrl_tabular.stats.samples import (
    checked,
    direction,
    diverged,
    final,
    ranked,
    resolution,
    summarised,
)


def compare(
    first: xr.DataArray,
    second: xr.DataArray,
    *,
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> xr.Dataset:
    """`first` against `second`, paired on the seeds that they share.

    Returns:
        The mean of `first - second` as `estimate`, with `low`, `high` and a two-sided `p_value` by
        Student's paired test. `probability_of_improvement` is the share of seeds on which `first`
        is better, counting a tie as half; it has `probability_low` and `probability_high`, by
        Wilson. A pair counts as `diverged`, or as `minus_infinity`, if either of its runs does.
    """
    first, second = checked(first), checked(second)
    shared = np.intersect1d(first["seed"], second["seed"])
    if not len(shared):
        raise ValueError("the two have no seed in common, so they cannot be paired")
    try:
        aligned = xr.align(first.sel(seed=shared), second.sel(seed=shared), join="exact")
    except ValueError as error:
        raise ValueError(f"the two differ in more than their seeds: {error}") from None
    first, second = map(checked, xr.broadcast(*aligned))
    second, sign = second.transpose(*first.dims), direction(first, higher_is_better)

    with np.errstate(invalid="ignore", divide="ignore"):
        margin = np.maximum(resolution(first).values, resolution(second).values)
        tied = np.abs(first.values - second.values) <= margin
        differences = np.where(tied, 0, first.values - second.values)
        found, p_value = intervals.student(differences, confidence), np.nan * differences[..., 0]
        if len(shared) > 1:
            spread = differences.std(axis=-1, ddof=1) / np.sqrt(len(shared))
            t = np.where(found["estimate"] == 0, 0, found["estimate"] / spread)
            p_value = 2 * stats.t.sf(np.abs(t), len(shared) - 1)
    ours, theirs = (np.where(tied, 0, sign * ranked(x, sign > 0)) for x in (first, second))
    wins = np.where(
        np.isnan(ours) | np.isnan(theirs), np.nan, (ours > theirs) + (ours == theirs) / 2
    )
    low, high = intervals.wilson(share := wins.mean(axis=-1), len(shared), confidence)

    common = [
        name for name, x in first.coords.items() if x.variable.equals(second.coords.get(name))
    ]
    pairs = first.copy(data=np.fmin(first.values, second.values))
    pairs = pairs.drop_vars(set(first.coords) - set(common)).assign_coords(
        diverged=(first.dims, diverged(first) | diverged(second))
    )
    chances = {
        "probability_of_improvement": share,
        "probability_low": low,
        "probability_high": high,
    }
    return summarised(pairs, **found, p_value=p_value, **chances)


def best_setting(
    values: xr.DataArray,
    over: str | Iterable[str] | None = None,
    *,
    statistic: Callable[..., xr.Dataset] = mean,
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> xr.Dataset:
    """Choose on the first half of the seeds, and score on the others, so that luck is not skill.

    Args:
        values: A metric, of which the last step counts.
        over: The axes to choose along; by default all. The others each get their own choice.
        statistic: `mean`, `median` or `interquartile_mean`.
        confidence: Of the interval.
        higher_is_better: For a metric of your own.

    Returns:
        The statistic of the held-out seeds, with the chosen labels as coordinates, and
        `when_chosen`, which is the flattering value that it had on the first half.
    """
    values = final(checked(values))
    axes = list(values.dims[:-1] if over is None else [over] if isinstance(over, str) else over)
    if not axes or not set(axes) <= set(values.dims[:-1]):
        raise ValueError(f"over must name some of the axes {values.dims[:-1]}, not {axes}")
    if (count := values.sizes["seed"]) < 2:
        raise ValueError("choosing on some seeds and scoring on others takes at least two")
    sign = direction(values, higher_is_better)
    options = {} if statistic is mean else {"higher_is_better": sign > 0}
    tried = statistic(values.isel(seed=slice(count // 2)), **options)

    # Among estimates that are all infinitely bad, the fewest failures win.
    failures = tried["diverged"] + tried["minus_infinity"]
    merit = (sign * tried["estimate"]).fillna(-np.inf)
    choice = failures.where(merit == merit.max(axes), np.inf).argmin(axes)
    held_out = checked(values.isel(choice).isel(seed=slice(count // 2, None)))
    found = statistic(held_out, confidence=confidence, **options)
    return found.assign(when_chosen=tried["estimate"].isel(choice).variable)
