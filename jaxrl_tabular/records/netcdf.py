"""Results as netCDF files, which plain xarray opens.

HDF5 has no checksum on most of what describes the data, and can hang on a damaged file. So a digest
of the whole follows the end that HDF5 knows of, where other readers ignore it.
"""

import hashlib
import io
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_tabular.core.files import replacing
from jaxrl_tabular.records.recipe import VERSION_NAME, require_format

if TYPE_CHECKING:
    import xarray

_JSON = "jaxrl_tabular_json"  # Marks a coordinate whose mixed labels are each stored as JSON
_DIGEST_MARK = b"jaxrl_tabular sha256 "
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_END_ADDRESS = {0: 40, 1: 44, 2: 28, 3: 28}  # Where each version of HDF5's superblock has it


def _trailer(content: Any) -> bytes:
    return _DIGEST_MARK + hashlib.sha256(content).digest()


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
        file.write(_trailer(content))


def _require_sound(content: bytes) -> None:
    """Without a digest it must end where HDF5 does, so a damaged digest cannot pass for none."""
    if not content.startswith(_HDF5_SIGNATURE):
        raise ValueError("it does not begin as a netCDF-4 file does")
    length = len(_trailer(b""))
    if content[-length:].startswith(_DIGEST_MARK):
        sound = content.endswith(_trailer(memoryview(content)[:-length]))
    else:
        place = _END_ADDRESS.get(int.from_bytes(content[8:9], "little"), len(content))
        sound = int.from_bytes(content[place : place + 8], "little") == len(content)
    if not sound:
        raise ValueError("it is cut short, or fails its checksum")


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read all of a file that `save_results` wrote.

    Raises:
        ValueError: If any byte of it is damaged.
    """
    import xarray

    content = Path(path).read_bytes()
    try:
        _require_sound(content)
        results = xarray.load_dataset(io.BytesIO(content), engine="h5netcdf").drop_encoding()
        version = results.attrs[VERSION_NAME]
    except (OSError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a sweep's result, or is damaged: {error}") from None
    require_format(version, path)
    for name, labels in results.coords.items():
        if labels.attrs.pop(_JSON, False):
            values = np.fromiter(map(json.loads, labels.values.flat), object).reshape(labels.shape)
            results = results.assign_coords({name: (labels.dims, values, labels.attrs)})
    return results
