"""Parsing Python while other threads do so too."""

from collections.abc import Callable
from typing import TypeVar

Parsed = TypeVar("Parsed")


def undisturbed(parse: Callable[[str], Parsed], text: str) -> Parsed:
    """`parse(text)`, for a function that calls `ast.parse`, as NumPy does on an array's header.

    Early releases of Python 3.11 and 3.12 count a tree's depth in one variable for all threads, and
    fail if another thread parses meanwhile. A lock would not keep other packages from doing so.
    """
    while True:
        try:
            return parse(text)
        except SystemError as error:
            if "recursion depth mismatch" not in str(error):
                raise
