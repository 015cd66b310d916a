"""From a flat list of transitions to padded outcome lists. Most importers end here."""

from typing import Any

import numpy as np

from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP


def from_transitions(
    shape: tuple[int, int],
    state: np.ndarray,
    action: np.ndarray,
    probability: np.ndarray,
    next_state: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    **fields: Any,
) -> MDP:
    """An MDP of `shape` [S, A]. Unless `legal` is given, a pair is legal if it has a transition."""
    states, actions = shape
    require_memory(24 * states * actions, f"a model of {states:,} states and {actions:,} actions")
    pair = state.astype(np.int64) * actions + action.astype(np.int64)
    counts = np.bincount(pair, minlength=states * actions)
    longest, names = divmod(int(counts.argmax()), actions), ("state_names", "action_names")
    row = [
        (fields.get(name) or range(max(shape)))[i] for name, i in zip(names, longest, strict=True)
    ]
    width = max(int(counts.max()), 1)
    require_memory(
        (3 * (5 + 2 * float_type().itemsize) + 8) * states * actions * width,
        f"padding {states * actions:,} pairs to the {width:,} outcomes "
        f"of state {row[0]!r}, action {row[1]!r}",
        "shorten that row, or pass it through extra states",
    )

    order = slice(None) if (pair[1:] >= pair[:-1]).all() else np.argsort(pair, kind="stable")
    del pair
    filled, legal = np.arange(width)[None] < counts[:, None], counts.reshape(shape) > 0
    del counts

    def padded(column: np.ndarray) -> np.ndarray:
        if filled.all():
            return column[order].reshape(states, actions, width)
        table = np.zeros(filled.shape, column.dtype)
        table[filled] = column[order]
        return table.reshape(states, actions, width)

    return MDP(
        next_state=padded(next_state),
        probability=padded(probability),
        reward=padded(reward),
        terminated=padded(terminated),
        **{"legal": legal} | fields,
    )
