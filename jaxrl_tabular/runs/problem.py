"""An MDP made ready for runs, and what can be known of a run before it starts."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from jaxrl_tabular import engines, interaction
from jaxrl_tabular.checks import is_traced
from jaxrl_tabular.interaction import Agent, World
from jaxrl_tabular.learners.protocol import Learner, PolicyValues, Target
from jaxrl_tabular.machine import concurrently
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.metrics.references import Reference, optimum, reference, regret_table
from jaxrl_tabular.planning.estimate import Estimate
from jaxrl_tabular.runs.settings import Settings
from jaxrl_tabular.sampler import Sampler
from jaxrl_tabular.structs import Struct

begin = jax.jit(interaction.begin, static_argnames="metrics")


class Problem(Struct):
    mdp: MDP
    world: World
    optimal: Estimate | None

    @classmethod
    def of(cls, mdp: MDP, settings: Settings) -> Self:
        parts: Any = (
            lambda: optimum(mdp) if settings.needs_planning else None,
            lambda: Sampler.of(mdp.unnamed()),
        )
        # Each takes about a second to compile. Tracers must stay in their own thread.
        optimal, sampler = [part() for part in parts] if is_traced(mdp) else concurrently(*parts)
        gap = regret_table(optimal) if "regret" in settings.metrics else None
        return cls(mdp=mdp.unnamed(), world=World(sampler=sampler, gap=gap), optimal=optimal)

    def reference(self, target: Target) -> Reference | None:
        return None if self.optimal is None else reference(self.mdp, self.optimal, target)


@dataclass(frozen=True)
class Plan:
    """How the runs of one learner class on MDPs of one shape are carried out."""

    engine: engines.Engine
    table: jax.ShapeDtypeStruct
    bytes_per_run: int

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
        name = type(learner).__name__
        agent = Agent(learner=learner, seed=np.zeros(2, np.uint32))
        run = begin.eval_shape(problem.world, agent, metrics=settings.metrics)
        table = _table.eval_shape(learner, run.memory)
        predicts = isinstance(learner.target(), PolicyValues)
        expected = problem.mdp.legal.shape[: 1 if predicts else 2]
        if getattr(table, "shape", None) != expected or not np.issubdtype(table.dtype, np.floating):
            raise TypeError(
                f"{name}.table must give floats of shape {expected} for the target "
                f"{learner.target().name!r}, not {table}"
            )
        engine = engines.choose(
            settings.engine, interaction.step, (problem.world, agent), run, name
        )
        return cls(engine, table, size_in_bytes((run, agent)))


@jax.jit
def _table(learner: Learner, memory: Any) -> Any:
    return learner.table(memory)


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
