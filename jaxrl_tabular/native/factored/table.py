"""A model from afterstates, or a stack of them, as `run` takes it."""

from typing import Any

from jaxrl_tabular.compiler.routines import Floats, Ints, Record
from jaxrl_tabular.compiler.routines.blocks import Blocks


class Layout(Record):
    """Each array has an entry for each matrix. The first four are those of a `Layer`."""

    outer: Ints
    rows: Ints
    columns: Ints
    inner: Ints
    width: Ints  # Of each row's list; or 0, and then it has offsets
    is_dense: Ints  # Whether entry k of every row is for column k


class FactoredTable(Record):
    states: int
    actions: int
    steps: int  # 1, unless it varies in time
    afterstate: Blocks  # For each step
    reward: Blocks
    matrices: int  # Of a step's transition
    layout: Layout
    next_state: Blocks  # For each matrix of each step
    probability: Blocks
    offsets: Blocks
    discounts: Floats
    rounded: Floats  # As in `MDP`, for each step
    roundoff: Any  # Of the floats that it is stored in
    tiny: Any  # Their smallest above 0
    largest: Any
