"""A metric's values as samples over seeds, and the dataset that a statistic of them becomes."""

from typing import Any

import numpy as np
import xarray as xr

# The coordinates that describe a setting, and do not name it
NOT_LABELS = "target", "optimal_value", "policy_value_tolerance"
_HIGHER_IS_BETTER = {
    "policy_value": True,
    "reward": True,
    "value_error": False,
    "rms_error": False,
    "regret": False,
}


def checked(values: Any, *dimensions: str) -> xr.DataArray:
    """In float64, with the seeds last."""
    if not isinstance(values, xr.DataArray):
        raise TypeError(
            'expected one metric of a sweep, such as results["policy_value"], '
            f"not a {type(values).__name__}"
        )
    for dimension in ("seed", *dimensions):
        if not values.sizes.get(dimension):
            raise ValueError(f"this needs the dimension {dimension!r}, but has {values.dims}")
    return values.transpose(..., "seed").astype(float, copy=False)


def checked_confidence(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, as 0.95 is, not {confidence}")
    return confidence


def final(values: xr.DataArray) -> xr.DataArray:
    return values.isel(step=-1) if "step" in values.dims else values


def resolution(values: xr.DataArray, metric: Any = None) -> Any:
    """The difference that `policy_value`'s own tolerance can make, and which is therefore none."""
    if (metric or values.name) != "policy_value":
        return xr.zeros_like(values)
    # The tolerance is never below the first, which is all that some results have.
    tolerance = np.fmax(
        1e-4 * abs(values.coords.get("optimal_value", np.nan)),
        values.coords.get("policy_value_tolerance", np.nan),
    )
    size = tolerance + 1e-6 * abs(values)
    return size.where(np.isfinite(size), 0).transpose(*values.dims)


def direction(values: xr.DataArray, higher_is_better: bool | None) -> int:
    """1 if higher is better, and otherwise -1."""
    higher = (
        _HIGHER_IS_BETTER.get(str(values.name)) if higher_is_better is None else higher_is_better
    )
    if higher is None:
        raise ValueError(f"say whether more {values.name or 'of it'} is better: higher_is_better=")
    return 1 if higher else -1


def ranked(values: xr.DataArray, higher_is_better: bool | None) -> np.ndarray:
    """With a diverged run's NaN as the worst value. It stays NaN where no run has a value."""
    missing = np.isnan(array := values.values)
    if "diverged" in values.coords:  # Where none has diverged, the metric does not apply.
        missing &= _flags(values).any(axis=-1, keepdims=True)
    if not missing.any():
        return array
    return np.where(missing, -direction(values, higher_is_better) * np.inf, array)


def _flags(values: xr.DataArray) -> np.ndarray:
    return values.coords["diverged"].variable.set_dims(values.sizes).values


def diverged(values: xr.DataArray) -> np.ndarray:
    return _flags(values) if "diverged" in values.coords else np.isnan(values.values)


def summarised(values: xr.DataArray, **statistics: Any) -> xr.Dataset:
    """The `statistics`, which have one entry for each sample, beside the counts of its runs."""
    lost = diverged(values)
    counts = {
        "runs": np.full(values.shape[:-1], values.shape[-1]),
        "diverged": lost.sum(axis=-1),
        "minus_infinity": ((values.values == -np.inf) & ~lost).sum(axis=-1),
    }
    coordinates = {
        name: x.variable
        for name, x in values.coords.items()
        if "seed" not in x.dims and name not in (*statistics, *counts)
    }
    variables = {name: (values.dims[:-1], x) for name, x in (statistics | counts).items()}
    return xr.Dataset(variables, coordinates, {"metric": str(values.name or "")})
