"""`train`: one run."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular import checks, engines, interaction, machine
from jaxrl_tabular.interaction import Agent, Progress
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.metrics.scores import score, table_of
from jaxrl_tabular.numerics import float_type
from jaxrl_tabular.randomness import seed_words
from jaxrl_tabular.runs.batch import Batch, Point
from jaxrl_tabular.runs.problem import Plan, Problem, begin
from jaxrl_tabular.runs.settings import Settings, checked_learner
from jaxrl_tabular.structs import Struct, static

_Outcome = tuple[Array, Array, Any, dict[str, Any]]  # Table, diverged, memory, metrics


class Run(Struct):
    """A finished run."""

    q: Array | None  # [S, A], -inf for illegal actions; None for prediction
    values: Array  # [S]: the prediction, or the largest Q
    metrics: dict[str, Any]  # An array for each, with an entry for each of `log_steps`
    memory: Any  # The learner's own
    diverged: Array  # The table holds a NaN or an infinity, or an action was illegal.
    log_steps: tuple[int, ...] = static()
    target: str = static()  # What the errors are measured against
    engine: str = static()


def train(
    mdp: MDP,
    learner: Learner,
    *,
    seed: Any = 0,
    steps: int,
    engine: str = "auto",
    metrics: Iterable[str] | None = None,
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
        metrics: The names of those to record; by default all.
        log_points: How many evenly spaced steps to record at, or the steps themselves.
    """
    settings = Settings.checked(steps, log_points, metrics, engine)
    agent = Agent(learner=checked_learner(mdp, learner), seed=seed_words(seed))
    problem, target = Problem.of(mdp, settings), agent.learner.target()
    plan, reference = Plan.of(problem, agent.learner, settings), problem.reference(target)
    carry_out = _in_one_computation if checks.is_transformed(problem, agent) else _in_slices
    table, diverged, memory, scores = carry_out(plan, settings, problem, agent, reference)
    return Run(
        q=table if table.ndim == 2 else None,
        values=_state_values(table, mdp) if table.ndim == 2 else table,
        metrics=scores,
        memory=memory,
        diverged=diverged,
        log_steps=settings.log_steps,
        target=target.name,
        engine=plan.engine.name,
    )


@jax.jit
def _state_values(q: Array, mdp: MDP) -> Array:
    return jnp.where(mdp.available.any(axis=1), q.max(axis=1), 0)


def _in_slices(
    plan: Plan, settings: Settings, problem: Problem, agent: Agent, reference: Reference | None
) -> _Outcome:
    def work() -> _Outcome:
        point = Point(problem, agent.learner, reference)
        batch = Batch(plan, settings, [point], np.asarray(agent.seed)[None])
        scores = [batch.scores() for _ in batch.log_points(settings.stretches, lambda _: None)]
        table, diverged = (jnp.asarray(array[0]) for array in batch.tables())
        curves = jax.tree.map(lambda *parts: np.concatenate(parts), *scores)
        return table, diverged, batch.first_memory(), curves

    return machine.concurrently(work)[0]


@functools.partial(jax.jit, static_argnames=("plan", "settings"))
def _in_one_computation(
    plan: Plan, settings: Settings, problem: Problem, agent: Agent, reference: Reference | None
) -> _Outcome:
    if (longest := max(settings.stretches)) >= 2**31:
        raise ValueError("under a JAX transformation, log points must be under 2^31 steps apart")

    # Reverse mode then stores the steps of one stretch at a time.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def stretch(carry: tuple[Progress, Array], count: Array) -> tuple[Any, dict[str, Any]]:
        run, guess = carry
        fixed = problem.world, agent
        run = engines.repeat(
            plan.engine, interaction.step, longest, fixed, run, count, jnp.bool_(True)
        )
        scores, guess = score(settings.metrics, problem.mdp, reference, agent.learner, run, guess)
        return (run, guess), scores

    start = begin(problem.world, agent, metrics=settings.metrics), jnp.zeros(problem.mdp.num_states)
    (run, _), scores = lax.scan(stretch, start, np.array(settings.stretches, np.int32))
    if count := scores.get("episodes"):
        wide = jax.dtypes.canonicalize_dtype(np.int64)
        if settings.log_steps[-1] > np.iinfo(wide).max:
            scores["episodes"] = count.high * jnp.asarray(2.0**32, float_type()) + count.low
        else:
            scores["episodes"] = count.high.astype(wide) << 32 | count.low.astype(wide)
    return *table_of(problem.mdp, agent.learner, run), run.memory, scores
