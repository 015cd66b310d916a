"""Parsing Python while other threads do so too."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_counting = threading.Lock()
_parsers, _was_collecting = 0, False


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For code that calls `ast.parse`, as NumPy does on an array's header.

    Python 3.11 raises `SystemError` if another thread parses anything in the meantime. That thread
    can get its turn only during a garbage collection, for which JAX has a callback.
    """
    global _parsers, _was_collecting
    with _counting:
        if _parsers == 0:
            _was_collecting = gc.isenabled()
            gc.disable()
        _parsers += 1
    try:
        yield
    finally:
        with _counting:
            _parsers -= 1
            if _parsers == 0 and _was_collecting:
                gc.enable()
