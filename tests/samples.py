"""Made-up results."""

import numpy as np
import xarray as xr


def metric(values, name="policy_value", dims=("setting", "seed", "step"), diverged=None, **labels):
    values = np.asarray(values)
    dims = ("seed",) if values.ndim == 1 else dims[: values.ndim]
    coords = {dim: labels.get(dim, np.arange(n)) for dim, n in zip(dims, values.shape, strict=True)}
    if diverged is not None:
        coords["diverged"] = dims[: np.ndim(diverged)], np.array(diverged, bool)
    return xr.DataArray(values, coords, dims, name)
