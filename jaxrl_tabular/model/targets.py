"""What a learner aims at, which decides how it is scored."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxrl_tabular.core.structs import Struct, optional, static


@dataclass(frozen=True)
class Criterion:
    """What is maximised: by default the discounted sum of all rewards."""

    horizon: int | None = None
    average: bool = False


class Target(Struct):
    name: ClassVar[str]
    table_name: ClassVar[str] = "q"
    has_error: ClassVar[bool] = True  # Whether the learner's table estimates one that is known

    @property
    def criterion(self) -> Criterion:
        return Criterion()

    def table_axes(self, states: int, actions: int) -> dict[str, int]:
        return {"state": states, "action": actions}


class OptimalQ(Target):
    """Q*."""

    name: ClassVar[str] = "optimal Q"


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
