"""A folder of compiled code that all of a user's processes share.

What is in it gets run, so it is used only if nobody else can write to it. Each entry is one file,
which appears whole and ends with its digest. Whatever goes wrong, the entry counts as missing.
"""

import contextlib
import os
import stat
from pathlib import Path

import platformdirs

from jaxrl_tabular.core.hashing import digest

VARIABLE = "JAXRL_TABULAR_CACHE"
MOST_BYTES = 2**29
_SUFFIX, _DIGEST_LENGTH = ".jaxrl", len(digest(""))
_written_since_trim = MOST_BYTES  # So a process trims at its first write


def folder() -> Path | None:
    setting = os.environ.get(VARIABLE)
    if setting and setting.lower() == "off":
        return None
    try:
        path = Path(setting).expanduser() if setting else _users_own()
    except RuntimeError:  # The user has no home directory, as in some containers and batch jobs.
        return None
    path /= "compiled"  # A folder of its own, whatever the mode of the one that was named
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return None
    if hasattr(os, "getuid") and (
        status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        return None
    return path


def _users_own() -> Path:
    """Some releases of platformdirs leave a `~` that they cannot expand, and others raise."""
    return platformdirs.user_cache_path("jaxrl_tabular").expanduser()


def read(key: str) -> bytes | None:
    if (place := folder()) is None:
        return None
    try:
        entry = (path := place / (key + _SUFFIX)).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The entries that were used least recently go first.
    content = entry[:-_DIGEST_LENGTH]
    return content if entry[-_DIGEST_LENGTH:] == digest([key, content]).encode() else None


def write(key: str, content: bytes) -> None:
    if (place := folder()) is not None:
        write_in(place, key, content)


def write_in(place: Path, key: str, content: bytes) -> None:
    """`place` is what `folder` gave. If it has since been deleted, it is not made again."""
    global _written_since_trim
    if len(content) > MOST_BYTES / 8:
        return
    # The digest finds what a power cut leaves, so the file is not synced.
    partial = place / f"{os.urandom(8).hex()}{_SUFFIX}"
    with contextlib.suppress(OSError):
        try:
            partial.write_bytes(content + digest([key, content]).encode())
            partial.replace(place / (key + _SUFFIX))
        finally:
            partial.unlink(missing_ok=True)
    _written_since_trim += len(content)
    if _written_since_trim > MOST_BYTES / 16:
        _written_since_trim = 0
        _trim(place)


def _trim(place: Path) -> None:
    """Leave room for what is written before the next trim."""
    entries = []
    for path in place.glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MOST_BYTES * 3 / 4:
            with contextlib.suppress(OSError):
                path.unlink()
