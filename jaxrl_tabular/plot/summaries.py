"""From a metric to what a figure shows of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from jaxrl_tabular import stats
from jaxrl_tabular.stats.samples import checked, resolution

Statistic = Callable[[xr.DataArray], xr.Dataset]


def summarised(values: Any, statistic: Statistic | None) -> tuple[xr.Dataset, str]:
    """The estimates, and a label for them. A run that is not finite would ruin a mean."""
    if isinstance(values, xr.Dataset) and "estimate" in values:
        return values, values.attrs.get("metric", "")
    values = checked(values)
    if statistic is None:
        spoiled = (
            np.isinf(values).any()
            or (values.isnull().any("seed") & values.notnull().any("seed")).any()
        )
        statistic = stats.median if spoiled else stats.mean
    when = (
        f" at step {int(values['step']):,}" if "step" in {*values.coords} - {*values.dims} else ""
    )
    name = getattr(statistic, "__name__", "statistic").replace("_", " ")
    return statistic(
        values
    ), f"{values.name or 'value'}{when} ({name} of {values.sizes['seed']:,} seeds)"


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
    return ", ".join(
        f"{'up to ' * int(x.min() < x.max())}{int(x.max())} {kind}"
        for kind, x in counts.items()
        if x.any()
    )
