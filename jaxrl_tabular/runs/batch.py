"""A batch of runs, driven from Python in short slices so that it can report and be stopped."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular import engines
from jaxrl_tabular.core import machine
from jaxrl_tabular.core.compiling import quick_jit, without_debugging
from jaxrl_tabular.core.numerics import Counter, float_type
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.randomness import as_numbers, is_key, like
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.metrics.reachable import Search
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.metrics.scores import score, table_of, totals
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.interaction import Agent, RunState
from jaxrl_tabular.runs.own_metrics import own_scores
from jaxrl_tabular.runs.placement import EACH_RUN, SHARED, Placement
from jaxrl_tabular.runs.problem import Plan, Point, Problem, begin

_SLICE_SECONDS = 0.1
_FIRST_SLICE, _LONGEST_SLICE = 64, 2**30
_MOST_COPIES = 4096


class _Inputs(Struct):
    problem: Problem  # Stacked like the rest, unless it is shared
    agent: Agent
    references: Reference | None  # One for each run, unless all share one
    active: Array
    shared: tuple[bool, bool] = static()  # The problem, and the reference
    metrics: tuple[str, ...] = static()
    engine: engines.Engine = static()
    placement: Placement = static()

    def _marked(self, each_run: Any, shared: Any) -> Any:
        problem, references = (shared if flag else each_run for flag in self.shared)
        return self.replace(problem=problem, agent=each_run, references=references, active=each_run)

    def on_devices(self) -> "_Inputs":
        specs = self._marked(EACH_RUN, SHARED)
        return jax.tree.map(lambda spec, part: self.placement.put(part, spec), specs, self)

    def for_each_run(self, function: Callable[..., Any], *arguments: Any, chunk: int = 0) -> Any:
        """`function(inputs, *arguments)` for each run, with at most `chunk` runs at a time."""
        axes = self._marked(0, None), *(0 for _ in arguments)

        def on_device(*local: Any) -> Any:
            if chunk in (0, self.placement.width):
                return jax.vmap(function, axes)(*local)

            @jax.jit
            def piece(start: Array) -> Any:
                def cut(own: bool, part: Any) -> Any:
                    rows = functools.partial(
                        lax.dynamic_slice_in_dim, start_index=start, slice_size=chunk
                    )
                    return jax.tree.map(rows, part) if own else part

                owned = self._marked(True, False), *(True for _ in arguments)
                return jax.vmap(function, axes)(*jax.tree.map(cut, owned, local))

            def unless_padding(start: Array) -> Any:
                nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(piece, start))
                return lax.cond(local[0].active[start], piece, lambda _: nothing, start)

            pieces = lax.map(unless_padding, jnp.arange(0, self.placement.width, chunk))
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), pieces)

        specs = self._marked(EACH_RUN, SHARED), *(EACH_RUN for _ in arguments)
        return self.placement.on_each_device(on_device, *specs)(self, *arguments)


class Batch:
    """Up to `placement.capacity` runs. Every array that it returns has one row for each."""

    def __init__(
        self,
        plan: Plan,
        placement: Placement,
        points: Sequence[Point],
        numbers: np.ndarray,
        seeds: np.ndarray,
    ) -> None:
        """Run i has `points[numbers[i]]` and `seeds[i]`."""
        self._positions = placement.positions(len(numbers))
        self._rows = np.zeros(placement.capacity, int)  # The padding repeats the first run.
        self._rows[self._positions] = np.arange(len(numbers))
        used, which = np.unique(numbers[self._rows], return_inverse=True)
        problems, learners, references = (
            [getattr(points[i], name) for i in used] for name in ("problem", "learner", "reference")
        )
        one_problem = all(problem is problems[0] for problem in problems)
        # Whether targets differ must not change the program, unless copies would cost much.
        one_reference = placement.width > _MOST_COPIES and all(
            reference is references[0] for reference in references
        )
        problem = problems[0] if one_problem else _stack(problems, which)
        inputs = _Inputs(
            problem=problem.replace(task=problem.task.replace(may_stall=plan.may_stall)),
            agent=Agent(learner=_stack(learners, which), seed=seeds[self._rows]),
            references=references[0] if one_reference else _stack(references, which),
            active=np.isin(np.arange(placement.capacity), self._positions),  # type: ignore[arg-type]
            shared=(one_problem, one_reference),
            metrics=plan.metrics,
            engine=plan.engine,
            placement=placement,
        )
        self._inputs = inputs.on_devices()
        self._run = _begin(self._inputs)
        self._guess: Any = np.zeros((placement.capacity, problems[0].mdp.num_states), float_type())
        self._search = None
        if plan.searches:
            problem, reference = inputs.problem, inputs.references
            assert reference is not None
            self._search = Search(
                problem.mdp, problem.available, reference, inputs.agent.learner, self._positions
            )
            self._search.prepare(self._run.memory, self._run.strayed, self._guess)
        self._slice, self._plan = _FIRST_SLICE, plan
        self.steps = 0

    def advance_to(self, steps: int) -> Iterator[int]:
        """Run, and pause after each slice to yield its length."""
        while self.steps < steps:
            if machine.cancelled():
                raise machine.Cancelled
            count, started = min(steps - self.steps, self._slice), time.perf_counter()
            self._run = jax.block_until_ready(_advance(self._inputs, self._run, np.int32(count)))
            if machine.cancelled():  # The kernel may have stopped short.
                raise machine.Cancelled
            fitting = int(count * _SLICE_SECONDS / (time.perf_counter() - started))
            self._slice = max(min(fitting, _LONGEST_SLICE), self._slice // 2, 1)
            self.steps += count
            yield count

    def _own_rows(self, array: Any) -> np.ndarray:
        rows = array.to_numpy() if isinstance(array, Counter) else np.asarray(as_numbers(array))
        return rows[self._positions]

    def scores(self) -> dict[str, np.ndarray]:
        scores = self._built_in_scores() if self._plan.metrics else {}
        if self._plan.own_metrics:
            scores |= _own_scores(self._inputs, self._run, self._plan.own_metrics)
        return {name: self._own_rows(value) for name, value in scores.items()}

    @without_debugging()
    def _built_in_scores(self) -> dict[str, Any]:
        inputs, run = self._inputs, self._run
        if self._search and (found := self._search.scores(run.memory, run.strayed, self._guess)):
            scores, self._guess = found[0] | totals(run), found[1]
            return {name: scores[name] for name in inputs.metrics}
        scores, self._guess = _score(inputs, run, inputs.placement.put(self._guess, EACH_RUN))
        return scores

    def tables(self, *, wanted: bool = True) -> tuple[Any, np.ndarray]:
        """The learner's table, if it is wanted off the device, and whether it has diverged."""
        tables, diverged = _tables(self._inputs, self._run)
        return self._own_rows(tables) if wanted else None, self._own_rows(diverged)

    def first_memory(self) -> Any:
        return _first(self._run.memory)

    def state(self) -> dict[str, np.ndarray]:
        """All that the runs need to go on, by name."""
        leaves = jax.tree.leaves_with_path((self._run, self._guess))
        return {jax.tree_util.keystr(path): self._own_rows(leaf) for path, leaf in leaves}

    def restore(self, state: Mapping[str, np.ndarray], steps: int) -> bool:
        """Go on from another batch's `state`, unless that has another form."""
        first = self.state()
        state = _with_compensation(state, first)
        forms = [{name: (x.shape, x.dtype) for name, x in s.items()} for s in (state, first)]
        if forms[0] != forms[1]:
            return False

        def restored(path: Any, leaf: Array) -> Array:
            rows = state[jax.tree_util.keystr(path)][self._rows]
            return like(self._inputs.placement.put(rows, EACH_RUN), leaf)

        self._run, self._guess = jax.tree.map_with_path(restored, (self._run, self._guess))
        self.steps = steps
        return True


def _with_compensation(state: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """Migrates the state of a release up to 0.2.0, whose plain step sizes kept nothing `lost`."""
    added = {x for x in first.keys() - state.keys() if x.endswith((".lost", ".least_plain_step"))}
    state = {**state, **{name: first[name] for name in added}}
    for name in (x for x in first.keys() & state.keys() if added and x.endswith(".extra.rows")):
        if first[name].shape[-1] == state[name].shape[-1] + 1:  # Monte Carlo notes it last.
            state[name] = np.pad(state[name], [(0, 0), (0, 0), (0, 1)])
    return state


def _stack(trees: Sequence[Any], rows: np.ndarray) -> Any:
    return jax.tree.map(lambda *x: (jnp if is_key(x[0]) else np).stack(x)[rows], *trees)


@quick_jit
def _begin(inputs: _Inputs) -> RunState:
    return inputs.for_each_run(
        lambda one: begin(one.problem.world, one.problem.task, one.agent, metrics=one.metrics)
    )


@functools.partial(jax.jit, donate_argnames="run")
def _advance(inputs: _Inputs, run: RunState, count: Array) -> RunState:
    def advance(one: _Inputs, run: RunState) -> RunState:
        fixed = one.problem.world, one.agent
        return engines.repeat(
            one.engine, interaction.step, _LONGEST_SLICE, fixed, run, count, one.active
        )

    return inputs.for_each_run(advance, run)


@quick_jit
def _score(inputs: _Inputs, run: RunState, guess: Array) -> tuple[dict[str, Any], Array]:
    def measure(one: _Inputs, run: RunState, guess: Array) -> tuple[dict[str, Any], Array]:
        return score(one.metrics, one.problem.mdp, one.references, one.agent.learner, run, guess)

    return inputs.for_each_run(measure, run, guess, chunk=inputs.placement.scored_together)


@functools.partial(jax.jit, static_argnames="metrics")
def _own_scores(inputs: _Inputs, run: RunState, metrics: Program) -> dict[str, Array]:
    def measure(one: _Inputs, run: RunState) -> dict[str, Array]:
        return own_scores(metrics, one.problem.mdp, one.agent.learner, run)

    return inputs.for_each_run(measure, run, chunk=inputs.placement.scored_together)


@quick_jit
def _tables(inputs: _Inputs, run: RunState) -> tuple[Array, Array]:
    return inputs.for_each_run(
        lambda one, run: table_of(one.problem.mdp, one.agent.learner, run), run
    )


@jax.jit
def _first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)
