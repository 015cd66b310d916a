"""From a metric to what a figure shows of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from jaxrl_tabular import stats
from jaxrl_tabular.stats.samples import Over, checked, names_of, resolution, time_axis

Statistic = Callable[..., xr.Dataset]


def summarised(values: Any, statistic: Statistic | None, over: Over) -> tuple[xr.Dataset, str]:
    """The estimates, and a label for them. A run that is not finite would ruin a mean."""
    if isinstance(values, xr.Dataset) and "estimate" in values:
        return values, values.attrs.get("metric", "")
    values = checked(values, *(names := names_of(over)))
    if statistic is None:
        partly_missing = values.isnull().any(names) & values.notnull().any(names)
        statistic = stats.median if np.isinf(values).any() or partly_missing.any() else stats.mean
    axis = time_axis(values)
    when = f" at {axis} {int(values[axis]):,}" if axis in {*values.coords} - {*values.dims} else ""
    name = getattr(statistic, "__name__", "statistic").replace("_", " ")
    runs = " x ".join(f"{values.sizes[x]:,} {x}s" for x in names)
    found = statistic(values) if over == "seed" else statistic(values, over=over)
    return found, f"{values.name or 'value'}{when} ({name} of {runs})"


def shown_range(summary: xr.Dataset, low: float, high: float) -> tuple[float, float]:
    """Widened, if need be, so that rounding does not look like an effect."""
    least = 100 * float(resolution(summary["estimate"], summary.attrs.get("metric")).max())
    margin = max(least - (high - low), 0) / 2
    return low - margin, high + margin


def require_axis(summary: xr.Dataset, name: str) -> None:
    if name not in summary.dims:
        raise ValueError(f"there is no axis {name!r}; there are {list(summary['estimate'].dims)}")


def failures(summary: xr.Dataset) -> str:
    """In words, the most runs that failed at any one place."""
    counts = {"diverged": summary["diverged"], "at -inf": summary["minus_infinity"]}
    counts |= {name: summary[name] for name in ["capped"] if name in summary.data_vars}
    return ", ".join(
        f"{'up to ' * int(x.min() < x.max())}{int(x.max())} {kind}"
        for kind, x in counts.items()
        if x.any()
    )
