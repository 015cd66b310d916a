"""Results as netCDF files, which plain xarray opens.

HDF5 has no checksum on most of what describes the data, and can hang on a damaged file. So a digest
of the whole follows the end that HDF5 knows of, where other readers ignore it.
"""

import hashlib
import io
import json
import os
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_tabular.core.files import replacing
from jaxrl_tabular.records.recipe import VERSION_NAME, require_format

if TYPE_CHECKING:
    import xarray

_JSON = "jaxrl_tabular_json"  # Marks a variable whose mixed entries are each stored as JSON
_DIGEST_MARK = b"jaxrl_tabular sha256 "
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_END_ADDRESS = {0: 40, 1: 44, 2: 28, 3: 28}  # Where each version of HDF5's superblock has it


def _trailer(content: Any) -> bytes:
    return _DIGEST_MARK + hashlib.sha256(content).digest()


def _objects(results: "xarray.Dataset") -> list[tuple[Hashable, "xarray.Variable"]]:
    """The variables that hold objects, pandas' categories, or strings of any length."""
    return [(name, x) for name, x in results.variables.items() if x.dtype.kind in "OT"]


def _encoded(name: Hashable, variable: "xarray.Variable") -> tuple[Any, ...]:
    entries = np.asarray(variable.values, object)
    if all(isinstance(x, str) for x in entries.flat):
        return variable.dims, entries, variable.attrs

    def plain(entry: Any) -> Any:
        if isinstance(entry, np.bool_ | np.integer | np.floating):
            return entry.item()
        raise TypeError(f"{name!r} holds {entry!r}, which is not text, a number or None")

    text = np.reshape([json.dumps(x, default=plain) for x in entries.flat], entries.shape)
    return variable.dims, text, {**variable.attrs, _JSON: 1}


def _decoded(variable: "xarray.Variable") -> tuple[Any, ...]:
    entries = np.fromiter(map(json.loads, variable.values.flat), object).reshape(variable.shape)
    return variable.dims, entries, {key: x for key, x in variable.attrs.items() if key != _JSON}


def _with_variables(results: "xarray.Dataset", new: dict[Hashable, Any]) -> "xarray.Dataset":
    coordinates = {name: x for name, x in new.items() if name in results.coords}
    others = {name: x for name, x in new.items() if name not in results.coords}
    return results.assign_coords(coordinates).assign(others)


def save_results(results: "xarray.Dataset", path: str | os.PathLike[str]) -> None:
    """Write a sweep's result to `path`. A file already there is replaced only on success."""
    import xarray

    if not isinstance(results, xarray.Dataset) or VERSION_NAME not in results.attrs:
        raise TypeError("expected the dataset that sweep returns, with its attributes")
    for name, index in results.indexes.items():
        if index.nlevels > 1:
            raise TypeError(f"{name!r} is stacked, which netCDF cannot hold; unstack it first")
    stored = results.drop_encoding()
    stored = _with_variables(stored, {name: _encoded(name, x) for name, x in _objects(stored)})
    # HDF5 has no checksum for text, which it keeps apart. The digest covers that too.
    checked = {
        name: {"fletcher32": True}
        for name, array in stored.items()
        if array.ndim and array.dtype.kind in "biufc"
    }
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
    marked = {name: x for name, x in results.variables.items() if _JSON in x.attrs}
    return _with_variables(results, {name: _decoded(x) for name, x in marked.items()})
