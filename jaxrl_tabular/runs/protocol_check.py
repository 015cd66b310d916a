"""`check_learner`: does a user's learner keep the protocol, and does it fuse?"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrl_tabular import engines
from jaxrl_tabular.core.randomness import as_numbers
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.settings import checked_learner
from jaxrl_tabular.runs.training import train
from jaxrl_tabular.runs.user_code import CodeReader


@dataclass(frozen=True)
class LearnerReport:
    fuses: bool
    reason: str | None  # Why it does not
    same_bits: bool | None  # Whether both engines gave the same memory

    def __str__(self) -> str:
        if not self.fuses:
            return f"It keeps the protocol, and runs on scan, since {self.reason}."
        agree = "give the same bits" if self.same_bits else "round it differently"
        return f"It keeps the protocol, and fuses. The engines {agree}."


def check_learner(mdp: MDP, learner: Learner, *, steps: int = 500) -> LearnerReport:
    """Try a learner on both engines. An MDP with illegal actions and a time limit shows the most.

    Raises:
        TypeError: If its memory, action or table has the wrong form, or it is not pure.
        ValueError: If it takes an illegal action, or its table stops being finite.
    """
    name, options = type(learner).__name__, {"steps": steps, "log_points": 1}
    run = train(mdp, learner, engine="scan", metrics=["reward"], **options)
    if np.isnan(run.metrics.get("reward", 0)).any():
        raise ValueError(f"{name}.act took an illegal action; see observation.legal")
    if run.diverged:
        raise ValueError(
            f"{name}'s table holds a NaN or an infinity after {steps} steps; "
            "mind that an illegal action's Q is -inf, and that 0 * -inf is NaN"
        )
    task = Task.of(mdp)
    first, second = (CodeReader().read(checked_learner(task, learner), task) for _ in range(2))
    if first.description() != second.description():
        raise TypeError(
            f"{name} is not pure: tracing it twice gave two programs. Draw random numbers from "
            "the key, and keep all that changes in the memory"
        )
    try:
        fused = train(mdp, learner, engine="fused", metrics=["reward"], **options)
    except engines.CannotFuse as refusal:
        return LearnerReport(False, refusal.reason, None)
    return LearnerReport(True, None, _same(run.memory, fused.memory))


def _same(first: Any, second: Any) -> bool:
    def content(tree: Any) -> list[bytes]:
        return [np.asarray(as_numbers(leaf)).tobytes() for leaf in jax.tree.leaves(tree)]

    return content(first) == content(second)
