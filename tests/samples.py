"""Made-up results."""

import numpy as np
import xarray as xr

from jaxrl_tabular.stats.recording import record
from jaxrl_tabular.sweeps.provenance import meaning_of_metric


def recorded(values):
    """As if a sweep had recorded these numbers under their name."""
    values = values.copy()
    record(values, {values.name: meaning_of_metric(values.name, is_built_in=True)})
    return values


def metric(values, name="policy_value", dims=("setting", "seed", "step"), diverged=None, **labels):
    values = np.asarray(values)
    dims = ("seed",) if values.ndim == 1 else dims[: values.ndim]
    coords = {dim: labels.get(dim, np.arange(n)) for dim, n in zip(dims, values.shape, strict=True)}
    if diverged is not None:
        coords["diverged"] = dims[: np.ndim(diverged)], np.array(diverged, bool)
    return recorded(xr.DataArray(values, coords, dims, name))
