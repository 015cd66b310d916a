"""Writing a file so that it is whole or not there, and reading one only if it is whole."""

import contextlib
import errno
import functools
import io
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.lib.format as npy

from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.parsing import undisturbed

# One flipped bit in a zip file's directory can ask for a password, or for a place before its start.
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError
_ENTRY_COUNT_FROM_END = -12


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, sync_name: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is on the disk.

    Without `sync_name`, a power cut may bring the earlier file back until `sync_folder` is called.
    """
    path = Path(path).resolve()
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    if sync_name:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Put the names of its files on the disk, where the system lets a folder be opened for that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):
            raise type(error)(error.errno, error.strerror, str(folder)) from None


def write_npz(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """As `np.savez` does, which takes three times as long for each of many small arrays."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            entry, header = zipfile.ZipInfo(f"{name}.npy"), _npy_header(array.shape, array.dtype)
            entry.file_size = len(header) + array.nbytes
            with archive.open(entry, "w") as content:
                content.write(header)
                content.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


@functools.lru_cache(256)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    described = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header := io.BytesIO(), described)
    return header.getvalue()


class Npz(np.lib.npyio.NpzFile):
    """An open .npz file, which holds no pickle, and may be read while other threads read theirs."""

    def __getitem__(self, name: str) -> Any:
        with undisturbed():
            return super().__getitem__(name)


@contextlib.contextmanager
def checked_npz(path: str | os.PathLike[str], *, copies: int = 1) -> Iterator[Npz]:
    """An open .npz file that has all its arrays, each with the right checksum.

    Raises:
        ValueError: If it is damaged.
        MemoryError: If so many `copies` of its arrays would not fit.
    """
    with open(path, "rb") as file:
        try:
            archive: Any = Npz(file)
            require_memory(copies * sum(x.file_size for x in archive.zip.infolist()), str(path))
            # NumPy stops at the length that a header gives, and so may never reach the checksum.
            if name := archive.zip.testzip():
                raise ValueError(f"{name} fails its checksum")
            file.seek(_ENTRY_COUNT_FROM_END, os.SEEK_END)
            if int.from_bytes(file.read(2), "little") != len(archive.files):
                raise ValueError("some of its arrays are missing")
            with archive:
                yield archive
        except (*_ZIP_ERRORS, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise ValueError(str(error) or "it ends too soon") from None
