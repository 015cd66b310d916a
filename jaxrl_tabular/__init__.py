"""Fast, exact tabular reinforcement learning on JAX."""

import lazy_loader

from jaxrl_tabular.core import forks  # noqa: F401  It must see every fork.

__version__ = "0.3.0"

# The names are in __init__.pyi. Each loads on first use, so the command's help needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
