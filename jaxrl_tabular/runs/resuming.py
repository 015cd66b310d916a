"""Whether a finished run can go on as it is asked to."""

import functools
import operator
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.randomness import as_numbers
from jaxrl_tabular.learners.parts.episode import Overflow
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
