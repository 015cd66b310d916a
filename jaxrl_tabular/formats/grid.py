"""A grid world drawn in text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.model.mdp import MDP

MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}


def from_grid(
    drawing: str | list[str],
    *,
    discount: Any,
    step_reward: float = 0.0,
    rewards: Mapping[str, float] | None = None,
    terminal: str = "GH",
    slip: float = 0.0,
    time_limit: Any = None,
) -> MDP:
    """Build an MDP from rows of characters. Spaces, empty lines and letter case are ignored.

    `#` is a wall, `.` or `F` is floor, `S` is a start, `G` is a goal and `H` is a hole. A cell is
    state `row * width + column`, and the actions are up, right, down and left. A move into a wall
    or off the grid stays put. Without an `S`, any cell that is no wall or terminal is a start.

    Args:
        drawing: The rows, as one text or a list.
        discount: From 0 to 1. Over a finite horizon it may be larger.
        step_reward: What every move pays.
        rewards: What a move that lands on each character pays besides; by default `{"G": 1}`.
            Any character may be given a meaning here.
        terminal: The characters at which an episode ends.
        slip: The chance of moving to one side or the other of the way meant.
        time_limit: As for `MDP`.
    """
    rewards = {"G": 1.0} if rewards is None else dict(rewards)
    if long := [mark for mark in rewards if not isinstance(mark, str) or len(mark) != 1]:
        raise ValueError(f"the keys of rewards must be single characters, not {long[0]!r}")
    if len({mark.upper() for mark in rewards}) < len(rewards):
        raise ValueError("the keys of rewards must differ in more than letter case")
    rewards, terminal = (
        {mark.upper(): pay for mark, pay in rewards.items()},
        "".join(terminal).upper(),
    )
    cells = _cells(drawing, {*"#.FSGH", *rewards, *terminal})
    marks, slip = cells.ravel(), checks.fraction("slip", slip)
    ends, states = np.isin(marks, list(terminal)), np.arange(cells.size)
    still = ends | (marks == "#")
    starts = marks == "S" if "S" in marks else ~still
    if not starts.any():
        raise ValueError("the grid has no cell to start in")

    row, column = np.divmod(states, cells.shape[1])
    moved = np.stack(
        [
            np.ravel_multi_index((row + down, column + right), cells.shape, "clip")
            for down, right in MOVES.values()
        ],
        axis=1,
    )
    moved = np.where((marks[moved] == "#") | still[:, None], states[:, None], moved)
    turns, chances = (
        ([0], [1.0]) if checks.is_known(slip, 0) else ([0, -1, 1], [1 - slip, slip / 2, slip / 2])
    )
    next_state = moved[:, (np.arange(4)[:, None] + turns) % 4]
    pay = (
        step_reward
        + sum(value * (marks == mark) for mark, value in rewards.items())
        + np.zeros(cells.size)
    )
    return MDP(
        next_state=next_state,
        probability=checks.numeric_array("slip", chances)[None, None] * np.ones(next_state.shape),
        reward=pay[next_state] * ~still[:, None, None] + 0.0,
        terminated=still[next_state],
        start=starts / starts.sum(),
        discount=discount,
        time_limit=time_limit,
        action_names=tuple(MOVES),
    )


def _cells(drawing: str | list[str], known: set[str]) -> np.ndarray:
    lines = drawing.splitlines() if isinstance(drawing, str) else drawing
    rows = [row for line in lines if (row := "".join("".join(line).upper().split()))]
    if not rows:
        raise ValueError("the grid is empty")
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"row {number} of the grid has {len(row)} cells, but row 1 has {len(rows[0])}; "
                "draw floor as '.', since spaces are ignored"
            )
        if unknown := sorted(set(row) - known):
            raise ValueError(
                f"row {number} of the grid has the unknown character {unknown[0]!r}; "
                "give it a meaning in rewards or terminal"
            )
    return np.array([list(row) for row in rows])
