"""Names for the library's compiled functions, by which another process finds them untraced.

A name covers the library's source, the versions and settings of JAX, the processor, and the shapes
and static fields of the arguments. Users' code comes in only as a `Program`, by its content.
"""

import dataclasses
import functools
import io
import os
import pickle
import platform
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jaxlib
import llvmlite.binding as llvm
import numpy as np
import psutil

from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.sources import library_is_patched

_VARIABLES = "XLA_FLAGS", "JAXRL_TABULAR_CPU"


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
        settings = {name: repr(value) for name, value in jax.config.values.items()}
        environment = [os.environ.get(name) for name in _VARIABLES]
        described = function.__module__, function.__qualname__, self._described(signature)
        self.name = digest([_installation(), settings, environment, described])

    def _described(self, thing: Any) -> Any:
        if thing is None or type(thing) in (bool, int, float, str):
            return repr(thing)
        if isinstance(thing, np.dtype | jax.Device):
            return repr(thing)
        if isinstance(thing, jax.core.ShapedArray):
            return [thing.str_short(), thing.weak_type]
        if isinstance(thing, type):
            self._classes += [thing] * (thing not in self._classes)
            return [thing.__module__, thing.__qualname__, self._classes.index(thing)]
        if isinstance(thing, FunctionType) and thing.__module__.startswith("jaxrl_tabular."):
            return [thing.__module__, thing.__qualname__]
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
