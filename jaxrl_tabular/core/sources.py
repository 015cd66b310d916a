"""A digest of Python code, and of all the values that it can read.

Tracing takes milliseconds, and this a small share of that, so it tells when to trace again.
"""

import functools
import inspect
import io
import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax

from jaxrl_tabular.core.hashing import digest

_FIXED = {"jaxrl_tabular", "jax", "jaxlib", "numpy", *sys.stdlib_module_names}
_FIXED_DEPENDENCIES = {"chex", "optax", "scipy"}  # Only a trace shows what their functions do.
_HIDE_THEIR_READS = {"environ", "eval", "exec", "getattr", "getenv", "globals", "open", "vars"}
_WRAPPERS: Any = staticmethod, classmethod, type(jax.jit(id)), type(functools.cache(id))
_MOST_BYTES = 2**22


@dataclass(frozen=True)
class Source:
    digest: str  # Random, if not all that the code reads can be found
    is_built_in: bool  # Whether all the code is this library's own


def source_of(*things: Any) -> Source:
    reader = _Reader(content := _Bounded())
    try:
        reader.read(things)
    except Exception:  # Something cannot be pickled, or is too large.
        return Source(os.urandom(16).hex(), is_built_in=False)
    hidden = reader.names & _HIDE_THEIR_READS
    return Source(
        os.urandom(16).hex() if hidden else digest(content.getvalue()), reader.is_built_in
    )


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise OverflowError
        return super().write(pickle.PickleBuffer(data).raw())


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _Reader(pickle.Pickler):
    """Pickles users' functions and classes by their content, where pickle would only name them."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.is_built_in = True
        self.names: set[str] = set()  # Of the globals and attributes that users' code mentions
        self._modules: dict[str, ModuleType] = {}

    def read(self, things: Any) -> None:
        done: set[tuple[str, str]] = set()
        while things:
            self.dump(things)
            imported = {name: sys.modules[name] for name in self.names if name in sys.modules}
            found = {
                (name, attribute): vars(module)[attribute]
                for name, module in (self._modules | imported).items()
                if _package(name) not in _FIXED and _package(name) not in _FIXED_DEPENDENCIES
                for attribute in self.names & vars(module).keys()
            }
            things = [(key, found[key]) for key in sorted(found.keys() - done)]
            done |= found.keys()

    def reducer_override(self, thing: Any) -> Any:
        content = None if thing is list else self._content(thing)
        return NotImplemented if content is None else (list, (), None, iter(content))

    def _content(self, thing: Any) -> list[Any] | None:
        if isinstance(thing, FunctionType):
            return self._function(thing)
        if isinstance(thing, type):
            return self._class(thing)
        if isinstance(thing, CodeType):
            return [thing.co_code, thing.co_consts, thing.co_names]
        if isinstance(thing, ModuleType):
            self._modules[thing.__name__] = thing
            return [thing.__name__]
        if isinstance(thing, property):
            return [thing.fget]
        return [thing.__wrapped__] if isinstance(thing, _WRAPPERS) else None

    def _is_fixed(self, module: Any) -> bool:
        self.is_built_in &= _package(module) in _FIXED
        return _package(module) in _FIXED or _package(module) in _FIXED_DEPENDENCIES

    def _function(self, function: FunctionType) -> list[Any]:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        if self._is_fixed(module := function.__globals__.get("__name__")):
            return [module, function.__qualname__, cells]
        self.names.update(names := dict.fromkeys(_names(function.__code__)))
        named = {name: function.__globals__[name] for name in names if name in function.__globals__}
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__code__, cells, named, defaults, vars(function)]

    def _class(self, cls: type) -> list[Any]:
        content: list[Any] = [cls.__module__, cls.__qualname__, cls.__bases__]
        members = vars(cls).items()
        if not self._is_fixed(cls.__module__):
            return content + [(name, x) for name, x in members if _can_matter(name, x)]
        if _package(cls.__module__) == "jaxrl_tabular":  # A user may have replaced a method.
            methods = ((name, x) for name, x in members if isinstance(x, FunctionType))
            content += [x for x in methods if _package(x[1].__globals__["__name__"]) not in _FIXED]
        return content


def _can_matter(name: str, member: Any) -> bool:
    """Not what Python, `abc` and `dataclasses` put in a class."""
    if isinstance(member, FunctionType):
        return name not in ("__repr__", "__setattr__", "__delattr__")
    is_slot = inspect.isgetsetdescriptor(member) or inspect.ismemberdescriptor(member)
    return not (name.startswith(("__", "_abc_")) or is_slot)
