"""The arguments that `train` and `sweep` share, checked."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.core import checks, wording
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.randomness import is_key
from jaxrl_tabular.engines import checked_engine
from jaxrl_tabular.learners.parts.schedules import counts_used
from jaxrl_tabular.learners.players import Players
from jaxrl_tabular.learners.protocol import FORWARD_THE_FLAGS, Learner, target_of
from jaxrl_tabular.model.targets import BUILT_IN, OfPolicy, Target, has_own_answer
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.dead_ends import require_no_dead_end
from jaxrl_tabular.runs.selection import Selection
from jaxrl_tabular.runs.stopping import Limits
from jaxrl_tabular.runs.until import StablePolicy, Until, checked_until

MOST_LOG_POINTS = 10_000_000
_HOLD_NO_LEARNER = {float, int, type(None), np.ndarray}
_LEAST_CAP, _STEPS_PER_EPISODE, _LARGEST_CAP = 1_000_000, 10_000, 2**31 - 1


@dataclass(frozen=True)
class Settings:
    log_steps: tuple[int, ...]  # Steps or episodes, increasing; the last is the length of the run.
    metrics: Selection
    engine: str
    cap: int | None  # The most steps, if episodes are counted
    until: Until

    @classmethod
    def checked(
        cls,
        steps: Any,
        log_points: Any,
        metrics: Any,
        engine: str,
        episodes: Any = None,
        until: Any = None,
    ) -> Self:
        if steps is None and episodes is None:
            raise TypeError("give the length of a run, as steps= or episodes=")
        if episodes is None:
            length, cap = checks.whole_number("steps", steps, least=1, most=2**63 - 1), None
        else:
            length = checks.whole_number("episodes", episodes, least=1, most=_LARGEST_CAP)
            usual = min(max(_LEAST_CAP, _STEPS_PER_EPISODE * length), _LARGEST_CAP)
            cap = usual if steps is None else steps
            cap = checks.whole_number("with episodes, steps", cap, least=1, most=_LARGEST_CAP)
        metrics = Selection.checked(metrics, by_episodes=cap is not None)
        log_steps = _log_steps(length, log_points)
        return cls(log_steps, metrics, checked_engine(engine), cap, checked_until(until))

    @property
    def limits(self) -> Limits:
        return Limits(self.cap, self.until.steps if isinstance(self.until, StablePolicy) else None)

    @property
    def axis(self) -> str:
        return "step" if self.cap is None else "episode"

    def after(self, earlier: Sequence[int], axis: str) -> Self:
        """For runs that go on, and whose `earlier` log points were along that axis."""
        if axis != self.axis:
            raise ValueError(f"these runs were made by {axis}s, so resume them with {axis}s=")
        if self.log_steps[-1] <= earlier[-1]:
            raise ValueError(
                f"{axis}s counts those made so far too, so it must be more than {earlier[-1]:,}"
            )
        return replace(self, log_steps=(*earlier, *(x for x in self.log_steps if x > earlier[-1])))


def _log_steps(steps: int, log_points: Any) -> tuple[int, ...]:
    if np.ndim(log_points) == 0:
        count = checks.whole_number("log_points", log_points, least=1, most=MOST_LOG_POINTS)
        count = min(count, steps)
        return tuple(steps * point // count for point in range(1, count + 1))
    rounded = (
        np.rint(n) if isinstance(n, float | np.floating) else n for n in np.asarray(log_points)
    )
    chosen = {checks.whole_number("each of log_points", n, least=0, most=steps) for n in rounded}
    return tuple(sorted(chosen | {steps}))


def checked_learner(
    task: Task,
    learner: Any,
    *,
    acts: bool = True,
    is_only_task: bool = True,
    kept: Callable[[Any], Any] = lambda x: x,
) -> Any:
    """The learner with arrays for leaves, or a game's `Players`, once they suit the task.

    The arrays are copies, since `setup` may refill its own. `kept` may swap one for its equal.
    Unless this `is_only_task` for its memory, that keeps room for episodes of any length.
    """
    if task.players:
        return _checked_players(task, learner, is_only_task=is_only_task, kept=kept)
    if not isinstance(learner, Learner):
        raise TypeError(f"expected a learner such as QLearning(step_size=0.1), not {learner!r}")
    if "needs_next_action" in vars(learner):
        raise TypeError("set needs_next_action without a type annotation, which makes it a field")
    _require_starts_forwarded(learner)
    _require_suitable(target := target_of(learner), task)
    learner.check(task)
    require_no_dead_end(learner, task)
    if acts and task.is_known:
        _require_episodes(learner, target, task)
    leaves, structure = jax.tree.flatten(learner._fitted(task if is_only_task else None))

    def as_array(number: int, leaf: Any) -> Any:
        if type(leaf) is float:
            return np.array(leaf, number_type)
        if not isinstance(leaf, np.ndarray):
            if is_key(leaf):
                return leaf
            if checks.is_traced(leaf):
                return jnp.asarray(leaf, leaf.dtype)
        if (array := np.asarray(leaf)).dtype.kind not in "biuf":
            path = jax.tree_util.keystr(jax.tree.leaves_with_path(learner)[number][0])
            name = f"{type(learner).__name__}{path}, unless it is declared with static(),"
            checks.numeric_array(name, leaf)
        return kept(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)))

    number_type = float_type()
    return jax.tree.unflatten(structure, itertools.starmap(as_array, enumerate(leaves)))


def _checked_players(task: Task, learners: Any, **options: Any) -> Players:
    if not isinstance(learners, list | tuple):
        raise TypeError(
            f"a game needs a list with a learner for each of its {len(task.players)} players, "
            f"not {learners!r:.60}"
        )
    if len(learners) != len(task.players):
        raise ValueError(
            f"this game has {len(task.players)} players, and so needs as many learners, "
            f"not {len(learners)}"
        )
    checked = []
    for player, (own, learner) in enumerate(zip(task.players, learners, strict=True)):
        try:
            checked.append(checked_learner(own, learner, **options))
            if learner.is_synchronous:
                raise TypeError(f"{type(learner).__name__} is synchronous, so it plays no game")
        except Exception as error:
            error.add_note(f"for player {player}")
            raise
    targets = [target_of(learner) for learner in checked]
    _require_one_horizon({target.criterion.horizon for target in targets}, task)
    policies = tuple(x.policy if isinstance(x, OfPolicy) else None for x in targets)
    return Players(learners=tuple(checked), policies=policies)


def _require_one_horizon(horizons: set[int | None], task: Task) -> None:
    """A learner that has no horizon knows only from the time limit that episodes end."""
    if not any(horizons):
        return
    first, *others = sorted(x for x in horizons if x)
    if others:
        raise ValueError(f"players share their episodes, but have horizons {first} and {others[0]}")
    limit = task.time_limit
    if None in horizons and (limit is None or (task.is_known and int(limit) != first)):
        raise ValueError(
            f"players share their episodes, and only some have the horizon {first}; "
            f"give the game time_limit={first}"
        )


def _require_starts_forwarded(learner: Learner) -> None:
    """`update` checks the other flags. It cannot see where episodes start."""
    fields = [x for x in vars(learner).values() if type(x) not in _HOLD_NO_LEARNER]
    inner = jax.tree.leaves(fields, is_leaf=lambda x: isinstance(x, Learner)) if fields else ()
    for one in (x for x in inner if isinstance(x, Learner)):
        _require_starts_forwarded(one)
        setters = (cls for cls in type(learner).__mro__ if "exploring_starts" in vars(cls))
        if one.exploring_starts and next(setters) is Learner:
            raise TypeError(
                f"{type(one).__name__} needs exploring starts, which {type(learner).__name__} "
                f"does not set; {FORWARD_THE_FLAGS}"
            )


def _ends(target: Target, task: Task) -> Any:
    return task.can_terminate or task.time_limit is not None or target.criterion.horizon


def require_countable_episodes(learner: Learner, task: Task) -> None:
    if learner.is_synchronous:
        raise ValueError(
            f"{type(learner).__name__} is synchronous, and has no episodes; give steps="
        )
    if task.is_known and not _ends(target_of(learner), task):
        raise ValueError(
            "no episode of this MDP ever ends; give steps=, or give it a "
            f"{wording.options.time_limit}"
        )


def _require_episodes(learner: Learner, target: Target, task: Task) -> None:
    if not _ends(target, task) and (learner.exploring_starts or "episodes" in counts_used(learner)):
        raise ValueError(
            "exploring starts and schedules over episodes need episodes that end, "
            f"so give this MDP a {wording.options.time_limit}"
        )


def _require_suitable(target: Any, task: Task) -> None:
    if not isinstance(target, Target):
        raise TypeError(f"a learner's target must be one such as OptimalQ(), not {target!r:.60}")
    if not has_own_answer(target) and not isinstance(target, BUILT_IN):
        raise TypeError(
            f"{type(target).__name__} must define answer(mdp), which gives the exact table; "
            "a learner that has none may return None from target()"
        )
    if isinstance(target, OfPolicy):
        task.checked_policy(target.policy)
    if not task.is_known:
        return
    if target.criterion.average and task.can_terminate:
        raise ValueError(
            "average reward is for an MDP that never ends, but this one can terminate; "
            "let such outcomes lead to a start"
        )
    horizon, limit = target.criterion.horizon, task.time_limit
    if horizon and limit is not None and int(limit) < horizon:
        raise ValueError(f"the horizon, {horizon}, is longer than the MDP's time limit, {limit}")
