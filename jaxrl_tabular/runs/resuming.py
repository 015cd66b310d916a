"""Whether finished runs can go on as they are asked to, in `train` and in `sweep`."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.randomness import as_numbers
from jaxrl_tabular.learners.parts.episode import Overflow
from jaxrl_tabular.runs.problem import Point
from jaxrl_tabular.runs.run import Progress, Run

SAME_METRICS = "a run must go on with the metrics that it began with"
OTHER_MEMORY = (
    "the run's memory has another form than this learner's in this MDP, "
    "as when a model's lists have another length"
)
_INSTEAD_OF_A_TABLE = (
    "A run goes on from its memory. To start from another table, give that to a new run's learner "
    "as initial=; to go on with this run, edit its memory alone, as run.replace(memory=...)"
)
_INSTEAD_OF_AN_EDIT = {
    "diverged": "It follows from the memory; start a new run, with initial= for a table to keep",
    "log_steps": "Resume the run as it was, and give the later log points as log_points=",
    "target": "The learner decides the target; start a new run, with initial= for a table to keep",
    "engine": "Resume the run as it was, and give engine= to train",
}
_TRACED = 0  # In place of a digest, all of which are odd


class Origin(NamedTuple):
    """What a run must keep. `train` knows the first two by digests, and `sweep` by its recipe."""

    learner: Any
    task: Any  # The legal actions and the discount, or None if they were traced
    metrics: Collection[str]


def require_same_origin(
    old: Origin, new: Origin, learner_difference: Callable[[Any, Any], str | None]
) -> None:
    if None not in (old.task, new.task) and old.task != new.task:
        raise ValueError(
            "a run can go on only in an MDP with the same states, legal actions and discount, "
            "since its memory holds those"
        )
    if difference := learner_difference(old.learner, new.learner):
        raise ValueError(
            f"the run to resume was made by another learner: {difference}. "
            "To start a new run from its table, give that as initial="
        )
    if changed := set(old.metrics) ^ set(new.metrics):
        raise ValueError(f"{SAME_METRICS}, but these differ: {', '.join(sorted(changed))}")


def marks_of(point: Point) -> np.ndarray:
    """Digests of the learner's classes, of its numbers, and of what it knows of the task."""
    task, (leaves, structure) = point.problem.task, jax.tree.flatten(point.given)

    def mark(arrays: list[Any]) -> int:
        if checks.is_traced(arrays):
            return _TRACED
        return int(digest([np.asarray(as_numbers(x)) for x in arrays])[:8], 16) | 1

    classes = np.frombuffer(_described(structure).encode(), np.uint8)
    return np.array([mark([classes]), mark(leaves), mark([task.legal, task.discount])], np.uint32)


def _described(structure: Any) -> str:
    """By names, so that a class may be defined again. Of static fields, only plain ones count."""
    if (node := structure.node_data()) is None:
        return "*"
    plain = [x for x in jax.tree.leaves(node[1]) if isinstance(x, int | float | str)]
    return f"{node[0].__qualname__}{plain}({','.join(map(_described, structure.children()))})"


def progress_of(run: Any) -> Progress:
    if not isinstance(run, Run) or run._progress is None:
        raise TypeError(f"resume must be a Run that train gave, not {run!r:.60}")
    return run._progress


def _origin(marks: Any, metrics: Collection[str]) -> Origin:
    if checks.is_traced(marks):
        marks = [_TRACED] * len(marks)
    classes, numbers, task = (None if x == _TRACED else x for x in np.asarray(marks).tolist())
    return Origin({"class or static fields": classes, "hyperparameters": numbers}, task, metrics)


def _marked_difference(old: dict[str, int | None], new: dict[str, int | None]) -> str | None:
    for part in old:
        if None not in (old[part], new[part]) and old[part] != new[part]:
            return f"it differs in its {part}"
    return None


def require_resumable(run: Run, point: Point, metrics: Collection[str], seed: Any) -> None:
    progress = progress_of(run)
    if (
        seed is not None
        and not checks.is_traced(seed, progress.seed)
        and not np.array_equal(seed, progress.seed)
    ):
        raise ValueError("a run goes on with its own seed, so leave seed out")
    old, new = _origin(progress.marks, run.metrics), _origin(marks_of(point), metrics)
    require_same_origin(old, new, _marked_difference)


def require_unedited(run: Run) -> Any:
    """It gives whether a traced field was edited, which cannot raise an error; or else None."""
    suspected, replaced = run._suspected_edits(), progress_of(run).replaced
    if edited := [name for name, flag in suspected.items() if flag is True or name in replaced]:
        raise ValueError(
            f"this run's {edited[0]} was edited, and resuming would ignore that. "
            + _INSTEAD_OF_AN_EDIT.get(edited[0], _INSTEAD_OF_A_TABLE)
        )
    return functools.reduce(operator.or_, suspected.values()) if suspected else None


def has_overflow(memory: Any) -> bool:
    parts = jax.tree.leaves(memory, is_leaf=lambda x: isinstance(x, Overflow))
    return any(isinstance(part, Overflow) for part in parts)
