"""The ways to store outcomes, behind one protocol. Nothing outside asks which one it has."""

from jaxrl_tabular.model.storage.choice import from_entries, from_lists, from_matrix, pads_cheaply
from jaxrl_tabular.model.storage.lists import COLUMNS, Entries, Lists
from jaxrl_tabular.model.storage.protocol import Draws, Storage

__all__ = [
    "COLUMNS",
    "Draws",
    "Entries",
    "Lists",
    "Storage",
    "from_entries",
    "from_lists",
    "from_matrix",
    "pads_cheaply",
]
