"""Which metrics are asked for, and which of them apply to a learner."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from jaxrl_tabular.learners.players import each_player
from jaxrl_tabular.metrics.table import (
    DEFAULTS,
    PLANNING,
    TABLE,
    TOTALS,
    Need,
    needing,
    not_needing,
)
from jaxrl_tabular.model.game import Game
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import LinearValues, Tabulated

METRICS = not_needing(Need.BY_EPISODES)
RESULT_NAMES = (  # Those that any result may have
    *not_needing(Need.FEATURES | Need.BY_EPISODES | Need.GAME, DEFAULTS),
    *("q", "values", "action_probability", "horizon_q"),
    *("diverged", "target", "optimal_value", "policy_value_tolerance"),
    *("point", "seed", "step", "episode_step", "state", "action"),
)

OwnMetrics = tuple[tuple[str, Callable[..., Any]], ...]
Metrics = str | Mapping[str, Any] | Callable[..., Any] | Iterable[Any] | None


@dataclass(frozen=True)
class Selection:
    built_in: tuple[str, ...]
    own: OwnMetrics = ()
    by_default: bool = False  # Then what does not suit a model is left out.

    @classmethod
    def checked(cls, metrics: Metrics, by_episodes: bool = False) -> Self:
        known = tuple(TABLE) if by_episodes else not_needing(Need.BY_EPISODES)
        recorded = not_needing(Need.EPISODE_COUNT) if by_episodes else known
        if metrics is None:
            return cls(tuple(name for name in recorded if name in DEFAULTS), by_default=True)
        one = isinstance(metrics, str | Mapping) or not isinstance(metrics, Iterable)
        items: list[Any] = [metrics] if one else list(metrics)  # type: ignore[arg-type]
        names = [item for item in items if isinstance(item, str)]
        for name in (name for name in names if name not in known):
            if name in TABLE:
                raise ValueError(f"the metric {name!r} is for runs with episodes=")
            raise ValueError(f"there is no metric {name!r}; choose from {', '.join(known)}")
        own: dict[str, Callable[..., Any]] = {}
        for item in (item for item in items if not isinstance(item, str)):
            named = item if isinstance(item, Mapping) else {getattr(item, "__name__", "<"): item}
            for name, function in named.items():
                if not callable(function):
                    raise TypeError(f"a metric is a name or a function, not {function!r:.60}")
                if not isinstance(name, str) or name.startswith("<"):
                    raise ValueError("give this metric a name, as in {'size': function}")
                if "/" in name:
                    raise ValueError(f"a result cannot be saved with a / in the name {name!r}")
                if name in (*RESULT_NAMES, *names, *own):
                    raise ValueError(f"the name {name!r} is taken; give the metric another")
                own[name] = function
        return cls(tuple(name for name in recorded if name in names), tuple(own.items()))

    def suited_to(self, mdp: MDP) -> Self:
        if isinstance(mdp, Game):
            return self if mdp.num_players == 1 else self._among_rivals()
        if mdp.storage.is_listed:
            lacking = Need.NOTHING
        elif not mdp.storage.has_outcomes:
            lacking = PLANNING
            if not self.by_default and (refused := needing(lacking, self.built_in)):
                raise ValueError(
                    f"the metric {refused[0]!r} needs a model, and a simulator has none; "
                    'it can have "reward", "episodes" and metrics of your own'
                )
        elif self.by_default:  # Each value of a policy would be a solve of a huge model.
            lacking = Need.FEATURES | Need.POLICY_VALUE
        else:
            lacking = Need.FEATURES
        return replace(self, built_in=not_needing(lacking | Need.GAME, self.built_in))

    def _among_rivals(self) -> Self:
        lacking = Need.EXACT_TABLE | Need.FEATURES | Need.REGRET
        if not self.by_default and (refused := needing(lacking, self.built_in)):
            raise ValueError(
                f"the metric {refused[0]!r} needs an MDP that stays the same, which a game of "
                'several players is not; it can have "policy_value", "best_response_gap", '
                '"reward", "episodes" and metrics of your own'
            )
        return replace(self, built_in=not_needing(lacking, self.built_in))

    def built_in_for(self, learners: Any, targets: Any) -> tuple[str, ...]:
        """For a learner and its point's target, or for all of a game's."""
        lacking = Need.NOTHING
        for learner, target in each_player(learners, getattr(targets, "players", targets)):
            if not target.has_error:
                lacking |= Need.EXACT_TABLE
            if isinstance(target, Tabulated) and target.table_name != "q":
                lacking |= Need.POLICY_VALUE | Need.GAME
            if not isinstance(target, LinearValues):
                lacking |= Need.FEATURES
            if learner.is_synchronous:
                lacking |= TOTALS
        return not_needing(lacking, self.built_in)
