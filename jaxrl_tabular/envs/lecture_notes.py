"""Small problems from lecture notes by Greenwald and by Gould."""

from typing import Any

from jaxrl_tabular.envs.building import Listed, numbered
from jaxrl_tabular.envs.grids import moved
from jaxrl_tabular.envs.textbook import random_walk
from jaxrl_tabular.formats.grid import MOVES
from jaxrl_tabular.formats.outcomes import from_outcomes
from jaxrl_tabular.model.mdp import MDP


def greenwald_maze(*, discount: Any = 0.9) -> MDP:
    """Greenwald, section 4.5: cells C E F above A B D, where entering F pays 100 and ends.

    The layout is inferred from the notes' tables, and the start in A is our choice.
    """
    cells = "ABCDEF"
    neighbours = "-BC-", "ADE-", "-E-A", "B-F-", "CF-B"  # To the left, right, up and down

    def outcomes(state: int, action: int) -> Listed:
        cell = neighbours[state][action]
        return [] if cell == "-" else [(1, cells.index(cell), 100 * (cell == "F"))]

    mdp = numbered(outcomes, 6, "lrud", terminal={5}, start=0, discount=discount)
    return mdp.replace(state_names=tuple(cells))


def gamblers_ruin_stand_in(*, win: float = 1 / 3, discount: Any = 1.0) -> MDP:
    """A stand-in for Greenwald's section 3.3, whose model we do not have.

    A capital of 2 goes up or down by 1 until it is 0, or 4, which pays 1.
    """
    return random_walk(3, right=win, discount=discount)


def gould_grid_stand_in(*, discount: Any = 1.0) -> MDP:
    """A stand-in for Gould's section 10.3, whose rewards we do not have.

    On a 4 x 4 grid each move costs 1, and moves off it are illegal. The last cell has only action
    0, which pays 10 and ends.
    """

    def outcomes(state: int, action: int) -> Listed:
        if state == 15:
            return [] if action else [(1, 15, 10, True)]
        reached = moved(state, action, (4, 4))
        return [] if reached == state else [(1, reached, -1, False)]

    P = [[outcomes(state, action) for action in range(4)] for state in range(16)]
    return from_outcomes(P, start=0, discount=discount).replace(action_names=tuple(MOVES))
