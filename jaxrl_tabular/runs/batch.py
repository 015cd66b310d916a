"""A batch of runs, driven from Python in short slices so that it can report and be stopped."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular import engines, interaction, machine
from jaxrl_tabular.compiling import quick_jit
from jaxrl_tabular.interaction import Agent, Progress
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.own import own_scores
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.metrics.scores import score, table_of
from jaxrl_tabular.metrics.selection import OwnMetrics
from jaxrl_tabular.numerics import Counter, float_type
from jaxrl_tabular.randomness import is_key
from jaxrl_tabular.runs.problem import Plan, Problem, begin
from jaxrl_tabular.structs import Struct, static

_SLICE_SECONDS = 0.1
_FIRST_SLICE, _LONGEST_SLICE = 64, 2**30
_CPU_BATCH = 64, 2**26  # The most runs, and the most bytes
_ACCELERATOR_BATCH = 4096, 2**30


def batch_width(plan: Plan) -> int:
    """The size to which every batch is padded.

    It depends on nothing about the sweep. So XLA rounds a run alike wherever it occurs, and
    another grid or number of seeds needs no XLA compilation.
    """
    runs, size = _CPU_BATCH if machine.platform() == "cpu" else _ACCELERATOR_BATCH
    return min(runs, 1 << (size // plan.bytes_per_run or 1).bit_length() - 1)


@dataclass(frozen=True)
class Point:
    """One MDP and one learner, ready to run with any seed."""

    problem: Problem
    learner: Learner
    reference: Reference | None


class _Inputs(Struct):
    problem: Problem  # Stacked like the rest, unless it is shared
    agent: Agent
    reference: Reference | None
    active: Array
    shared: bool = static()
    metrics: tuple[str, ...] = static()
    engine: engines.Engine = static()

    def for_each_run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        axes = self.replace(problem=None if self.shared else 0, agent=0, reference=0, active=0)
        return jax.vmap(function, (axes, *(0 for _ in arguments)))(self, *arguments)


class Batch:
    """Up to `batch_width` runs. Every array that it returns has one row for each."""

    def __init__(self, plan: Plan, points: Sequence[Point], seeds: np.ndarray):
        width, self._size = batch_width(plan), len(points)
        rows = np.minimum(np.arange(width), len(points) - 1)
        padded = [points[row] for row in rows]
        shared = all(point.problem is points[0].problem for point in points)
        inputs = _Inputs(
            problem=points[0].problem if shared else _stack([point.problem for point in padded]),
            agent=Agent(learner=_stack([point.learner for point in padded]), seed=seeds[rows]),
            reference=_stack([point.reference for point in padded]),
            active=np.arange(width) < len(points),  # type: ignore[arg-type]
            shared=shared,
            metrics=plan.metrics,
            engine=plan.engine,
        )
        self._inputs = jax.device_put(inputs)
        self._run = _begin(self._inputs)
        self._guess: Any = np.zeros((width, points[0].problem.mdp.num_states), float_type())
        self._slice, self._own_metrics = _FIRST_SLICE, plan.own_metrics

    def log_points(self, stretches: Iterable[int], report: Callable[[int], None]) -> Iterator[int]:
        """Run, and pause to yield the number of each log point. `report` hears of steps taken."""
        for number, stretch in enumerate(stretches):
            self._advance(stretch, report)
            yield number

    def _advance(self, steps: int, report: Callable[[int], None]) -> None:
        while steps:
            if machine.cancelled():
                raise machine.Cancelled
            count, started = min(steps, self._slice), time.perf_counter()
            self._run = jax.block_until_ready(_advance(self._inputs, self._run, np.int32(count)))
            fitting = int(count * _SLICE_SECONDS / (time.perf_counter() - started))
            self._slice = max(min(fitting, _LONGEST_SLICE), self._slice // 2, 1)
            steps -= count
            report(count * self._size)

    def scores(self) -> dict[str, np.ndarray]:
        scores, self._guess = _score(self._inputs, self._run, self._guess)
        if self._own_metrics:
            scores |= _own_scores(self._inputs, self._run, self._own_metrics)
        return {
            name: (value.to_numpy() if isinstance(value, Counter) else np.asarray(value))[
                : self._size
            ]
            for name, value in scores.items()
        }

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The learner's table, and whether it has diverged."""
        tables, diverged = _tables(self._inputs, self._run)
        return np.asarray(tables)[: self._size], np.asarray(diverged)[: self._size]

    def first_memory(self) -> Any:
        return _first(self._run.memory)


def _stack(trees: Sequence[Any]) -> Any:
    distinct = list({id(tree): tree for tree in trees}.values())
    row_of = {id(tree): row for row, tree in enumerate(distinct)}
    rows = np.array([row_of[id(tree)] for tree in trees])
    return jax.tree.map(lambda *x: (jnp if is_key(x[0]) else np).stack(x)[rows], *distinct)


@jax.jit
def _begin(inputs: _Inputs) -> Progress:
    return inputs.for_each_run(
        lambda one: begin(one.problem.world, one.problem.task, one.agent, metrics=one.metrics)
    )


@functools.partial(jax.jit, donate_argnames="run")
def _advance(inputs: _Inputs, run: Progress, count: Array) -> Progress:
    def advance(one: _Inputs, run: Progress) -> Progress:
        fixed = one.problem.world, one.agent
        return engines.repeat(
            one.engine, interaction.step, _LONGEST_SLICE, fixed, run, count, one.active
        )

    return inputs.for_each_run(advance, run)


@quick_jit
def _score(inputs: _Inputs, run: Progress, guess: Array) -> tuple[dict[str, Any], Array]:
    def measure(one: _Inputs, run: Progress, guess: Array) -> tuple[dict[str, Any], Array]:
        return score(one.metrics, one.problem.mdp, one.reference, one.agent.learner, run, guess)

    return inputs.for_each_run(measure, run, guess)


@functools.partial(jax.jit, static_argnames="metrics")
def _own_scores(inputs: _Inputs, run: Progress, metrics: OwnMetrics) -> dict[str, Array]:
    return inputs.for_each_run(
        lambda one, run: own_scores(metrics, one.problem.mdp, one.agent.learner, run), run
    )


@jax.jit
def _tables(inputs: _Inputs, run: Progress) -> tuple[Array, Array]:
    return inputs.for_each_run(
        lambda one, run: table_of(one.problem.mdp, one.agent.learner, run), run
    )


@jax.jit
def _first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)
