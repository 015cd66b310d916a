"""One step of a learner over logged transitions. Both engines repeat this very function."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import Counter, float_type, lookup, stored, strongly_typed
from jaxrl_tabular.core.programs import Closure, without_numbers
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.learners.parts.likelihood import NoProbabilities
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.learners.traced import TracedLearner, experience_of
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.interaction import Agent
from jaxrl_tabular.runs.packed_rows import PackedRows


class Kept(Struct):
    """What is kept of a step, or of all steps. What nobody gives is None."""

    log_likelihood: Any
    recorded: Any


class Observer(Struct):
    """Looks at the memory before each update. Users' code in it is traced already."""

    has_likelihood: bool = static()
    log_probabilities: Closure | None  # None for a learner that is all the library's own
    record: Closure | None

    @classmethod
    def of(cls, learner: Learner, record: Any, task: Task, agent: Agent) -> Self:
        """`learner` is the one that was given, and the agent's is the one that runs."""
        if record is not None and not callable(record):
            raise TypeError(f"record must be a function (memory, transition), not {record!r:.60}")
        observation, transition = experience_of(learner, task)
        memory_type = functools.partial(jax.eval_shape, interaction.first_memory, task, agent)
        has_likelihood, log_probabilities = not learner.is_synchronous, None
        if has_likelihood and isinstance(agent.learner, TracedLearner):
            with contextlib.suppress(NoProbabilities):
                # The fields are arguments, or a derivative would count each of them twice.
                code, example = without_numbers(learner), (learner, memory_type(), observation)
                log_probabilities = Closure.of(_log_probabilities, code, *example)
            has_likelihood = log_probabilities is not None
        if record is not None:
            record = Closure.of(_recorded, record, memory_type(), transition)
        return cls(
            has_likelihood=has_likelihood, log_probabilities=log_probabilities, record=record
        )

    def one_step(self) -> Kept:
        """The shapes and types."""
        number = jax.ShapeDtypeStruct((), float_type())
        return Kept(
            log_likelihood=number if self.has_likelihood else None,
            recorded=self.record and self.record.program.result,
        )


def _log_probabilities(
    _: Learner, learner: Learner, memory: Any, observation: Observation
) -> Array:
    logs, shape = (
        jnp.asarray(learner.log_probabilities(memory, observation)),
        observation.legal.shape,
    )
    if logs.shape != shape or not jnp.issubdtype(logs.dtype, jnp.floating):
        raise TypeError(
            f"{type(learner).__name__}.log_probabilities must give floats of shape {shape}, "
            f"not {jax.typeof(logs)}"
        )
    return logs


def _recorded(record: Callable[..., Any], memory: Any, transition: Transition) -> Any:
    return strongly_typed(record(memory, transition))


class Given(Struct):
    """What is fixed for one run."""

    task: Task
    agent: Agent
    observer: Observer
    rows: PackedRows


class Replayed(Struct):
    """What changes in one run."""

    memory: Any
    steps: Counter  # A masked row is no step, and uses no random numbers.
    row: Array
    kept: Kept


def begin(given: Given, memory: Any) -> Replayed:
    length, one_step = len(given.rows), given.observer.one_step()
    kept = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), one_step)
    return Replayed(memory=memory, steps=Counter.zero(), row=jnp.uint32(0), kept=kept)


def step(given: Given, state: Replayed) -> Replayed:
    transition, counts = given.rows.read(state.row, given.task)

    def taken(memory: Any) -> tuple[Any, Counter, Kept]:
        kept = _observed(given, memory, transition)
        memory = interaction.updated(given.agent, memory, transition, state.steps)
        return memory, state.steps.add(1), kept

    def skipped(memory: Any) -> tuple[Any, Counter, Kept]:
        return memory, state.steps, jax.tree.map(jnp.zeros_like, given.observer.one_step())

    if counts is None:
        memory, steps, kept = taken(state.memory)
    else:
        memory, steps, kept = lax.cond(counts, taken, skipped, state.memory)
    kept = jax.tree.map(lambda rows, new: stored(rows, new, state.row), state.kept, kept)
    return Replayed(memory=memory, steps=steps, row=state.row + 1, kept=kept)


def _observed(given: Given, memory: Any, transition: Transition) -> Kept:
    observer, log_likelihood = given.observer, None
    if observer.has_likelihood:
        legal = lookup(given.task.legal, transition.state)
        observation = Observation(state=transition.state, legal=legal, time=transition.time)
        of_actions = observer.log_probabilities or type(given.agent.learner).log_probabilities
        logs = of_actions(given.agent.learner, memory, observation)
        log_likelihood = lookup(logs, transition.action).astype(float_type())
    recorded = observer.record and observer.record(memory, transition)
    return Kept(log_likelihood=log_likelihood, recorded=recorded)
