"""Which metrics are asked for, and which of them apply to a learner."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import LinearValues

_ERRORS, TOTALS = ("value_error", "rms_error"), ("regret", "reward", "episodes")
_COMMON, LINEAR = ("policy_value", *_ERRORS, *TOTALS), ("rmspbe", "rmsve")
METRICS = (*_COMMON, *LINEAR)
_OF_EPISODES = "episode_return", "episode_length", "steps"
_WITHOUT_A_MODEL = "reward", "episodes", *_OF_EPISODES
RESULT_NAMES = (  # Those that any result may have
    *_COMMON,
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
        known = (*METRICS, *_OF_EPISODES) if by_episodes else METRICS
        recorded = tuple(name for name in known if not (by_episodes and name == "episodes"))
        if metrics is None:
            return cls(recorded, by_default=True)
        one = isinstance(metrics, str | Mapping) or not isinstance(metrics, Iterable)
        items: list[Any] = [metrics] if one else list(metrics)  # type: ignore[arg-type]
        names = [item for item in items if isinstance(item, str)]
        for name in (name for name in names if name not in known):
            if name in _OF_EPISODES:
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

    @property
    def needs_planning(self) -> bool:
        return bool(set(self.built_in) - set(_WITHOUT_A_MODEL))

    def suited_to(self, mdp: MDP) -> Self:
        if mdp.storage.is_listed:
            return self
        if mdp.storage.has_outcomes:  # Each of its scores would be a solve of a huge model.
            left_out = ["policy_value"] * self.by_default
        else:
            left_out = [name for name in self.built_in if name not in _WITHOUT_A_MODEL]
        if left_out and not self.by_default:
            raise ValueError(
                f"the metric {left_out[0]!r} needs a model, and a simulator has none; "
                'it can have "reward", "episodes" and metrics of your own'
            )
        return replace(
            self, built_in=tuple(x for x in self.built_in if x not in (*left_out, *LINEAR))
        )

    def built_in_for(self, learner: Learner) -> tuple[str, ...]:
        left_out = () if learner.target().has_error else _ERRORS
        unused = TOTALS if learner.is_synchronous else ()
        tabular = () if isinstance(learner.target(), LinearValues) else LINEAR
        return tuple(name for name in self.built_in if name not in (*left_out, *unused, *tabular))
