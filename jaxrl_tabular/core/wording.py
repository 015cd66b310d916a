"""How a message names the option that would cure an error, which depends on who is calling."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """By default, as they are given in Python."""

    float64: str = 'build the model in float64: jax.config.update("jax_enable_x64", True)'
    only_totals: str = 'metrics=("reward", "episodes")'
    time_limit: str = "time_limit"
    decimal: str = "decimal="
    encoding: str = "encoding="
    terminal: str = "terminal="
    column: str = 'columns={{"{}": "heading"}}'


options = Options()


@contextlib.contextmanager
def naming(others: Options) -> Iterator[None]:
    """It holds for all threads, since errors arise in workers too."""
    global options
    usual, options = options, others
    try:
        yield
    finally:
        options = usual
