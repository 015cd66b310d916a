"""Names for the library's compiled functions, by which another process finds them untraced.

A name covers the library's source, the versions of what compiles it, the processor, and a
signature: the shapes and static fields of the arguments, and every setting that the code bakes in.
Users' code comes in only as a `Program`, by its content.
"""

import contextlib
import dataclasses
import enum
import functools
import io
import os
import pickle
import platform
import sys
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.extend.backend
import jaxlib
import llvmlite
import llvmlite.binding as llvm
import numpy as np
import psutil

from jaxrl_tabular.core import machine
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.jax_internals import trace_key
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.sources import library_is_patched

_READ_IN_TRACES = "JAXRL_TABULAR_CPU", "JAXRL_TABULAR_CHECKED"
_XLAS_THREADS = "NPROC", "PJRT_NPROC"


def _variables() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, _READ_IN_TRACES))


_AT_IMPORT = _variables()


class Settings(NamedTuple):
    """Those of the library's own that a program bakes in. JAX knows nothing of them."""

    threads: int
    variables: tuple[str | None, ...]

    @staticmethod
    def now() -> "Settings":
        return Settings(machine.thread_count(), _variables())

    def own_traces(self) -> contextlib.AbstractContextManager[None]:
        """Keeps JAX from reusing what it traced before a variable was changed."""
        if self.variables == _AT_IMPORT:
            return contextlib.nullcontext()
        return trace_key((trace_key.value, self.variables))


def settings_of_jax() -> str:
    """XLA's flags count as it has read them, since a later change of `XLA_FLAGS` has no effect."""
    options = jax.extend.backend.get_compile_options(1, 1).SerializeAsString()
    # XLA divides a large loop among as many tasks as it has threads.
    threads = machine.usable_cores(), [os.environ.get(name) for name in _XLAS_THREADS]
    config = {name: repr(value) for name, value in jax.config.values.items()}
    return digest([config, repr(jax.sharding.get_abstract_mesh()), options, threads])


class Unnamable(Exception):
    """The function, or something in its arguments, would mean something else to another process."""


@functools.cache
def _sources() -> list[Path]:
    return sorted(Path(__file__).parents[1].rglob("*.py"))


@functools.cache
def _installation() -> str:
    versions = (
        jax.__version__,
        jaxlib.__version__,
        np.__version__,
        llvmlite.__version__,
        llvm.llvm_version_info,
        sys.version,
    )
    processor = platform.machine(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return digest([[path.read_bytes() for path in _sources()], versions, processor])


def source_is_as_loaded() -> bool:
    """If a file was replaced while this process ran, its old code must not get the new name."""
    started = psutil.Process().create_time()
    return all(max((x := path.stat()).st_mtime, x.st_ctime) < started for path in _sources())


class CacheKey:
    """The name of a function and its arguments, and a way to pickle their classes under it."""

    def __init__(self, function: Any, signature: Any) -> None:
        if library_is_patched():
            raise Unnamable
        self._classes: list[type] = []
        described = function.__module__, function.__qualname__, self._described(signature)
        self.name = digest([_installation(), described])

    def _described(self, thing: Any) -> Any:
        if thing is None or type(thing) in (bool, int, float, str):
            return repr(thing)
        if isinstance(thing, np.dtype | np.generic | jax.Device):
            return repr(thing)
        if isinstance(thing, jax.core.ShapedArray):
            return [thing.str_short(), thing.weak_type]
        if isinstance(thing, type):
            if thing not in self._classes:
                self._classes.append(thing)
            return [thing.__module__, thing.__qualname__, self._classes.index(thing)]
        if isinstance(thing, FunctionType) and thing.__module__.startswith("jaxrl_tabular."):
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            return [thing.__module__, thing.__qualname__, self._described(cells)]
        if isinstance(thing, enum.Enum):
            return [self._described(type(thing)), thing.name]
        if isinstance(thing, Program) and thing.is_portable:
            return [thing.digest, self._described(jax.tree.structure(thing.result))]
        if isinstance(thing, jax.tree_util.PyTreeDef):
            parts: Any = thing.node_data(), thing.children(), thing.num_leaves
        elif dataclasses.is_dataclass(thing):
            parts = type(thing), *vars(thing).values()
        elif isinstance(thing, tuple | list):
            parts = thing
        else:
            raise Unnamable
        return [self._described(part) for part in parts]

    def pickled(self, value: Any) -> bytes:
        """A class of the arguments goes by its place, since its name may lead to another by now."""
        places = {id(cls): place for place, cls in enumerate(self._classes)}

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: Any) -> int | None:
                return places.get(id(thing))

        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def unpickled(self, content: bytes) -> Any:
        classes = self._classes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> type:
                return classes[place]

        return Unpickler(io.BytesIO(content)).load()
