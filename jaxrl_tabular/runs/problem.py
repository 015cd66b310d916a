"""An MDP made ready for runs, and what can be known of a run before it starts."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxrl_tabular import checks, engines, interaction, machine
from jaxrl_tabular.compiling import hurried
from jaxrl_tabular.engines.rounding import rounded_as_written
from jaxrl_tabular.interaction import Agent, Progress, World
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.learners.targets import Criterion, Target
from jaxrl_tabular.learners.task import Task
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.mdp_checks import available_actions
from jaxrl_tabular.metrics.own import own_scores
from jaxrl_tabular.metrics.references import Optimum, Reference, optimum, reference, regret_table
from jaxrl_tabular.metrics.selection import OwnMetrics, Selection
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.sampler import Sampler
from jaxrl_tabular.structs import Struct


@functools.partial(jax.jit, static_argnames="metrics")
def begin(world: World, task: Task, agent: Agent, metrics: tuple[str, ...]) -> Progress:
    first = functools.partial(interaction.begin, metrics=metrics)
    return rounded_as_written(first, world, task, agent)(world, task, agent)


class Problem(Struct):
    mdp: MDP
    available: Array  # `mdp.available`, which takes a pass over the outcomes
    task: Task
    world: World
    optimal: Optimum | None

    @classmethod
    def of(cls, mdp: MDP, task: Task, metrics: Selection, criterion: Criterion) -> Self:
        @hurried(mdp)
        def solved() -> tuple[Optimum | None, Array | None]:
            if not metrics.needs_planning:
                return None, None
            optimal = optimum(mdp, criterion)
            return optimal, regret_table(optimal) if "regret" in metrics.built_in else None

        # Each takes a while to compile. Tracers must stay in their own thread.
        parts: Any = solved, hurried(mdp)(lambda: Sampler.of(mdp.unnamed()))
        traced = checks.is_traced(mdp)
        (optimal, gap), sampler = [f() for f in parts] if traced else machine.concurrently(*parts)
        world = World(sampler=sampler, gap=gap)
        lists = mdp.legal, mdp.probability, mdp.reward
        available = available_actions(*(lists if traced else map(np.asarray, lists)))
        return cls(mdp=mdp.unnamed(), available=available, task=task, world=world, optimal=optimal)

    def optimal_value(self) -> float:
        """The best that `policy_value` can be."""
        if self.optimal is None or not self.optimal.converged:
            return math.nan
        values, start = np.asarray(self.optimal.values, float), np.asarray(self.mdp.start, float)
        first = np.atleast_2d(values)[0]
        return float(
            np.average(first[start > 0], weights=start[start > 0]) if values.ndim else values
        )

    def reference(self, target: Target) -> Reference | None:
        with hurried(self.mdp):
            return None if self.optimal is None else reference(self.mdp, self.optimal, target)


@dataclass(frozen=True)
class Output:
    """An array that each run gives."""

    name: str
    axes: tuple[tuple[str, int], ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Plan:
    """How the runs of one learner class on MDPs of one shape are carried out."""

    engine: engines.Engine
    metrics: tuple[str, ...]
    own_metrics: OwnMetrics
    own_outputs: tuple[Output, ...]
    table: Output
    bytes_per_run: int
    scoring_bytes: int  # For each run, while it is scored
    searches: bool  # Whether `metrics.search` can find the policy's value

    @property
    def has_metrics(self) -> bool:
        """If not, a run need not pause at its log points to be scored."""
        return bool(self.metrics or self.own_metrics)

    @classmethod
    def of(cls, problem: Problem, learner: Learner, settings: Settings) -> Self:
        try:
            return cls._traced(problem, learner, settings)
        except TypeError as error:
            if "trace" in str(error).lower():
                error.add_note("A learner's fields are traced, unless declared with jt.static().")
            raise

    @classmethod
    def _traced(cls, problem: Problem, learner: Learner, settings: Settings) -> Self:
        name, metrics = type(learner).__name__, settings.metrics.built_in_for(learner)
        agent, own = Agent(learner=learner, seed=np.zeros(2, np.uint32)), settings.metrics.own
        run = begin.eval_shape(problem.world, problem.task, agent, metrics=metrics)
        size = machine.size_in_bytes((run, agent))
        machine.require_memory(4 * size, f"one run of {name} on this MDP")
        table = checked_table(learner, problem.task, run.memory)
        scores = (
            jax.eval_shape(functools.partial(own_scores, own), problem.mdp, learner, run)
            if own
            else {}
        )
        outputs = tuple(
            Output(key, tuple((f"{key}_axis_{i}", n) for i, n in enumerate(x.shape)), x.dtype)
            for key, x in scores.items()
        )
        fixed = problem.world, agent
        engine = engines.choose(settings.engine, interaction.step, fixed, run, name)
        searches = (
            "policy_value" in metrics
            and engine.name == "fused"
            and machine.platform() == "cpu"
            and len(table.axes) == 2
            and learner.target().criterion == Criterion()
        )
        scoring = 4 * machine.size_in_bytes(problem.mdp.probability)
        return cls(engine, metrics, own, outputs, table, size, scoring, searches)


def checked_table(learner: Learner, task: Task, memory: Any) -> Output:
    table, target = _table.eval_shape(learner, memory), learner.target()
    axes = target.table_axes(*task.legal.shape)
    expected = tuple(axes.values())
    if getattr(table, "shape", None) != expected or not np.issubdtype(table.dtype, np.floating):
        raise TypeError(
            f"{type(learner).__name__}.table must give floats of shape {expected} for the target "
            f"{target.name!r}, not {table}"
        )
    return Output(target.table_name, tuple(axes.items()), table.dtype)


@jax.jit
def _table(learner: Learner, memory: Any) -> Any:
    return learner.table(memory)
