"""Models and learners as JSON and plain arrays. Reading them back imports no foreign code."""

import json
import sys
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.programs import Closure
from jaxrl_tabular.core.randomness import is_key
from jaxrl_tabular.core.structs import Struct

Arrays = dict[str, np.ndarray]  # By the digest of their content
_CONTENTS = "fields", "tuple", "list", "dict"
_LONGEST_SHOWN = 100
_AS_THEY_ARE = {type(None), bool, int, float, str}


def _name(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{str(getattr(named, '__module__', '')).split('.')[0]}:{named.__qualname__}"


class Encoder:
    """Describes values as JSON, and adds their arrays to `arrays`. Code is only named."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        # It holds each array, so its id stays its own.
        self._names: dict[int, tuple[Any, str]] = {}
        self._classes: dict[type, str] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return self._array(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind in self._classes:
            fields = {name: self(x) for name, x in value._arguments().items()}
            return {"class": self._classes[kind], "fields": fields}
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, Closure):
            return {"code": f"model:{value.name}", "leaves": [*map(self, value.numbers)]}
        if isinstance(value, Struct):
            self._classes[kind] = _name(kind)
            return self(value)
        if is_key(value):
            return {
                "key": self(jax.random.key_data(value)),
                "kind": str(jax.random.key_impl(value)),
            }
        if isinstance(value, jax.Array):
            return self._array(value)
        if type(value) in (tuple, list):
            return {type(value).__name__: [*map(self, value)]}
        if type(value) is dict:
            return {"dict": [[*map(self, item)] for item in value.items()]}
        leaves = [leaf for leaf in jax.tree.leaves(value) if leaf is not value]
        return {"code": _name(value), "leaves": [*map(self, leaves)]}

    def _array(self, value: Any) -> Any:
        array = np.asarray(value)
        if not array.shape:  # By its digits, so that a float32 0.1 reads as 0.1
            return float(str(array[()])) if array.dtype.kind == "f" else array.item()
        if id(value) not in self._names:
            self._arrays[name := digest(array)] = array
            self._names[id(value)] = value, name
        return {"array": self._names[id(value)][1]}


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def decoded(description: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match description:
        case {"class": name, "fields": fields}:
            package, own = name.split(":", 1)
            if package == "jaxrl_tabular":
                getattr(sys.modules[package], own, None)  # It loads on first use.
            known = [cls for cls in _subclasses(Struct) if _name(cls) == name]
            if not known:
                raise TypeError(f"the class {name} is not defined; define or import it first")
            return known[-1]._from_arguments(
                **{field: decoded(x, arrays) for field, x in fields.items()}
            )
        case {"key": words, "kind": kind}:
            return jax.random.wrap_key_data(decoded(words, arrays), impl=kind)
        case {"array": name}:
            return arrays[name]
        case {"tuple": items}:
            return tuple(decoded(item, arrays) for item in items)
        case {"list": items}:
            return [decoded(item, arrays) for item in items]
        case {"dict": items}:
            return {decoded(key, arrays): decoded(item, arrays) for key, item in items}
        case {"code": name}:
            package, function = name.split(":", 1)
            if package == "optax":
                import optax  # noqa: F401

                if (
                    callable(found := vars(sys.modules[package]).get(function))
                    and function.islower()
                ):
                    return found
            raise TypeError(f"results do not hold code, so {name} must come from a setup of yours")
    return description


def difference(old: Any, new: Any, path: str = "") -> str | None:
    """The first place where two descriptions differ, in words."""
    texts = [json.dumps(x, sort_keys=True) for x in (old, new)]
    if texts[0] == texts[1]:
        return None
    if isinstance(old, dict) and isinstance(new, dict) and _kind(old) == _kind(new):
        if "array" in old:
            return f"{path} holds other numbers"
        if name := min(old.keys() ^ new.keys(), default=None):
            return f"{path} {'had' if name in old else 'lacked'} {name}".lstrip()
        for name in old:
            inner = path if name in _CONTENTS else f"{path}.{name}".lstrip(".")
            if found := difference(old[name], new[name], inner):
                return found
    if isinstance(old, list) and isinstance(new, list) and max(map(len, texts)) > _LONGEST_SHOWN:
        places = (
            difference(*pair, f"{path}[{i}]") for i, pair in enumerate(zip(old, new, strict=False))
        )
        lengths = f"{path} had {len(old)} entries, and now has {len(new)}"
        return next(filter(None, places), lengths)
    if _kind(old) != _kind(new):
        texts = [json.dumps(_kind(x) or x) for x in (old, new)]
    shared = next(i for i, (a, b) in enumerate(zip_longest(*texts)) if a != b)
    start = max(shared - _LONGEST_SHOWN // 2, 0)
    before, after = (f"{'...' if start else ''}{x[start:][:_LONGEST_SHOWN]}" for x in texts)
    return f"{path} was {before}, and is now {after}"


def _kind(description: Any) -> str | None:
    """The name of its class or code, or the word for what it holds."""
    if not isinstance(description, dict):
        return None
    words = (f"some {word}" for word in ("array", "key", *_CONTENTS) if word in description)
    return description.get("class") or description.get("code") or next(words, None)
