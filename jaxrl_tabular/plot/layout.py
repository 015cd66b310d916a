"""How an MDP's states and actions lie on a grid, as its own moves show."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from jaxrl_tabular.model.feasibility import dead_ends
from jaxrl_tabular.model.mdp import MDP, require_one_mdp

_STEPS = {"U": (-1, 0), "R": (0, 1), "D": (1, 0), "L": (0, -1)}


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]  # State `row * columns + column`, with row 0 on top
    moves: np.ndarray  # [4, 2]: each action's step in rows and columns
    active: np.ndarray  # [S]: where an agent can have to act

    @classmethod
    def of(cls, mdp: MDP, shape: tuple[int, int] | None, actions: str | None) -> Self:
        require_one_mdp(mdp)
        if mdp.num_actions != 4:
            raise ValueError(f"a grid world has 4 actions, but this MDP has {mdp.num_actions}")
        states = np.arange(mdp.num_states)
        state, action, target, chance, reward, ends = mdp.storage.listed().entries(mdp.available)
        entered = np.isin(states, target[~ends]) | (np.asarray(mdp.start) > 0)
        is_dead_end = dead_ends(np.asarray(mdp.legal), np.asarray(mdp.available))
        active = is_dead_end | (entered & np.isin(states, state[~ends | (reward != 0)]))
        shift = target - state
        chance = chance * (shift != 0) * active[state]

        if shape is None:
            jumps = np.bincount(np.abs(shift), chance, minlength=len(states) + 1)
            widths = [n for n in range(2, len(states)) if len(states) % n == 0 and jumps[n]]
            columns = max(widths, key=jumps.__getitem__, default=len(states))
            if jumps[1] + jumps[columns] < jumps.sum() / 3 or not jumps[1]:
                raise ValueError("the moves do not show a grid; give shape=(rows, columns)")
            shape = len(states) // columns, columns
        elif len(shape) != 2 or shape[0] * shape[1] != len(states):
            raise ValueError(f"shape must be (rows, columns) for {len(states)} states, not {shape}")

        steps = np.array(list(_STEPS.values()))
        if actions is None:
            along = [
                np.bincount(action, chance * (shift == step), 4) for step in steps @ (shape[1], 1)
            ]
            net = np.array(along) - np.roll(along, 2, axis=0)
            return cls(shape, steps[linear_sum_assignment(net.T, maximize=True)[1]], active)
        if sorted(actions.upper()) != sorted(_STEPS):
            raise ValueError(f"actions must order the letters U, R, D and L, not {actions!r}")
        return cls(shape, np.array([_STEPS[letter] for letter in actions.upper()]), active)
