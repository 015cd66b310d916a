"""A folder that keeps a sweep's finished runs, and the state of those under way.

Every file is written whole or not at all, and can be read alone. None is removed before what it
holds is in another.
"""

import contextlib
import json
import logging
import os
import threading
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_tabular.files import replacing
from jaxrl_tabular.records.encoding import Arrays
from jaxrl_tabular.records.recipe import FORMAT_VERSION, VERSION_NAME, Recipe, require_format

_MANIFEST = "checkpoint.json"
_DAMAGE = zipfile.BadZipFile, EOFError, KeyError, ValueError, NotImplementedError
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


class Checkpoint:
    """Use it in a `with` block, which keeps other sweeps out and saves at the end."""

    def __init__(self, folder: Any, recipe: Recipe, seconds: float, process: int) -> None:
        self.folder, self.seconds, self._process = Path(folder), seconds, process
        self._recipe, self._name = recipe, recipe.name()
        self._pace, self._writing, self._closed = Pace(seconds), threading.RLock(), False
        self._finished: list[Part] = []
        self._obsolete: list[Path] = []

    def __enter__(self) -> "Checkpoint":
        import filelock

        self._has_manifest()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.folder / f"process-{self._process}.lock", timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise BlockingIOError(f"another sweep is using the checkpoint {self.folder}") from None
        with contextlib.ExitStack() as undo:
            undo.callback(self._lock.release)
            if not self._has_manifest():
                manifest = {VERSION_NAME: FORMAT_VERSION, "recipe": self._recipe.description()}
                with replacing(self.folder / _MANIFEST) as file:
                    file.write(json.dumps(manifest).encode())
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

    def _has_manifest(self) -> bool:
        """Refuses a folder that belongs to another sweep."""
        try:
            manifest = json.loads((self.folder / _MANIFEST).read_bytes())
            version = manifest[VERSION_NAME]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            for path in self._files("*"):  # They know their sweep too.
                with contextlib.suppress(*_DAMAGE, FileNotFoundError), _opened(path) as archive:
                    if archive["sweep"] != self._name:
                        self._refuse(f"its {_MANIFEST} is lost or damaged, so how is not known")
            return False
        require_format(version, f"the checkpoint {self.folder}")
        if found := Recipe(**manifest["recipe"]).difference(self._recipe):
            self._refuse(found)
        return True

    def _refuse(self, reason: str) -> None:
        raise FileExistsError(
            f"the checkpoint {self.folder} is from another sweep: {reason}; "
            "give another folder, or delete this one"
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
            with _opened(path) as archive:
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
            self._refuse(f"{path.name} does not belong to its {_MANIFEST}")
        return part

    def new_path(self, kind: str) -> Path:
        return self.folder / f"{kind}-{self._process}-{os.urandom(8).hex()}.npz"

    def write(self, path: Path, part: Part) -> None:
        arrays: dict[str, Any] = {VERSION_NAME: FORMAT_VERSION, "sweep": self._name}
        arrays |= {name: getattr(part, name) for name in ("points", "seeds", "steps", "logged")}
        arrays |= {f"result {name}": x for name, x in part.results.items()}
        arrays |= {f"state {name}": x for name, x in part.state.items()}
        with self._writing:
            if not self._closed:  # A worker may outlive Ctrl-C by a moment.
                with replacing(path) as file:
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
        for path in self._obsolete:
            path.unlink(missing_ok=True)
        self._finished, self._obsolete = [], []


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        yield archive
