"""What a learner aims at, which decides how it is scored."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.structs import Struct, optional, static
from jaxrl_tabular.model.mdp import MDP

NO_TABLE = (0,)  # The shape that stands for the table of a learner that has none


@dataclass(frozen=True)
class Criterion:
    """What is maximised: by default the discounted sum of all rewards."""

    horizon: int | None = None
    average: bool = False


class Target(Struct):
    """What a learner's table estimates. A subclass of your own defines `answer`, and a `name`."""

    name: ClassVar[str]
    table_name: ClassVar[str] = "q"
    has_error: ClassVar[bool] = True  # Whether the learner's table estimates one that is known

    def answer(self, mdp: MDP) -> Any:
        """The exact table, in the shape of the learner's. An entry of -inf is not scored.

        It may use NumPy, unless `train` is given a traced model or traced fields.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no answer(mdp); for a built-in target, use its planner"
        )

    @property
    def criterion(self) -> Criterion:
        return Criterion()

    def table_axes(self, states: int, actions: int) -> dict[str, int]:
        return {"state": states, "action": actions}


class OptimalQ(Target):
    """Q*; or with an `ambiguity`, the Q of `solve(mdp, ambiguity=)`."""

    name: ClassVar[str] = "optimal Q"
    ambiguity: Any = optional(default=None)


class EpsilonGreedyQ(Target):
    """Q of the best policy that takes a uniformly random legal action with chance `epsilon`."""

    name: ClassVar[str] = "best epsilon-greedy Q"
    epsilon: Any


class OfPolicy(Target):
    """`policy` is [S] actions or [S, A] probabilities. So is `behaviour`, if that is what acts."""

    policy: Any
    behaviour: Any = optional(default=None)

    @property
    def acting(self) -> Any:
        return self.policy if self.behaviour is None else self.behaviour


class PolicyValues(OfPolicy):
    """V of `policy`, which is [S] actions or [S, A] probabilities."""

    name: ClassVar[str] = "V of the policy"
    table_name: ClassVar[str] = "values"

    def table_axes(self, states: int, actions: int) -> dict[str, int]:
        return {"state": states}


class LinearValues(PolicyValues):
    """V of `policy`, as weights times the [S, d] `features`. It adds `rmspbe` and `rmsve`."""

    features: Any


class PolicyQ(OfPolicy):
    """Q of `policy`, at the pairs that `behaviour` takes."""

    name: ClassVar[str] = "Q of the policy"


class OptimalPolicy(Target):
    """A best policy. The table holds [S, A] probabilities."""

    name: ClassVar[str] = "optimal policy"
    table_name: ClassVar[str] = "action_probability"
    has_error: ClassVar[bool] = False


class AverageRewardQ(Target):
    """Q of the best reward per step, which is defined up to a constant."""

    name: ClassVar[str] = "optimal differential Q"

    @property
    def criterion(self) -> Criterion:
        return Criterion(average=True)


class HorizonPolicy(Target):
    """A best policy for episodes of `horizon` steps. The table, [H, S, A], ranks the actions."""

    name: ClassVar[str] = "optimal finite-horizon policy"
    table_name: ClassVar[str] = "horizon_q"
    has_error: ClassVar[bool] = False
    horizon: int = static()

    @property
    def criterion(self) -> Criterion:
        return Criterion(horizon=self.horizon)

    def table_axes(self, states: int, actions: int) -> dict[str, int]:
        return {"episode_step": self.horizon, "state": states, "action": actions}


class NoTarget(Target):
    """It stands for a learner's None."""

    name: ClassVar[str] = "none"
    has_error: ClassVar[bool] = False


BUILT_IN = (
    OptimalQ,
    EpsilonGreedyQ,
    OfPolicy,
    OptimalPolicy,
    AverageRewardQ,
    HorizonPolicy,
    NoTarget,
)


class Tabulated(Target):
    """What runs keep of a target that users' code defines: its table, and none of that code."""

    table: Any = None  # Until it is known, or if no metric needs it
    acting: Any = None  # As in `OfPolicy`
    name: str = static()  # type: ignore[misc]
    table_name: str = static()  # type: ignore[misc]
    has_error: bool = static()  # type: ignore[misc]
    shape: tuple[int, ...] = static()
    maximised: Criterion = static()

    @property
    def criterion(self) -> Criterion:
        return self.maximised

    def table_axes(self, states: int, actions: int) -> dict[str, int]:
        if self.table_name == "table":
            return {f"table_axis_{i}": length for i, length in enumerate(self.shape)}
        return dict(zip(("state", "action"), self.shape, strict=False))

    def _arguments(self) -> dict[str, Any]:
        """A record knows it by its numbers, so it notices any edit that changes them."""
        return {"name": self.name, "answer": None if self.table is None else digest(self.table)}


def has_own_answer(target: Target) -> bool:
    return type(target).answer is not Target.answer


def has_table(target: Target) -> bool:
    return not (isinstance(target, Tabulated) and target.shape == NO_TABLE)


def is_open(target: Target) -> bool:
    """Whether the learner's table may have any shape."""
    return has_own_answer(target) or isinstance(target, NoTarget)


def with_shape(target: Target, shape: tuple[int, ...], pairs: tuple[int, ...]) -> Target:
    """One that `is_open` becomes `Tabulated`, with no name yet. `pairs` is [S, A]."""
    if not is_open(target):
        return target
    table_name = "table"
    if shape == pairs and target.table_name == "q":
        table_name = "q"
    elif shape == pairs[:1] and target.table_name != "table":
        table_name = "values"
    return Tabulated(
        name="",
        table_name=table_name,
        has_error=has_own_answer(target),
        shape=shape,
        maximised=target.criterion,
    )
