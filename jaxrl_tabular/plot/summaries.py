"""From a metric to what a figure shows of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

import jaxrl_tabular.stats as stats
from jaxrl_tabular.stats.meanings import Meaning
from jaxrl_tabular.stats.recording import meaning_of, resolved, was_recorded
from jaxrl_tabular.stats.samples import Over, checked, final, names_of, resolution, time_axis

Statistic = Callable[..., xr.Dataset]


def summarised(
    values: Any,
    statistic: Statistic | None,
    over: Over,
    higher_is_better: bool | None,
    *,
    at_the_end: bool = False,
) -> tuple[xr.Dataset, Meaning]:
    """The estimates, and their meaning with its label for the figure.

    By default they are means, unless a run that is not finite would ruin those.
    """
    if isinstance(values, xr.Dataset) and "estimate" in values:
        meaning = meaning_of(values["estimate"])
        if not was_recorded(values["estimate"]):
            meaning = Meaning(values.attrs.get("metric"))
        shown = final(values) if at_the_end else values
        return shown, replace(meaning, label=meaning.label or "value")
    values = resolved(checked(values, *(names := names_of(over))))
    values = final(values) if at_the_end else values
    if statistic is None:
        partly_missing = values.isnull().any(names) & values.notnull().any(names)
        statistic = stats.median if np.isinf(values).any() or partly_missing.any() else stats.mean
    axis = time_axis(values)
    when = f" at {axis} {int(values[axis]):,}" if axis in {*values.coords} - {*values.dims} else ""
    name = getattr(statistic, "__name__", "statistic").replace("_", " ")
    runs = " x ".join(f"{values.sizes[x]:,} {x}s" for x in names)
    options: dict[str, Any] = {} if over == "seed" else {"over": over}
    if higher_is_better is not None and statistic is not stats.mean:
        options["higher_is_better"] = higher_is_better
    found = statistic(values, **options)
    label = f"{meaning_of(values).label or 'value'}{when} ({name} of {runs})"
    return found, replace(meaning_of(found["estimate"]), label=label)


def shown_range(
    summary: xr.Dataset, meaning: Meaning, low: float, high: float
) -> tuple[float, float]:
    """Widened, if need be, so that rounding does not look like an effect."""
    least = 100 * float(resolution(summary["estimate"], meaning).max())
    margin = max(least - (high - low), 0) / 2
    return low - margin, high + margin


def require_axis(summary: xr.Dataset, name: str) -> None:
    if name not in summary.dims:
        raise ValueError(f"there is no axis {name!r}; there are {list(summary['estimate'].dims)}")


def failures(summary: xr.Dataset) -> str:
    """In words, the most runs that failed at any one place."""
    counts = {"diverged": summary["diverged"], "at -inf": summary["minus_infinity"]}
    counts |= {name: summary[name] for name in ("capped", "unstopped") if name in summary.data_vars}
    return ", ".join(
        f"{'up to ' * int(x.min() < x.max())}{int(x.max())} {kind}"
        for kind, x in counts.items()
        if x.any()
    )
