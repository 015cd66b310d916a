"""The built-in metrics, each in one entry.

Reading a stored result imports this file, so it must not import the planners or the compiler.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax import Array

    from jaxrl_tabular.core.numerics import Counter
    from jaxrl_tabular.metrics.games import ScoredGame
    from jaxrl_tabular.metrics.scores import ScoredRun


class Need(enum.Flag):
    """What a metric reads. That decides where it applies, and what runs keep for it."""

    NOTHING = 0
    POLICY_VALUE = enum.auto()  # The greedy policy is evaluated at each log point.
    EXACT_TABLE = enum.auto()  # The learner's table estimates one that planning can give.
    FEATURES = enum.auto()  # The learner is linear, and the model is stored.
    REGRET = enum.auto()  # This and the next two are totals, to which every step adds.
    REWARD = enum.auto()
    EPISODE_COUNT = enum.auto()
    BY_EPISODES = enum.auto()  # The run's length is given as `episodes=`.
    GAME = enum.auto()  # The model is a game.


TOTALS = Need.REGRET | Need.REWARD | Need.EPISODE_COUNT
PLANNING = Need.POLICY_VALUE | Need.EXACT_TABLE | Need.FEATURES | Need.REGRET


@dataclass(frozen=True)
class Metric:
    name: str
    label: str  # For `jaxrl-tabular list`
    compute: Callable[[Any], Any]  # In JAX: a `ScoredRun`'s number, or a `ScoredGame`'s [N]
    needs: Need
    higher_is_better: bool | None = None
    is_count: bool = False  # It gives a `Counter`, which results show as an integer.
    is_length: bool = False  # A capped run would have been longest.
    is_common: bool = False  # In a game it is one number, and not one for each player.
    has_optimum: bool = False  # Results give its best value, and a bound on its numerical error.


TABLE: dict[str, Metric] = {}  # In the order of a result's variables


def _metric(label: str, needs: Need, **facts: bool) -> Callable[[Any], Metric]:
    def enter(compute: Any) -> Metric:
        TABLE[compute.__name__] = metric = Metric(compute.__name__, label, compute, needs, **facts)
        return metric

    return enter


@_metric("The greedy policy's value", Need.POLICY_VALUE, higher_is_better=True, has_optimum=True)
def policy_value(run: ScoredRun) -> Array:
    return run.evaluation.start_value


@_metric("The table's largest error", Need.EXACT_TABLE, higher_is_better=False)
def value_error(run: ScoredRun) -> Array:
    return run.errors.largest


@_metric("The table's root-mean-square error", Need.EXACT_TABLE, higher_is_better=False)
def rms_error(run: ScoredRun) -> Array:
    return run.errors.rms


@_metric("The sum of V*(s) - Q*(s, a) over the actions taken", Need.REGRET, higher_is_better=False)
def regret(run: ScoredRun) -> Array:
    return run.totals.regret


@_metric("The sum of the rewards", Need.REWARD, higher_is_better=True)
def reward(run: ScoredRun) -> Array:
    return run.totals.reward


@_metric(
    "The number of episodes that have ended", Need.EPISODE_COUNT, is_count=True, is_common=True
)
def episodes(run: ScoredRun) -> Counter:
    return run.totals.episodes


@_metric("The root-mean-square projected Bellman error", Need.FEATURES, higher_is_better=False)
def rmspbe(run: ScoredRun) -> Array:
    return run.projection.bellman_error(run.mdp, run.table, run.reference.table)


@_metric("The root-mean-square error of linear values", Need.FEATURES, higher_is_better=False)
def rmsve(run: ScoredRun) -> Array:
    return run.projection.value_error(run.table, run.reference.table)


@_metric("The sum of the latest episode's rewards", Need.BY_EPISODES, higher_is_better=True)
def episode_return(run: ScoredRun) -> Array:
    return run.totals.episode_return


@_metric(
    "The number of the latest episode's steps", Need.BY_EPISODES, is_length=True, is_common=True
)
def episode_length(run: ScoredRun) -> Array:
    return run.totals.episode_length


@_metric("The number of steps", Need.BY_EPISODES, is_length=True, is_common=True)
def steps(run: ScoredRun) -> Array:
    return run.totals.steps


@_metric("The most that a player could gain by deviating alone", Need.GAME, higher_is_better=False)
def best_response_gap(run: ScoredGame) -> Array:
    return run.best_response_gap


# A stored sweep resumes only with the metrics that it began with, so the defaults cannot grow.
# A new entry goes below this line, and is recorded when it is asked for.
DEFAULTS = tuple(TABLE)


def needs_of(names: Collection[str]) -> Need:
    needs = Need.NOTHING
    for name in names:
        needs |= TABLE[name].needs
    return needs


def needing(needs: Need, names: Collection[str] = TABLE) -> tuple[str, ...]:
    """Those of the `names` that have any of these needs."""
    return tuple(name for name in TABLE if name in names and TABLE[name].needs & needs)


def not_needing(needs: Need, names: Collection[str] = TABLE) -> tuple[str, ...]:
    return tuple(name for name in names if not TABLE[name].needs & needs)
