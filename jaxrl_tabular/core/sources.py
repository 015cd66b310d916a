"""A digest of Python code, and of all the values that it can read.

Tracing takes milliseconds, and this a small share of that, so it tells when to trace again.
"""

import contextlib
import functools
import inspect
import io
import itertools
import operator
import os
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax

from jaxrl_tabular.core.hashing import digest

_LIBRARY = "jaxrl_tabular"
# Packages whose code users do not edit. The library's own learners are made of the first kind
# alone; a function of the second may be a field, and then has to be traced like a user's.
_FOUNDATIONS = {_LIBRARY, "jax", "jaxlib", "lazy_loader", "numpy"}
_ADD_ONS = {"chex", "optax", "scipy"}
# Code that mentions one of these may read a value that it does not name.
_INDIRECT_READS = {
    *("environ", "eval", "exec", "getattr", "getenv", "globals", "vars"),
    *("fromfile", "genfromtxt", "load", "loadtxt", "open", "read_bytes", "read_csv", "read_text"),
}
_WRAPPERS: Any = staticmethod, classmethod, type(jax.jit(id)), type(functools.cache(id))
_PARTS_OF_A_FUNCTION = "__code__", "__defaults__", "__kwdefaults__", "__dict__"
_MOST_BYTES = 2**22
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag, which no class made in Python has


@dataclass(frozen=True)
class Source:
    digest: str  # Random, if not all that the code reads can be found
    is_built_in: bool  # Whether all the code is this library's own


def source_of(*things: Any) -> Source:
    return _read(things)[0]


def _read(things: tuple[Any, ...]) -> tuple[Source, "_Reader | None"]:
    """With the reader, if it has found all that the code reads."""
    reader = _Reader(content := _Bounded())
    try:
        reader.read(things)
    except Exception:  # Something cannot be pickled, or is too large.
        return Source(os.urandom(16).hex(), is_built_in=False), None
    if reader.names & _INDIRECT_READS:
        return Source(os.urandom(16).hex(), reader.is_built_in), None
    return Source(digest(content.getvalue()), reader.is_built_in), reader


class SourceWatch:
    """Gives what `source_of` would, and sooner while it is asked about the same code."""

    def __init__(self) -> None:
        self._last: _Reading | None = None
        self._credit = 2  # Keeping a reading is wasted on a `setup` that makes new code each time.

    def source_of(self, *things: Any) -> Source:
        if self._last and self._last.holds_for(things):
            self._credit += 1
            return self._last.source
        source, reader = _read(things)
        self._last = None
        if reader and self._credit:
            self._credit -= 1
            with contextlib.suppress(Exception):  # Pickling makes code of its own.
                self._last = _Reading(source, reader, things)
        return source


class _Reading:
    """It holds while every name that was read has the same object, and no data have changed.

    So the code needs no second reading, and `pickle` goes over the data with no help from Python.
    """

    def __init__(self, source: Source, reader: "_Reader", things: Any) -> None:
        self.source, self._bindings, self._data = source, reader.bindings, reader.data
        self._known = pickle.Pickler(io.BytesIO())
        self._known.memo = {id(x): (number, x) for number, x in enumerate(reader.code)}
        self._pickle, self._objects = self._pickled(things), self._bindings.objects()

    def _pickled(self, things: Any) -> bytes:
        pickler = pickle.Pickler(content := _Bounded(), protocol=5)
        pickler.memo = self._known.memo
        pickler.dump((things, self._data))
        return content.getvalue()

    def holds_for(self, things: Any) -> bool:
        try:
            objects = self._bindings.objects()
            return (
                len(objects) == len(self._objects)
                and all(map(operator.is_, objects, self._objects))
                and self._pickled(things) == self._pickle
            )
        except Exception:  # There is new code, or something has been deleted.
            return False


class _Bindings:
    """The places in which code was found, and in which it looks up names."""

    def __init__(self) -> None:
        self._owners, self._attributes = list[Any](), list[str]()
        self._dictionaries, self._keys = list[dict[str, Any]](), list[str]()
        self._views = list[Iterable[Any]]()

    def add_attributes(self, owner: Any, *names: str) -> None:
        self._owners += [owner] * len(names)
        self._attributes += names

    def add_entries(self, dictionary: dict[str, Any], names: Collection[str]) -> None:
        """Those that are missing count too, since they may come to hide a built-in name."""
        self._dictionaries += [dictionary] * len(names)
        self._keys += names

    def add_members(self, cls: type) -> None:
        self._views += vars(cls).keys(), vars(cls).values()

    def objects(self) -> list[Any]:
        return [
            *map(getattr, self._owners, self._attributes),
            *map(dict.get, self._dictionaries, self._keys, itertools.repeat(self)),
            *itertools.chain.from_iterable(self._views),
        ]


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise OverflowError
        return super().write(pickle.PickleBuffer(data).raw())


def library_is_patched() -> bool:
    """Whether a function or method of the library has been replaced by one from outside."""
    modules = [x for name, x in sys.modules.copy().items() if _package(name) == _LIBRARY]
    members = [x for module in modules for x in vars(module).copy().values()]
    classes = {x for x in members if isinstance(x, type) and _package(x.__module__) == _LIBRARY}
    members += [x for cls in classes for x in vars(cls).copy().values()]
    return any(map(_is_a_patch, members))


def _is_a_patch(member: Any) -> bool:
    while isinstance(member, (*_WRAPPERS, property)):
        member = getattr(member, "fget" if isinstance(member, property) else "__wrapped__")
    if isinstance(member, FunctionType):
        module = str(member.__globals__.get("__name__"))
        return not (_is_foundation(module) or module.startswith("namedtuple_"))
    return type(member).__module__ == "unittest.mock" or (
        isinstance(member, functools.partial) and _is_a_patch(member.func)
    )


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_foundation(module: Any) -> bool:
    """A user's file may have the name of a standard module, as `trace.py` has."""
    if _package(module) not in sys.stdlib_module_names:
        return _package(module) in _FOUNDATIONS
    file = getattr(sys.modules.get(_package(module)), "__file__", None)
    return file is None or Path(file).is_relative_to(Path(os.__file__).parent)


def _home(cls: type) -> str | None:
    """Its module, unless it is not there: `type(...)` names the module of its metaclass."""
    module, is_from_c = sys.modules.get(cls.__module__), cls.__flags__ & _IMMUTABLE_TYPE
    return cls.__module__ if is_from_c or getattr(module, cls.__name__, None) is cls else None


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
        # For a `_Reading`: the functions, classes and modules; what they hold; and where
        self.code, self.data, self.bindings = list[Any](), list[Any](), _Bindings()

    def read(self, things: Any) -> None:
        done: set[tuple[str, str]] = set()
        while things:
            self.dump(things)
            imported = {name: sys.modules[name] for name in self.names if name in sys.modules}
            modules = {
                name: vars(module)
                for name, module in (self._modules | imported).items()
                if not _is_foundation(name) and _package(name) not in _ADD_ONS
            }
            found = {
                (name, attribute): members[attribute]
                for name, members in modules.items()
                for attribute in self.names & members.keys()
            }
            things = [(key, found[key]) for key in sorted(found.keys() - done)]
            done |= found.keys()
            self.data += things
            if not things:
                for members in sys.modules, *modules.values():
                    self.bindings.add_entries(members, self.names)

    def reducer_override(self, thing: Any) -> Any:
        if thing is list or (content := self._content(thing)) is None:
            return NotImplemented
        self.code.append(thing)
        if not isinstance(thing, CodeType):  # That cannot change.
            self.data.append(content)
        return list, (), None, iter(content)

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
        if isinstance(thing, _WRAPPERS):
            self.bindings.add_attributes(thing, "__wrapped__")
            return [thing.__wrapped__]
        return None

    def _is_fixed(self, module: Any) -> bool:
        self.is_built_in &= _is_foundation(module)
        return _is_foundation(module) or _package(module) in _ADD_ONS

    def _function(self, function: FunctionType) -> list[Any]:
        cells = []
        for cell in function.__closure__ or ():
            cells.append(cell.cell_contents)
            self.bindings.add_attributes(cell, "cell_contents")
        if self._is_fixed(module := function.__globals__.get("__name__")):
            return [module, function.__qualname__, cells]
        self.names.update(names := dict.fromkeys(_names(function.__code__)))
        if package := function.__globals__.get("__package__"):  # For an import within the function
            self.names.update([package, *(f"{package}.{name}" for name in names)])
        named = {name: function.__globals__[name] for name in names if name in function.__globals__}
        defaults = function.__defaults__, function.__kwdefaults__
        self.bindings.add_entries(function.__globals__, names)
        self.bindings.add_attributes(function, *_PARTS_OF_A_FUNCTION)
        return [function.__code__, cells, named, defaults, vars(function)]

    def _class(self, cls: type) -> list[Any]:
        content: list[Any] = [cls.__module__, cls.__qualname__, cls.__bases__]
        members = vars(cls).copy().items()  # Pickling in another thread adds to a class.
        is_fixed = self._is_fixed(_home(cls))
        if not is_fixed or _package(cls.__module__) == _LIBRARY:
            self.bindings.add_members(cls)
            self.bindings.add_attributes(cls, "__bases__")
        if not is_fixed:
            return content + [(name, x) for name, x in members if _can_matter(name, x)]
        if _package(cls.__module__) == _LIBRARY:
            content += [(name, x) for name, x in members if _is_a_patch(x)]
        return content


def _can_matter(name: str, member: Any) -> bool:
    """Not what Python, `abc` and `dataclasses` put in a class."""
    if isinstance(member, (FunctionType, *_WRAPPERS)):
        return name not in ("__repr__", "__setattr__", "__delattr__", "__annotate_func__")
    is_slot = inspect.isgetsetdescriptor(member) or inspect.ismemberdescriptor(member)
    return not (name.startswith(("__", "_abc_")) or is_slot)
