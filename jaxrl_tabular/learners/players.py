"""The learners of a game, as one tree."""

from typing import Any

from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.protocol import Learner, target_of
from jaxrl_tabular.model.targets import Criterion, Target


class Targets(Target):
    """What each player aims at."""

    players: tuple[Target, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return " and ".join(dict.fromkeys(target.name for target in self.players))

    @property
    def criterion(self) -> Criterion:
        """One player's horizon ends the episode for all."""
        criteria = [target.criterion for target in self.players]
        return Criterion(
            horizon=next((x.horizon for x in criteria if x.horizon), None),
            average=all(x.average for x in criteria),
        )


class Players(Struct):
    """It stands where a run on an MDP has its learner. The run's memory is a tuple of theirs."""

    learners: tuple[Learner, ...]
    # [S] actions or [S, Ai] probabilities for a learner that predicts; the others act greedily.
    policies: tuple[Any, ...]

    is_synchronous = False

    @property
    def exploring_starts(self) -> bool:
        return any(learner.exploring_starts for learner in self.learners)

    def target(self) -> Targets:
        return Targets(players=tuple(target_of(learner) for learner in self.learners))

    def _arguments(self) -> dict[str, Any]:
        return {"learners": self.learners}

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> list[Learner]:
        """As a user gives them."""
        return list(arguments["learners"])


def each_player(learner: Any, *parts: Any) -> list[tuple[Any, ...]]:
    """Each learner beside its entry of each of the parts. On an MDP, the parts are its own."""
    if isinstance(learner, Players):
        return list(zip(learner.learners, *parts, strict=True))
    return [(learner, *parts)]
