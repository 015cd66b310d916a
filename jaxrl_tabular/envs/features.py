"""The [S, d] features that papers use with the classic problems."""

import numpy as np

from jaxrl_tabular.envs.building import size

_WALKS = "tabular", "inverted", "dependent"


def baird() -> np.ndarray:
    """Eight features for seven states.

    The book starts their weights at (1, 1, 1, 1, 1, 1, 10, 1).
    """
    return np.column_stack([np.diag([2.0] * 6 + [1]), [1] * 6 + [2]])


def boyan_chain(states: int = 13) -> np.ndarray:
    """Each peaks at one of every four states, from the start down, and falls to 0 at the next."""
    peaks = np.arange(size("states", states, 2) - 1, -4, -4)
    return np.maximum(1 - np.abs(np.arange(states)[:, None] - peaks) / 4, 0)


def random_walk(kind: str = "tabular", states: int = 5) -> np.ndarray:
    """Those of Sutton et al. (2009), in rows of length 1. The two ends have rows of 0.

    `"tabular"` has a feature for each state, and `"inverted"` one that all the others have.
    `"dependent"` has only half as many, which each cover a run of states.
    """
    if kind not in _WALKS:
        raise ValueError(f"kind must be one of {', '.join(_WALKS)}, not {kind!r}")
    own, count = np.eye(size("states", states, 2)), states // 2 + 1
    ahead = np.arange(states)[:, None] - np.arange(count)
    rows = {
        "tabular": own,
        "inverted": 1 - own,
        "dependent": 1.0 * ((ahead >= 0) & (ahead <= states - count)),
    }[kind]
    return np.pad(rows / np.linalg.norm(rows, axis=1, keepdims=True), [(1, 1), (0, 0)])
