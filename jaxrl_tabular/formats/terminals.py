"""The terminal states of a model that is given by matrices, and what they are worth."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.formats import matlab


@dataclass(frozen=True)
class Terminals:
    """Entering one that is worth 0 ends the episode.

    Any other has a single action, which pays its value and ends. So it is worth just that at any
    discount, and to a soft planner too.
    """

    mask: np.ndarray
    on_entry: np.ndarray
    values: Any  # [S]
    has_values: bool  # Whether the user has given them

    @classmethod
    def checked(cls, states: int, terminal: Any, terminal_values: Any) -> Self:
        if isinstance(terminal_values, Mapping) and terminal is None:
            terminal = list(terminal_values)
        listed = _listed(terminal, states)
        mask = np.bincount(listed, minlength=states) > 0
        if terminal_values is None:
            return cls(mask, mask, np.zeros(states), has_values=False)
        values = _values(terminal_values, listed, mask)
        return cls(
            mask, mask & (not checks.is_traced(values) and values == 0), values, has_values=True
        )

    def with_actions(self, legal: Any) -> Any:
        pays = (self.mask & ~self.on_entry)[:, None]
        return namespace(legal).where(pays, np.arange(legal.shape[1])[None] == 0, legal)

    def require_rewards_kept(self, state: np.ndarray, reward: Any, chance: Any = None) -> None:
        """A reward that only terminal states have is meant to count. A cost of every step is not.

        Rewards by transition come with their `chance`. They are a state's own if they are all one.
        """
        if self.has_values or not self.mask.any() or checks.is_traced(reward, chance):
            return
        state, reward, possible = np.broadcast_arrays(state, reward, chance is None or chance > 0)
        own, paid = (x[self.mask[state] & possible] for x in (state, reward))
        lost, some = (paid != 0) & np.isfinite(paid), np.zeros(len(self.mask))
        if chance is not None:
            some[own] = paid
            lost &= ~np.isin(own, own[paid != some[own]])
        if lost.any() and (lost := lost & ~np.isin(paid, reward[~self.mask[state]])).any():
            raise ValueError(
                f"the terminal state {own[lost][0]} has the reward {paid[lost][0]:g}, which "
                "would never be paid, since entering it ends the episode; if it is worth that, "
                "give terminal_values, and if it is worth nothing, terminal_values=0"
            )


def _listed(terminal: Any, states: int) -> np.ndarray:
    given = () if terminal is None else sorted(terminal) if isinstance(terminal, set) else terminal
    listed = np.atleast_1d(checks.numeric_array("terminal", matlab.vector(given)))
    if listed.shape == (states,) and _is_mask(listed, is_array=hasattr(given, "shape")):
        return np.flatnonzero(listed)
    if listed.size and (
        listed.dtype == bool or np.isin(np.arange(states), listed).sum() != listed.size
    ):
        raise ValueError(
            f"terminal must be distinct states from 0 to {states - 1}, or {states} booleans"
        )
    return listed.reshape(-1).astype(int)


def _is_mask(numbers: np.ndarray, *, is_array: bool) -> bool:
    """Of S numbers. In an array from a file, such as MATLAB's, truth values are 0 and 1."""
    if numbers.dtype == bool:
        return True
    if not np.isin(numbers, (0, 1)).all():
        return False
    if sorted(numbers) != list(range(len(numbers))):
        return True
    if is_array:
        raise ValueError(
            f"terminal is {numbers.tolist()}, which may be a mask or a list of states; "
            "give it as booleans or as a list of integers"
        )
    return False


def _values(given: Any, listed: np.ndarray, mask: np.ndarray) -> Any:
    if not len(listed):
        raise ValueError("terminal_values needs terminal, to say which states they are for")
    if isinstance(given, Mapping):
        if others := given.keys() - set(listed.tolist()):
            raise ValueError(f"terminal_values has {others.pop()!r}, which is no terminal state")
        given = [given.get(state, 0) for state in listed.tolist()]
    given = checks.numeric_array("terminal_values", matlab.number_or_vector(given))
    if given.shape == listed.shape:
        place = np.zeros(len(mask), int)
        place[listed] = np.arange(len(listed))
        given = given[place]
    elif given.shape not in ((), mask.shape):
        raise ValueError(
            f"terminal_values must be one number, {len(listed)} for the terminal states, or "
            f"{len(mask)} for all, not of shape {given.shape}"
        )
    values = namespace(given).where(mask, given, 0.0)
    if not checks.is_traced(values) and not (finite := np.isfinite(values)).all():
        raise ValueError(f"terminal_values must be finite, but state {finite.argmin()}'s is not")
    return values
