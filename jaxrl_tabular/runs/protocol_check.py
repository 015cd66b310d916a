"""`check_learner`: does a user's learner keep the protocol, and does it fuse?"""

import collections
import time
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxrl_tabular import engines
from jaxrl_tabular.core import machine
from jaxrl_tabular.core.randomness import as_numbers, words_of_seeds
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.batch import Batch
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.problem import RunPlan
from jaxrl_tabular.runs.settings import Settings, checked_learner
from jaxrl_tabular.runs.training import point_of
from jaxrl_tabular.runs.user_code import CodeReader

_RUNS, _LEAST_SECONDS = 64, 0.03


@dataclass(frozen=True)
class LearnerReport:
    fuses: bool
    reason: str | None  # Why it does not
    same_bits: bool | None  # Whether both engines gave the same memory
    compile_seconds: dict[str, float]  # For each engine; little if the cache had the code
    step_seconds: dict[str, float]  # Of one run, on one core, in a batch of 64

    def __str__(self) -> str:
        agree = "give the same bits" if self.same_bits else "round it differently"
        verdict = (
            f"fuses. The engines {agree}" if self.fuses else f"runs on scan, since {self.reason}"
        )
        times = (
            f"\nOn {engine}, it compiled in {seconds:.2g} s, "
            f"and a step takes {1e9 * self.step_seconds[engine]:,.1f} ns."
            for engine, seconds in self.compile_seconds.items()
        )
        return f"It keeps the protocol, and {verdict}.{''.join(times)}"


def check_learner(mdp: MDP, learner: Learner, *, steps: int = 500) -> LearnerReport:
    """Try a learner on both engines. An MDP with illegal actions and a time limit shows the most.

    Raises:
        TypeError: If its memory, action or table has the wrong form, or it is not pure.
        ValueError: If it takes an illegal action, or its table stops being finite.
    """
    require_one_mdp(mdp)
    name, compiling, stepping = type(learner).__name__, {}, {}

    def tried(engine: str) -> _Trial:
        trial = _trial(mdp, learner, engine, steps)
        compiling[engine], stepping[engine] = trial.compile_seconds, trial.step_seconds
        return trial

    run = tried("scan")
    if run.strayed:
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
        fused = tried("fused")
    except engines.CannotFuse as refusal:
        return LearnerReport(False, refusal.reason, None, compiling, stepping)
    return LearnerReport(True, None, _same(run.memory, fused.memory), compiling, stepping)


@dataclass(frozen=True)
class _Trial:
    memory: Any
    strayed: np.bool
    diverged: np.bool
    compile_seconds: float
    step_seconds: float


def _trial(mdp: MDP, learner: Learner, engine: str, steps: int) -> _Trial:
    """A batch as a sweep has it, which goes on after `steps` for long enough to be timed."""
    settings, started = Settings.checked(steps, 1, ["reward"], engine), time.perf_counter()
    point = point_of(mdp, learner, settings)
    plan = RunPlan.of([point], settings)
    placement = Placement.of(plan, machine.local_devices()[:1], _RUNS)
    seeds = np.arange(placement.capacity)
    batch = Batch(plan, placement, [point], 0 * seeds, words_of_seeds(seeds))
    rewards = [x.records.get("reward", 0) for x in batch.advance(settings)]
    first_seconds = time.perf_counter() - started
    found = batch.first_run()[0].memory, np.isnan(rewards[-1]).any(), batch.tables()[1].any()

    more, seconds = steps, 0.0
    while seconds < _LEAST_SECONDS:
        more, started = 2 * more, time.perf_counter()
        further = replace(settings, log_steps=(*[0] * batch.logged, batch.steps + more))
        collections.deque(batch.advance(further), 0)
        seconds = time.perf_counter() - started
    compiling = max(first_seconds - seconds * steps / more, 0)
    return _Trial(*found, compiling, seconds / (more * len(seeds)))


def _same(first: Any, second: Any) -> bool:
    def content(tree: Any) -> list[bytes]:
        return [np.asarray(as_numbers(leaf)).tobytes() for leaf in jax.tree.leaves(tree)]

    return content(first) == content(second)
