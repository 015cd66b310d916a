"""One table of a sweep's outcome."""

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_tabular.stats.location import mean, median
from jaxrl_tabular.stats.recording import resolved
from jaxrl_tabular.stats.samples import NOT_LABELS, Over, checked, final, pooled, stopping_steps


def summary(
    values: xr.DataArray,
    *,
    over: Over = "seed",
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
) -> pd.DataFrame:
    """A row for each setting, at the last step: its labels, mean, median, intervals and counts."""
    values = final(resolved(checked(values)))
    table = mean(values, over=over, confidence=confidence)
    middle = median(values, over=over, confidence=confidence, higher_is_better=higher_is_better)
    columns: dict[str, xr.DataArray] = {}
    for name, statistic in ("mean", table), ("median", middle):
        columns |= {name: statistic["estimate"], f"{name}_low": statistic["low"]}
        columns[f"{name}_high"] = statistic["high"]
    columns |= {
        name: table[name]
        for name in ("runs", "diverged", "capped", "unstopped", "minus_infinity")
        if name in table.data_vars
    }
    if (stops := stopping_steps(pooled(values, over)[0])) is not None:
        columns["median_stopped_at"] = table["runs"].copy(data=np.median(stops, axis=-1))
    labels = {str(name): x for name, x in table.coords.items() if x.dims and name not in NOT_LABELS}
    if clash := set(labels) & set(columns):
        raise ValueError(f"the axis {clash.pop()!r} has the name of a column; rename it")
    ordered = {name: labels[name] for name in map(str, table["runs"].dims) if name in labels}
    sizes = table["runs"].sizes
    return pd.DataFrame(
        {
            name: x.variable.set_dims(sizes).values.ravel()
            for name, x in (ordered | labels | columns).items()
        }
    )
