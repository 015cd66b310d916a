"""A game's outcomes: padded lists over joint actions, with a reward for each player."""

import math
from typing import Any, ClassVar, NoReturn

from jax import Array

from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.storage.padded import AliasDraws, Padded
from jaxrl_tabular.model.storage.protocol import Storage

_WORDS_IN_A_LOAD = 4


def refuse_game() -> NoReturn:
    raise TypeError(
        "expected an MDP, not a Game, which only train and sweep take; "
        "game.against(policies) gives the MDP that one player faces"
    )


class JointDraws(Struct):
    """A row has the destination, and then each player's reward."""

    lists: AliasDraws
    repeats: bool = static()  # Whether several states share a list

    def draw(self, key: Array, state: Array, action: Array) -> Array:
        return self.lists.draw(key, state % len(self.lists.rows) if self.repeats else state, action)


class Joint(Storage):
    """The columns are [R, A, K], and state s has the outcomes of row s % R.

    A repeated game has fewer rows than states, since its oldest joint action decides nothing. Its
    actions are all legal.
    """

    next_state: Any
    probability: Any
    reward: Any  # [N, R, A, K]
    terminated: Any
    states: int = static()
    action_counts: tuple[int, ...] = static()

    is_stored: ClassVar[bool] = True
    is_listed: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.states, math.prod(self.action_counts), self.probability.shape[-1]

    @property
    def rows(self) -> int:
        return self.probability.shape[-3]

    def by_player(self) -> list[Padded]:
        """The rows, with each one's rewards."""
        common = {x: getattr(self, x) for x in ("next_state", "probability", "terminated")}
        return [Padded(**common, reward=reward) for reward in self.reward]

    def listed(self) -> NoReturn:
        refuse_game()

    def available(self, legal: Any) -> Any:
        return legal

    def extent(self, available: Any) -> tuple[Any, Any]:
        """The range is [N, 2]."""
        found = [lists.extent(available[: self.rows]) for lists in self.by_player()]
        ranges, ends = zip(*found, strict=True)
        return namespace(ranges).stack(ranges), ends[0]

    def is_valid(self, available: Array, terminal: Array) -> Array:
        each = [lists.is_valid(available[: self.rows], terminal) for lists in self.by_player()]
        return namespace(each).stack(each).all()

    def drawn(self, available: Any, refused: Any) -> JointDraws:
        own = available[: self.rows], refused[: self.rows], self.states
        each: list[Any] = [lists.drawn(*own) for lists in self.by_player()]
        xp = namespace(each)
        rows = xp.concatenate([each[0].rows, *(x.rows[..., 1:] for x in each[1:])], axis=-1)
        rows = xp.pad(rows, [(0, 0)] * 3 + [(0, -rows.shape[-1] % _WORDS_IN_A_LOAD)])
        return JointDraws(lists=each[0].replace(rows=rows), repeats=self.rows < self.states)
