"""Whether a finished run can go on as it is asked to."""

from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.randomness import as_numbers
from jaxrl_tabular.runs.problem import Point
from jaxrl_tabular.runs.run import Progress, Run

SAME_METRICS = "a run must go on with the metrics that it began with"
OTHER_TASK = (
    "a run can go on only in an MDP with the same states, legal actions and discount, "
    "since its memory holds those"
)
OTHER_MEMORY = (
    "the run's memory has another form than this learner's in this MDP, "
    "as when a model's lists have another length"
)


def marks_of(point: Point) -> np.ndarray:
    """Digests of the learner's classes, of its numbers, and of what it knows of the task."""
    task, (leaves, structure) = point.problem.task, jax.tree.flatten(point.given)

    def mark(arrays: list[Any]) -> int:
        if checks.is_traced(arrays):
            return 0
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


def require_resumable(progress: Progress, point: Point, seed: Any) -> None:
    if (
        seed is not None
        and not checks.is_traced(seed, progress.seed)
        and not np.array_equal(seed, progress.seed)
    ):
        raise ValueError("a run goes on with its own seed, so leave seed out")
    if checks.is_traced(progress.marks):
        return
    old, new = np.asarray(progress.marks), marks_of(point)
    classes, numbers, task = (old != new) & (old != 0) & (new != 0)
    if classes or numbers:
        raise ValueError(
            f"this run was made by another learner{' of its class' * (not classes)}; "
            "to start a new one from its table, give that as initial="
        )
    if task:
        raise ValueError(OTHER_TASK)
