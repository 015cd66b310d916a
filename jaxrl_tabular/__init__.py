"""Fast, exact tabular reinforcement learning on JAX."""

import threading
from typing import Any

import lazy_loader

from jaxrl_tabular.core import forks  # noqa: F401  It must see every fork.

__version__ = "0.4.0"

# The names are in __init__.pyi. Each loads on first use, so the command's help needs no JAX.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_loading = threading.RLock()


def __getattr__(name: str) -> Any:
    """Two threads that import one package by different modules may each find it half made."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _loading:
        return _load(name)
