"""What one run leaves."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.learners.players import Targets
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.targets import LinearValues, PolicyQ, Target
from jaxrl_tabular.runs.tables import by_player, named_tables

_SHOWN = "q", "values", "action_probability", "weights", "table", "diverged"
_LABELS = "log_steps", "target", "engine"


class Progress(Struct):
    """What a run needs to go on, besides its memory."""

    state: Any
    guess: Array
    seed: Array
    marks: Array  # [3] uint32 digests: see `resuming.marks_of`
    shown: dict[str, Any]  # Copies of the run's arrays that follow from its memory
    labels: tuple[tuple[str, Any], ...] = static()  # Its static fields, likewise
    may_stall: bool = static()  # It decided the memory's form.
    until: int | str | None = static(default=None)  # As a result describes it
    replaced: tuple[str, ...] = static(default=())  # Those of both kinds that `replace` has changed


class Run(Struct):
    """A finished run. The tables that its learner does not have are None.

    In a game, each table has an axis of players in front, a metric has one behind, and the memory
    is a tuple.
    """

    q: Array | None  # [S, A], or [H, S, A] for a finite horizon; -inf for illegal actions
    values: Array | None  # The prediction, or the largest Q of each state
    action_probability: Array | None  # [S, A]
    metrics: dict[str, Any]  # An array for each, with an entry for each of `log_steps`
    memory: Any  # The learner's own
    diverged: Array  # The table holds a NaN or an infinity, or an action was illegal.
    weights: Array | None = None  # [d], of a linear learner
    table: Array | None = None  # Any other, for a target of your own or for none
    capped: Array | None = None  # With `episodes`, whether it ran out of steps
    stopped_at: Any = None  # With `until`, the step at which it stopped, or else NaN
    log_likelihood: Array | None = None  # [T], from `replay`, if the learner has probabilities
    recorded: Any = None  # From `replay`: what `record` gave, with [T] in front
    _progress: Progress | None = None
    log_steps: tuple[int, ...] = static()  # Or episodes
    target: str = static()  # What the errors are measured against
    engine: str = static()

    @classmethod
    def of(cls, table: Any, target: Target, **fields: Any) -> Self:
        tables: dict[str, Any] = dict.fromkeys(("q", "values", "action_probability"))
        if isinstance(target, Targets):
            tables |= by_player([*map(_shown, table, target.players, fields["memory"])])
        else:
            tables |= _shown(table, target, fields["memory"])
        return cls(**tables, target=target.name, **fields)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Resuming heeds `memory`, `metrics` and `capped`."""
        run = super().replace(**changes)
        if (progress := self._progress) is None or "_progress" in changes:
            return run
        # Under a transformation the numbers cannot be compared, so the edit is noted here.
        touched = {name for name, x in changes.items() if x is not getattr(self, name)}
        replaced = (touched | set(progress.replaced)) & set(run._suspected_edits())
        return run.replace(_progress=progress.replace(replaced=tuple(sorted(replaced))))

    def _resumable(self, **progress: Any) -> Self:
        # Copies, since `jit` refuses to be donated one array twice.
        shown = {name: getattr(self, name) for name in _SHOWN}
        shown = jax.tree.map(lambda x: x if checks.is_traced(x) else np.array(x), shown)
        labels = tuple((name, getattr(self, name)) for name in _LABELS)
        return self.replace(_progress=Progress(**progress, shown=shown, labels=labels))

    def _suspected_edits(self) -> dict[str, Any]:
        """True or a traced flag, for each field that resuming ignores and that may have changed."""
        assert self._progress
        found = {x: _differs(getattr(self, x), y) for x, y in self._progress.shown.items()}
        found |= {name: getattr(self, name) != x for name, x in self._progress.labels}
        return {name: flag for name, flag in found.items() if flag is not False}


def _shown(table: Array, target: Target, memory: Any) -> dict[str, Any]:
    """The fields of a `Run` that one learner's table gives."""
    if isinstance(target, LinearValues):
        return {"values": table, "weights": getattr(memory, "weights", None)}
    if isinstance(target, PolicyQ):
        return {"q": table, "values": _policy_values(table, target.policy)}
    if target.table_name in ("q", "horizon_q"):
        return {"q": table, "values": _state_values(table)}
    return named_tables(target, table)


def _differs(new: Any, old: Any) -> Any:
    if new is None or old is None or np.shape(new) != np.shape(old):
        return new is not old
    if checks.is_traced(new, old):
        return ~jnp.array_equal(jnp.asarray(new), old, equal_nan=True)
    return not np.array_equal(new, old, equal_nan=True)


@cached_jit
def _state_values(q: Array) -> Array:
    """0 in a terminal state that has no action."""
    best = q.max(axis=-1)
    return jnp.where(best == -jnp.inf, 0, best)


@cached_jit
def _policy_values(q: Array, policy: Array) -> Array:
    return (action_probabilities(policy, q.shape[1]) * jnp.where(q == -jnp.inf, 0, q)).sum(axis=1)
