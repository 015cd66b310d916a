"""Results as netCDF files, which plain xarray opens."""

import json
import os
from typing import TYPE_CHECKING

import numpy as np

from jaxrl_tabular.files import replacing
from jaxrl_tabular.records.recipe import VERSION_NAME, require_format

if TYPE_CHECKING:
    import xarray

_JSON = "jaxrl_tabular_json"  # Marks a coordinate whose mixed labels are each stored as JSON


def save_results(results: "xarray.Dataset", path: str | os.PathLike[str]) -> None:
    """Write a sweep's result to `path`. A file already there is replaced only on success."""
    import xarray

    if not isinstance(results, xarray.Dataset) or VERSION_NAME not in results.attrs:
        raise TypeError("expected the dataset that sweep returns, with its attributes")
    stored = results.drop_encoding()
    for name, labels in results.coords.items():
        if labels.dtype == object and not all(isinstance(x, str) for x in labels.values.flat):
            text = np.reshape([json.dumps(x) for x in labels.values.flat], labels.shape)
            stored = stored.assign_coords({name: (labels.dims, text, {**labels.attrs, _JSON: 1})})
    checked = {name: {"fletcher32": True} for name, array in stored.items() if array.ndim}
    # In memory first, since HDF5 does not recover from a write that fails.
    content = stored.to_netcdf(engine="h5netcdf", encoding=checked)
    with replacing(path) as file:
        file.write(content)


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read all of a file that `save_results` wrote."""
    import xarray

    with open(path, "rb") as file:
        try:
            results = xarray.load_dataset(file, engine="h5netcdf").drop_encoding()
            version = results.attrs[VERSION_NAME]
        except (OSError, KeyError, ValueError) as error:
            raise ValueError(f"{path} is not a sweep's result, or is damaged: {error}") from None
    require_format(version, path)
    for name, labels in results.coords.items():
        if labels.attrs.pop(_JSON, False):
            values = np.fromiter(map(json.loads, labels.values.flat), object).reshape(labels.shape)
            results = results.assign_coords({name: (labels.dims, values, labels.attrs)})
    return results
