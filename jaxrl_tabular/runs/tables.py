"""The table in a run's memory. In a game each player has one, which results stack."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.learners.players import Players, Targets, each_player
from jaxrl_tabular.learners.protocol import Learner, table_in, target_of
from jaxrl_tabular.metrics.scores import shown_table
from jaxrl_tabular.model.targets import Target, has_table
from jaxrl_tabular.runs.interaction import RunState

# An action that a player lacks looks like an illegal one.
_PADDING = {"q": -np.inf, "horizon_q": -np.inf, "action_probability": 0}


def own_table(learner: Learner, memory: Any) -> Array:
    return rounded_as_written(table_in, learner, memory)(learner, memory)


def has_diverged(available: Any, learner: Learner | Players, run: RunState) -> Array:
    diverged = run.strayed
    for one, memory, legal in each_player(learner, run.memory, available):
        symptom = rounded_as_written(type(one)._symptom, one, memory)(one, memory)
        diverged |= shown_table(symptom, legal, target_of(one))[1]
    return diverged


def table_of(available: Any, learner: Learner | Players, run: RunState) -> tuple[Any, Array]:
    """As a result shows it, or a tuple of the players'; and whether the run has diverged."""
    tables, diverged = [], run.strayed
    for one, memory, legal in each_player(learner, run.memory, available):
        table, is_lost = shown_table(own_table(one, memory), legal, target_of(one))
        tables.append(table)
        diverged |= is_lost
    return tuple(tables) if isinstance(learner, Players) else tables[0], diverged


def named_tables(target: Target, table: Any, axis: int = 0) -> dict[str, Any]:
    """What `table_of` gave, by its name in a result. Players go along a new `axis`."""
    if not isinstance(target, Targets):
        return {target.table_name: table} if has_table(target) else {}
    return by_player([*map(named_tables, target.players, table)], axis)


def by_player(arrays: Sequence[Mapping[str, Any]], axis: int = 0) -> dict[str, Any]:
    """Each player's arrays stacked by name, with NaN for a player that has none of that name."""
    stacks = {}
    for name in dict.fromkeys(name for own in arrays for name, x in own.items() if x is not None):
        present = {i: x for i, own in enumerate(arrays) if (x := own.get(name)) is not None}
        padded = dict(zip(present, _of_one_shape(name, [*present.values()]), strict=True))
        xp = namespace(padded)
        missing = xp.full_like(padded[min(padded)], np.nan)
        stacks[name] = xp.stack([padded.get(i, missing) for i in range(len(arrays))], axis)
    return stacks


def _of_one_shape(name: str, arrays: list[Any]) -> list[Any]:
    xp, widest = namespace(arrays), max(arrays, key=np.ndim)
    if name == "table":  # Its axes are known only by their numbers.
        arrays = [x.reshape(x.shape + (1,) * (widest.ndim - x.ndim)) for x in arrays]
    else:  # Beside one with an axis of steps in front, another is the same at each step.
        arrays = [xp.broadcast_to(x, widest.shape[: -x.ndim] + x.shape) for x in arrays]
    shape, padding = np.max([x.shape for x in arrays], axis=0), _PADDING.get(name, np.nan)
    return [
        xp.pad(x, [(0, n) for n in shape - x.shape], constant_values=padding) if x.ndim else x
        for x in arrays
    ]
