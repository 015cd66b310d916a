"""A folder that keeps a sweep's finished runs, and the state of those under way.

Every file is written whole or not at all, and can be read alone. None is removed before what it
holds is in another.
"""

import contextlib
import errno
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxrl_tabular.core.files import checked_npz, replacing, sync_folder
from jaxrl_tabular.records.encoding import Arrays
from jaxrl_tabular.records.recipe import (
    FORMAT_VERSION,
    IF_UNCHANGED,
    VERSION_NAME,
    Recipe,
    joined_versions,
    require_format,
)

_MANIFEST = "checkpoint.json"
_DAMAGE = KeyError, TypeError, ValueError
_NO_LOCKS = errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS
_WAIT_PER_SECOND_WRITING = 50
_log = logging.getLogger("jaxrl_tabular")


@dataclass
class Part:
    """Some runs, each a row of every array. They are finished unless they have a `state`."""

    points: np.ndarray
    seeds: np.ndarray
    results: Arrays
    state: Arrays = field(default_factory=dict)
    steps: int = 0
    logged: int = 0  # The log points that `results` holds

    def rows(self, which: Any) -> "Part":
        results, state = ({k: x[which] for k, x in d.items()} for d in (self.results, self.state))
        return Part(self.points[which], self.seeds[which], results, state, self.steps, self.logged)


class Pace:
    """When to save next: after `seconds`, or later if saving would take over 2% of the time."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._next = seconds, time.monotonic() + seconds

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        took = time.monotonic() - started
        self._next = started + max(self._seconds, self._seconds and _WAIT_PER_SECOND_WRITING * took)


def stored_settings(folder: Any) -> dict[str, Any]:
    """Those of the sweep that the folder holds, if it can tell."""
    try:
        return dict(json.loads((Path(folder) / _MANIFEST).read_bytes())["recipe"]["settings"])
    except (OSError, *_DAMAGE):
        return {}


class Renaming(Protocol):
    """An earlier release may have described the same sweep in other words."""

    def in_todays_words(self, stored: Recipe) -> Recipe: ...

    def in_former_words(self) -> Recipe: ...


class Checkpoint:
    """Use it in a `with` block, which keeps other sweeps out and saves at the end."""

    def __init__(
        self,
        folder: Any,
        recipe: Recipe,
        renaming: Renaming,
        seconds: float,
        process: int,
        code_unchanged: bool,
    ) -> None:
        self.folder, self.seconds, self._process = Path(folder), seconds, process
        self._recipe, self._name, self._code = recipe, recipe.name(), recipe.code_digest()
        self._renaming, self._code_unchanged = renaming, code_unchanged
        self._pace, self._writing, self._closed = Pace(seconds), threading.RLock(), False
        self._finished: list[Part] = []
        self._obsolete: list[Path] = []
        self.earlier_versions = ""  # The releases that had made runs when it was opened

    def __enter__(self) -> "Checkpoint":
        self._read_manifest()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = _acquired(self.folder / f"process-{self._process}.lock")
        with contextlib.ExitStack() as undo:
            undo.callback(self._lock.release)
            if stored := self._read_manifest():
                self._manifest_is_older = (stored.versions, stored.code_digest()) != (
                    self.versions,
                    self._code,
                )
            else:
                self._write_manifest()
            for partial in self.folder.glob(f".*-{self._process}-*.npz.*"):
                partial.unlink()
            undo.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        with self._writing:
            try:
                self._flush()
            finally:
                self._closed = True
                self._lock.release()

    @property
    def versions(self) -> str:
        """The releases that have made runs, once this one has."""
        return joined_versions(self.earlier_versions, self._recipe.versions)

    def _read_manifest(self) -> Recipe | None:
        """Refuses a folder that belongs to another sweep."""
        version = FORMAT_VERSION
        try:
            manifest = json.loads((self.folder / _MANIFEST).read_bytes())
            version = manifest[VERSION_NAME]
            stored = Recipe.from_description(manifest["recipe"])
            name = manifest.get("name") or stored.name()
            renamed = self._renaming.in_todays_words(stored)
            found = renamed.difference(self._recipe, self._code_unchanged)
        except (FileNotFoundError, *_DAMAGE):
            stored = None
        require_format(version, f"the checkpoint {self.folder}")
        if stored is None:
            self.earlier_versions = self._versions_in_parts()
            return None
        if found:
            self.refuse(found)
        # Its parts keep the name under which it began.
        self._name, self.earlier_versions = name, stored.versions
        return stored

    def _versions_in_parts(self) -> str:
        """The parts know their sweep too, so they stand in for a manifest that is lost."""
        codes, versions, own_codes = set[str](), list[str](), {self._code}
        for path in self._files("*"):
            with contextlib.suppress(*_DAMAGE, FileNotFoundError), checked_npz(path) as archive:
                if not versions and archive["sweep"] != self._recipe.name():
                    former = self._renaming.in_former_words()
                    self._name = former.name()
                    own_codes.add(former.code_digest())
                if archive["sweep"] != self._name:
                    self.refuse(f"its {_MANIFEST} is lost or damaged, so how is not known")
                codes.add(str(archive.get("code", "")))
                versions.append(str(archive.get("versions", "jaxrl_tabular 0.2.0 or earlier")))
        # Whoever wrote a part with this code had accepted all the others.
        if codes and not own_codes & codes and not self._code_unchanged:
            self.refuse(
                f"its {_MANIFEST} is lost or damaged, and the code of a learner or a metric may "
                f"have changed; {IF_UNCHANGED}"
            )
        return joined_versions(*versions)

    def _write_manifest(self) -> None:
        """From now on, code is compared with this release's digests."""
        recipe = replace(self._recipe, versions=self.versions)
        manifest = {
            VERSION_NAME: FORMAT_VERSION,
            "name": self._name,
            "recipe": recipe.description(),
        }
        with replacing(self.folder / _MANIFEST, sync_name=False) as file:
            file.write(json.dumps(manifest).encode())
        self._manifest_is_older = False

    def refuse(self, reason: str) -> None:
        raise FileExistsError(
            f"the checkpoint {self.folder} is from another sweep: {reason}. "
            "For a new sweep, give another folder, or delete this one"
        )

    def _files(self, kind: str) -> list[Path]:
        kinds = ("finished", "running") if kind == "*" else (kind,)
        return [path for kind in kinds for path in sorted(self.folder.glob(f"{kind}-*-*.npz"))]

    def parts(self) -> Iterator[tuple[Path, Part]]:
        """The finished ones first. A damaged file is set aside, and its runs are made again."""
        for path in self._files("*"):
            if part := self.read(path):
                yield path, part

    def read(self, path: Path) -> Part | None:
        try:
            with checked_npz(path) as archive:
                arrays = dict(archive)
            version, sweep = arrays[VERSION_NAME], arrays["sweep"]
            results, state = (
                {name.removeprefix(kind): x for name, x in arrays.items() if name.startswith(kind)}
                for kind in ("result ", "state ")
            )
            progress = int(arrays["steps"]), int(arrays["logged"])
            part = Part(arrays["points"], arrays["seeds"], results, state, *progress)
        except FileNotFoundError:  # Another process of this sweep has finished its runs.
            return None
        except _DAMAGE as error:
            _log.warning("%s is damaged (%s), so its runs will be made again", path, error)
            with contextlib.suppress(FileNotFoundError):
                path.replace(path.with_suffix(".damaged"))
            return None
        require_format(version, path)
        if sweep != self._name:
            self.refuse(f"{path.name} does not belong to its {_MANIFEST}")
        return part

    def new_path(self, kind: str) -> Path:
        return self.folder / f"{kind}-{self._process}-{os.urandom(8).hex()}.npz"

    def write(self, path: Path, part: Part) -> None:
        arrays: dict[str, Any] = {VERSION_NAME: FORMAT_VERSION, "sweep": self._name}
        arrays |= {"code": self._code, "versions": self.versions}
        arrays |= {name: getattr(part, name) for name in ("points", "seeds", "steps", "logged")}
        arrays |= {f"result {name}": x for name, x in part.results.items()}
        arrays |= {f"state {name}": x for name, x in part.state.items()}
        with self._writing:
            if self._closed:  # A worker may outlive Ctrl-C by a moment.
                return
            if self._manifest_is_older:
                self._write_manifest()
            with replacing(path, sync_name=False) as file:
                np.savez(file, allow_pickle=False, **arrays)

    def finish(self, part: Part | None, *obsolete: Path) -> None:
        """Keep finished runs. They are written with others, and the `obsolete` files then go."""
        with self._writing:
            self._finished += [part] if part else []
            self._obsolete += obsolete
        self.save_finished()

    def save_finished(self) -> None:
        if self._pace.due and self._finished:
            with self._writing, self._pace.saving():
                self._flush()

    def _flush(self) -> None:
        if self._closed:
            return
        if parts := self._finished:
            points, seeds = (
                np.concatenate([getattr(x, n) for x in parts]) for n in ("points", "seeds")
            )
            results = {n: np.concatenate([x.results[n] for x in parts]) for n in parts[0].results}
            self.write(self.new_path("finished"), Part(points, seeds, results))
        if self._obsolete:
            # Or a power cut could keep the deletions, and lose the name of the new file.
            sync_folder(self.folder)
        for path in self._obsolete:
            path.unlink(missing_ok=True)
        self._finished, self._obsolete = [], []


def _acquired(path: Path) -> Any:
    import filelock

    # The fallback is a marker file, which would outlive a killed sweep and bar its resumption.
    lock = filelock.FileLock(path, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(f"another sweep is using the checkpoint {path.parent}") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise OSError(
            error.errno,
            f"the checkpoint {path.parent} cannot be locked ({error.strerror}); give a folder on a "
            "local disk, or mount this one with locks (flock on Lustre, without nolock on NFS)",
        ) from None
    return lock
