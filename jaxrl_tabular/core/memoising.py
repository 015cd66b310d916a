"""Costly values, which are made once in a process, and once on a machine if they have a name."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from jaxrl_tabular.core import cache_keys, disk_cache

_MOST_IN_MEMORY = 128  # Of each function


class Memo:
    """The values that were used most recently. Threads that need the same wait for the first."""

    def __init__(self, most: int = _MOST_IN_MEMORY) -> None:
        self._slots: Any = functools.lru_cache(most)(lambda _: (threading.Lock(), []))
        self._finding_slot = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._finding_slot:
            making, slot = self._slots(key)
        with making:
            if not slot:
                slot.append(make())
        return slot[0]


def fetched(
    function: Any,
    signature: Any,
    make: Callable[[], tuple[Any, Callable[[], Any]]],
    load: Callable[[Any], Any],
) -> Any:
    """The value of `function` for this signature, from the disk or else made and stored.

    `make` gives the value, and a function that gives what to store. `load` undoes that function.
    """
    try:
        key = cache_keys.CacheKey(function, signature)
    except cache_keys.Unnamable:
        return make()[0]
    if content := disk_cache.read(key.name):
        with contextlib.suppress(Exception):
            return load(key.unpickled(content))
    value, saved = make()
    with contextlib.suppress(Exception):  # As for a program that calls back into Python
        if disk_cache.folder() and cache_keys.source_is_as_loaded():
            disk_cache.write(key.name, key.pickled(saved()))
    return value


def fetched_value(function: Any, signature: Any, make: Callable[[], Any]) -> Any:
    """As `fetched`, for a value that is stored as it is."""

    def made() -> tuple[Any, Callable[[], Any]]:
        value = make()
        return value, lambda: value

    return fetched(function, signature, made, lambda value: value)
