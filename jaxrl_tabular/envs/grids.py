"""Grid worlds from textbooks. Cells and actions are numbered as by `from_grid`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.envs.building import Listed, numbered, size
from jaxrl_tabular.formats.grid import MOVES, from_grid
from jaxrl_tabular.model.mdp import MDP


def moved(state: int, action: int, shape: tuple[int, int], lift: int = 0) -> int:
    (row, column), (down, right) = divmod(state, shape[1]), list(MOVES.values())[action]
    return int(np.ravel_multi_index((row + down - lift, column + right), shape, "clip"))


def gridworld_5x5(*, discount: Any = 0.9) -> MDP:
    """Sutton and Barto, Figure 3.2: two cells pay and teleport, and the edge costs 1."""
    jumps = {1: (21, 10), 3: (13, 5)}

    def outcomes(state: int, action: int) -> Listed:
        reached = moved(state, action, (5, 5))
        return [(1, *jumps.get(state, (reached, -(reached == state))))]

    return numbered(outcomes, 25, MOVES, discount=discount)


def gridworld_4x4(*, discount: Any = 1.0) -> MDP:
    """Sutton and Barto, Figure 4.1: each move costs 1 until one of two corners is reached."""
    return from_grid(
        ["G...", "....", "....", "...G"], step_reward=-1, rewards={}, discount=discount
    )


def windy_gridworld(
    *, wind: Sequence[int] = (0, 0, 0, 1, 1, 1, 2, 2, 1, 0), discount: Any = 1.0
) -> MDP:
    """Sutton and Barto, Example 6.5: the wind of the column being left adds rows upward."""
    if len(wind) != 10:
        raise ValueError(f"wind needs a strength for each of the 10 columns, not {len(wind)}")

    def outcomes(state: int, action: int) -> Listed:
        return [(1, moved(state, action, (7, 10), wind[state % 10]), -1)]

    return numbered(outcomes, 70, MOVES, terminal={37}, start=30, discount=discount)


def cliff(*, rows: int = 4, columns: int = 12, fall: float = -100.0, discount: Any = 1.0) -> MDP:
    """Sutton and Barto, Example 6.6: a step off the cliff pays `fall` and returns to the start."""
    shape = rows, columns = size("rows", rows, 2), size("columns", columns, 2)
    start, goal = (rows - 1) * columns, rows * columns - 1

    def outcomes(state: int, action: int) -> Listed:
        reached = moved(state, action, shape)
        return [(1, start, fall) if start < reached < goal else (1, reached, -1)]

    return numbered(
        outcomes,
        goal + 1,
        MOVES,
        terminal=range(start + 1, goal + 1),
        start=start,
        discount=discount,
    )


def dyna_maze(*, discount: Any = 0.95) -> MDP:
    """Sutton and Barto, Example 8.1: the goal pays 1, and is 14 steps away."""
    drawing = """
        .......#G
        ..#....#.
        S.#....#.
        ..#......
        .....#...
        .........
    """
    return from_grid(drawing, discount=discount)


def four_rooms(*, slip: float = 1 / 3, discount: Any = 0.9) -> MDP:
    """Sutton, Precup and Singh (1999): the east hallway pays 1, and any other cell is a start.

    With chance `slip`, a move goes in one of the other three directions.
    """
    drawing = """
        .....#.....
        .....#.....
        ...........
        .....#.....
        .....#.....
        #.####.....
        .....###G##
        .....#.....
        .....#.....
        ...........
        .....#.....
    """
    certain, slip = from_grid(drawing, discount=discount), checks.fraction("slip", slip)
    columns = {
        name: np.asarray(getattr(certain, name)).transpose(0, 2, 1).repeat(4, axis=1)
        for name in ("next_state", "reward", "terminated")
    }
    chances = slip / 3 + (1 - 4 * slip / 3) * np.eye(4)
    return certain.replace(probability=chances * np.ones((certain.num_states, 1, 1)), **columns)


def russell_norvig_4x3(
    *, step_reward: float = -0.04, slip: float = 0.2, discount: Any = 1.0
) -> MDP:
    """Russell and Norvig, Figure 17.3. Rewards are for the state being left, the two exits too."""
    mdp = from_grid(["...G", ".#.H", "S..."], slip=slip, discount=discount)
    pay = [{3: 1, 5: 0, 7: -1}.get(state, step_reward) for state in range(12)]
    ones = np.ones(mdp.reward.shape, bool)
    return mdp.replace(
        reward=np.reshape(pay, (12, 1, 1)) * ones,
        terminated=np.isin(range(12), (3, 5, 7))[:, None, None] & ones,
    )
