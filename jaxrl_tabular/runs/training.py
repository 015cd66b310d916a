"""`train`: one run."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular import engines
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import without_debugging
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.randomness import seed_words
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.metrics.scores import score, table_of
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.batch import Batch
from jaxrl_tabular.runs.interaction import Agent, RunState
from jaxrl_tabular.runs.own_metrics import own_scores
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.problem import Plan, Point, Problem, begin
from jaxrl_tabular.runs.run import Run
from jaxrl_tabular.runs.selection import Metrics
from jaxrl_tabular.runs.settings import Settings, checked_learner
from jaxrl_tabular.runs.user_code import CodeReader

_Outcome = tuple[Array, Array, Any, dict[str, Any]]  # Table, diverged, memory, metrics


def train(
    mdp: MDP,
    learner: Learner,
    *,
    seed: Any = 0,
    steps: int,
    engine: str = "auto",
    metrics: Metrics = None,
    log_points: int | Iterable[int] = 25,
) -> Run:
    """Run one learner on one MDP: the very run that a sweep makes with this seed.

    It works under `jit`, `vmap` and `grad`, where the last four arguments are static.

    Args:
        mdp: The model to sample from.
        learner: The learning rule.
        seed: An integer or a JAX key.
        steps: The number of transitions, over all episodes.
        engine: "fused", "scan", or "auto" for fused where it can run.
        metrics: Names, and functions of a `Snapshot`; by default all built-in ones that apply.
        log_points: How many evenly spaced steps to record at, or the steps themselves.
    """
    settings = Settings.checked(steps, log_points, metrics, engine)
    task = Task.of(mdp)
    learner, words = checked_learner(task, learner), seed_words(seed)
    code = CodeReader(settings.metrics.own).read(learner, task, mdp.unnamed())
    target = learner.target()
    if eager := checks.is_eager():  # So that a debugger sees the learner's numbers
        code = replace(code, methods=None)
    problem = Problem.of(mdp, task, settings.metrics, target.criterion)
    point = Point(problem, learner, code, target, problem.reference(target))
    plan = Plan.of(point, settings, point.may_stall)
    agent = Agent(learner=point.learner, seed=jax.device_put(words))
    if eager or checks.is_transformed(problem, agent):
        outcome = _in_one_computation(plan, settings.log_steps, problem, agent, point.reference)
    else:
        outcome = _in_slices(plan, settings.log_steps, point, words)
    table, diverged, memory, scores = outcome
    return Run.of(
        table,
        target,
        metrics=scores,
        memory=memory,
        diverged=diverged,
        log_steps=settings.log_steps,
        engine=plan.engine.name,
    )


def _in_slices(plan: Plan, log_steps: tuple[int, ...], point: Point, seed: Any) -> _Outcome:
    def work() -> _Outcome:
        placement = Placement.of(plan, machine.local_devices()[:1], 1)
        batch = Batch(plan, placement, [point], np.zeros(1, int), np.asarray(seed)[None])
        scores = []
        for end in log_steps if plan.has_metrics else log_steps[-1:]:
            for _ in batch.advance_to(end):
                pass
            scores.append(batch.scores())
        table, diverged = (jnp.asarray(array[0]) for array in batch.tables())
        curves = jax.tree.map(lambda *parts: np.concatenate(parts), *scores)
        return table, diverged, batch.first_memory(), curves

    return machine.concurrently(work)[0]


@functools.partial(jax.jit, static_argnames=("plan", "log_steps"))
def _in_one_computation(
    plan: Plan,
    log_steps: tuple[int, ...],
    problem: Problem,
    agent: Agent,
    reference: Reference | None,
) -> _Outcome:
    stretches = np.diff(log_steps, prepend=0)
    if (longest := int(stretches.max())) >= 2**31:
        raise ValueError("under a JAX transformation, log points must be under 2^31 steps apart")

    def stretch(carry: tuple[RunState, Array], count: Any) -> tuple[Any, dict[str, Any]]:
        run, guess = carry
        fixed = problem.world, agent
        run = engines.repeat(
            plan.engine, interaction.step, longest, fixed, run, count, jnp.bool_(True)
        )
        with without_debugging():
            scores, guess = score(plan.metrics, problem.mdp, reference, agent.learner, run, guess)
        if plan.own_metrics:
            scores |= own_scores(plan.own_metrics, problem.mdp, agent.learner, run)
        return (run, guess), scores

    if not checks.is_eager():  # Reverse mode then stores one stretch's steps at a time.
        stretch = jax.checkpoint(stretch, prevent_cse=False)
    task = problem.task.replace(may_stall=plan.may_stall)
    first = begin(problem.world, task, agent, metrics=plan.metrics)
    start = first, jnp.zeros(problem.mdp.num_states)
    (run, _), scores = lax.scan(stretch, start, stretches.astype(np.int32))
    if count := scores.get("episodes"):
        wide = jax.dtypes.canonicalize_dtype(np.int64)
        if log_steps[-1] > np.iinfo(wide).max:
            scores["episodes"] = count.high * jnp.asarray(2.0**32, float_type()) + count.low
        else:
            scores["episodes"] = count.high.astype(wide) << 32 | count.low.astype(wide)
    return *table_of(problem.mdp, agent.learner, run), run.memory, scores
