"""`train`: one run."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular import engines
from jaxrl_tabular.compiler.launch.kernel import CpuShare
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import without_debugging
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.randomness import seed_words
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.batch import Batch
from jaxrl_tabular.runs.interaction import Agent, RunState
from jaxrl_tabular.runs.log_points import over_log_points
from jaxrl_tabular.runs.own_metrics import own_scores
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.problem import Plan, Point, Problem, begin
from jaxrl_tabular.runs.run import Run
from jaxrl_tabular.runs.scoring import built_in_scores, table_of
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
    point, words = point_of(mdp, learner, settings), seed_words(seed)
    problem, code = point.problem, point.code
    plan = Plan.of(point, settings, point.may_stall)
    agent = Agent(learner=point.learner, seed=jax.device_put(words))
    if code.metrics and code.metrics.has_tracers:  # `jit` must not keep them for a later call.
        outcome = _in_one_computation(plan, settings.log_steps, problem, agent, point.reference)
    elif checks.is_eager() or checks.is_transformed(problem, agent):
        outcome = _jitted(plan, settings.log_steps, problem, agent, point.reference)
    else:
        outcome = _in_slices(plan, settings.log_steps, point, words)
    table, diverged, memory, scores = outcome
    return Run.of(
        table,
        point.target,
        metrics=scores,
        memory=memory,
        diverged=diverged,
        log_steps=settings.log_steps,
        engine=plan.engine.name,
    )


def point_of(mdp: MDP, learner: Learner, settings: Settings) -> Point:
    task = Task.of(mdp)
    learner = checked_learner(task, learner)
    code = CodeReader(settings.metrics.own).read(learner, task, mdp.unnamed())
    target = learner.target()
    if checks.is_eager():  # So that a debugger sees the learner's numbers
        code = replace(code, methods=None)
    problem = Problem.of(mdp, task, settings.metrics, target.criterion)
    return Point(problem, learner, code, target, problem.reference(target))


def _in_slices(plan: Plan, log_steps: tuple[int, ...], point: Point, seed: Any) -> _Outcome:
    def work() -> _Outcome:
        placement = Placement.of(plan, machine.local_devices()[:1], 1)
        batch = Batch(plan, placement, [point], np.zeros(1, int), np.asarray(seed)[None])
        records = [advance.records for advance in batch.advance(log_steps)]
        table, diverged = (jax.device_put(array[0]) for array in batch.tables())
        curves = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[0], *records)
        return table, diverged, batch.first_memory(), curves

    return machine.concurrently(work)[0]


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

    def learn(run: RunState, count: Array) -> RunState:
        fixed, step = (problem.world, agent), interaction.step
        return engines.repeat(plan.engine, step, longest, CpuShare(), fixed, run, count, np.True_)

    def score(run: RunState, guess: Array) -> tuple[dict[str, Any], Array]:
        judged = problem.mdp, problem.available, reference, agent.learner, run
        with without_debugging():
            scores, guess = built_in_scores(plan.metrics, *judged, guess)
        if plan.own_metrics:
            scores |= own_scores(plan.own_metrics, problem.mdp, agent.learner, run)
        return scores, guess

    task = problem.task.replace(may_stall=plan.may_stall)
    first, guess = (
        begin(problem.world, task, agent, plan.metrics),
        jnp.zeros(problem.mdp.num_states),
    )
    end = over_log_points(learn, score, first, guess, jnp.asarray(stretches, jnp.int32))
    run, scores = end.run, end.records
    if count := scores.get("episodes"):
        wide = jax.dtypes.canonicalize_dtype(np.int64)
        if log_steps[-1] > np.iinfo(wide).max:
            scores["episodes"] = count.high * jnp.asarray(2.0**32, float_type()) + count.low
        else:
            scores["episodes"] = count.high.astype(wide) << 32 | count.low.astype(wide)
    return *table_of(problem.available, agent.learner, run), run.memory, scores


_jitted = jax.jit(_in_one_computation, static_argnames=("plan", "log_steps"))
