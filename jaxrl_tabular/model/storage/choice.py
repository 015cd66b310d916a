"""Which storage a model gets. What is given here has the right shapes, but is not yet validated."""

from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.model.storage.dense import Dense
from jaxrl_tabular.model.storage.lists import Lists
from jaxrl_tabular.model.storage.padded import Padded
from jaxrl_tabular.model.storage.ragged import Ragged

# Padded lists are the quickest to draw from, and stack with others of their shape.
_FEW_OUTCOMES, _MOST_PADDING = 2**18, 4


def from_lists(**columns: Any) -> Lists:
    """From [S, A, K] columns."""
    next_state, terminated, reward = (columns[x] for x in ("next_state", "terminated", "reward"))
    states, _, width = next_state.shape
    if (
        width == states
        and next_state.size > _FEW_OUTCOMES
        and not checks.is_traced(columns)
        and (next_state == np.arange(states)).all()
        and not terminated.any()
    ):
        reward = reward[..., :1] if (reward == reward[..., :1]).all() else reward
        return from_matrix(columns["probability"], reward)
    return Padded(**columns)


def from_matrix(probability: Any, reward: Any) -> Lists:
    """From [S, A, S] probabilities, and rewards like them or [S, A, 1]."""
    states = np.arange(len(probability), dtype=np.int32)[None, None]
    return Dense(next_state=states, probability=probability, reward=reward, terminated=states < 0)


def pads_cheaply(lengths: np.ndarray) -> bool:
    padded = lengths.size * max(int(lengths.max()), 1)
    return padded <= max(_FEW_OUTCOMES, _MOST_PADDING * np.maximum(lengths, 1).sum())


def from_entries(lengths: np.ndarray, **columns: Any) -> Lists:
    """From flat columns in the order of their pairs, and the [S, A] lengths of the lists."""
    flat, longest = lengths.reshape(-1), max(int(lengths.max()), 1)
    kept = np.maximum(flat, 1)
    if pads := pads_cheaply(lengths):
        filled = np.arange(longest)[None] < flat[:, None]
        filled = filled.reshape(*lengths.shape, longest)
    else:
        filled = np.repeat(flat > 0, kept)

    def placed(column: Any) -> Any:
        if filled.all():
            return column.reshape(filled.shape)
        if checks.is_traced(column):
            return namespace(column).zeros(filled.shape, column.dtype).at[filled].set(column)
        table = np.zeros(filled.shape, column.dtype)
        table[filled] = column
        return table

    columns = {name: placed(column) for name, column in columns.items()}
    if pads:
        return from_lists(**columns)
    return Ragged(
        **columns,
        offsets=np.concatenate([[0], np.cumsum(kept)]).astype(np.int32),
        pair=np.repeat(np.arange(flat.size, dtype=np.int32), kept),
        num_actions=lengths.shape[1],
        longest=longest,
    )
