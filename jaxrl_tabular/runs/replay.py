"""`replay`: a learner over given transitions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_tabular import engines
from jaxrl_tabular.compiler.launch.kernel import CpuShare
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_by_shapes, cached_jit
from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.numerics import namespace
from jaxrl_tabular.core.randomness import seed_words
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.core.slicing import Slices
from jaxrl_tabular.learners.protocol import Learner, target_of
from jaxrl_tabular.learners.stalling import may_stall
from jaxrl_tabular.metrics.scores import shown_table
from jaxrl_tabular.model.mdp import MDP, concrete_if_known, require_one_mdp
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs import interaction, replay_step
from jaxrl_tabular.runs.answers import described
from jaxrl_tabular.runs.columns import Log, checked_shape, spoiled_unless
from jaxrl_tabular.runs.dead_ends import require_no_dead_end, spoiled_unless_learnable
from jaxrl_tabular.runs.interaction import Agent
from jaxrl_tabular.runs.logged_steps import LoggedTask, in_rounds, in_sequence
from jaxrl_tabular.runs.packed_rows import PackedRows
from jaxrl_tabular.runs.replay_step import Given, Observer, Replayed
from jaxrl_tabular.runs.run import Run
from jaxrl_tabular.runs.settings import checked_learner
from jaxrl_tabular.runs.tables import own_table
from jaxrl_tabular.runs.user_code import CodeReader

_FIRST_STEPS = 1024


def replay(
    learner: Learner,
    experience: Any,
    mdp: MDP | None = None,
    *,
    shape: tuple[int, int] | None = None,
    discount: Any = None,
    seed: Any = 0,
    engine: str = "auto",
    record: Callable[[Any, Transition], Any] | None = None,
) -> Run:
    """Give a learner these transitions, one after another. It never acts.

    It works under `jit`, `vmap` and `grad`, over the data too. Invalid data raise an error that
    names the row, or give NaN if they are traced.

    Args:
        learner: The learning rule.
        experience: A `Rollout`, or the columns `state`, `action`, `reward`, `next_state` and
            `terminated`, and optionally `truncated`, `episode`, `next_action` and `mask`.
        mdp: The model, for its legal actions, discount and range of rewards. Without one, give the
            next two.
        shape: The numbers of states and actions.
        discount: From 0 to 1.
        seed: For a learner that draws random numbers of its own.
        engine: As for `train`.
        record: `record(memory, transition)` gives arrays to keep, before each step's update.

    Returns:
        A run whose `log_likelihood` has, for each row, the log of the probability that the learner
        gave the action before that row's update, and whose `recorded` has what `record` gave.
        Both are 0 in masked rows.
    """
    require_own_jax()
    if (mdp is None) != (shape is not None) or (mdp is None) != (discount is not None):
        raise TypeError("give either an mdp, or both shape=(states, actions) and discount")
    log = Log.of(experience)
    task, available = _task(log, learner, mdp, shape, discount)
    learner = checked_learner(task, learner, acts=False)
    code = CodeReader().read(learner, task)
    runnable, target = code.runnable(learner), described(target_of(learner), code, task)
    agent = Agent(learner=runnable, seed=seed_words(seed))
    task = task.replace(may_stall=may_stall(runnable, task.discount))
    horizon = target.criterion.horizon
    rows = in_sequence(log, task.legal, next_actions=learner.needs_next_action, horizon=horizon)
    if learner.is_synchronous:
        rows = in_rounds(log, rows, task.legal)

    name, count = type(learner).__name__, len(rows.state)
    observer = Observer.of(learner, record, task, agent)
    is_transformed = checks.is_transformed(task, agent, observer, rows)
    packed = PackedRows.of(rows, task)
    packed = packed if is_transformed else _padded(packed)
    given = machine.on_device(Given(task=task, agent=agent, observer=observer, rows=packed))
    size, obstacle = _inspected(given, engine)
    machine.require_memory(4 * size, f"{name} on these transitions")
    chosen = engines.choose(engine, obstacle, name)
    if is_transformed:
        end = engines.differentiated(_in_one_computation, chosen, given)
    else:
        end = _in_slices(chosen, given, count)

    kept = jax.tree.map(lambda x: _first_rows(x, count), end.kept)
    if not learner.is_synchronous:
        kept = jax.tree.map(functools.partial(_in_given_rows, log), kept)
    table, diverged = _shown_table(available, agent.learner, end.memory)
    results = table, end.memory, machine.on_device(kept)
    is_valid = log.is_valid()
    table, memory, kept = jax.tree.map(functools.partial(spoiled_unless, is_valid), results)
    return Run.of(
        table,
        target,
        metrics={},
        memory=memory,
        diverged=diverged | ~is_valid if checks.is_traced(is_valid) else diverged,
        log_likelihood=kept.log_likelihood,
        recorded=kept.recorded,
        log_steps=(),
        engine=chosen.name,
    )


def _task(log: Log, learner: Any, mdp: MDP | None, shape: Any, discount: Any) -> tuple[Task, Any]:
    """With the actions that results show. It checks the log against the task's shape."""
    legal: Any
    available: Any
    if mdp is None:
        states, actions = checked_shape(shape)
        machine.require_memory(8 * states * actions, f"a table of shape {shape}")
        legal = available = np.ones((states, actions), bool)
        discount = checks.fraction("discount", discount)
    else:
        require_one_mdp(mdp)
        whole = Task.of(mdp)
        if isinstance(learner, Learner):  # Or else `checked_learner` will refuse it.
            require_no_dead_end(learner, whole)
            mdp = spoiled_unless_learnable(learner, whole, mdp)
        legal, available, discount = whole.legal, concrete_if_known(mdp).available, mdp.discount
        if not checks.is_traced(legal):
            legal = np.asarray(legal)
    if checks.is_traced(discount):
        log.require_traced((discount >= 0) & (discount <= 1))
    log.check(*legal.shape)
    task = LoggedTask.seen_in(log, legal, discount)
    return task if mdp is None else task.knowing(whole), available


def _padded(rows: PackedRows) -> PackedRows:
    """So that few lengths need compiling."""
    room = max(1 << (len(rows) - 1).bit_length(), 64) - len(rows)
    return jax.tree.map(lambda x: np.pad(x, [(0, room)] + [(0, 0)] * (x.ndim - 1)), rows)


@functools.partial(cached_by_shapes, static=(1,))
def _inspected(given: Given, engine: str) -> tuple[int, str | None]:
    """The bytes of the run, and what keeps it from being fused."""
    state = jax.eval_shape(_first_state, given)
    return machine.size_in_bytes(state), engines.obstacle(replay_step.step, given, state, engine)


@cached_jit
def _first_memory(task: Task, agent: Agent) -> Any:
    return rounded_as_written(interaction.first_memory, task, agent)(task, agent)


def _first_state(given: Given) -> Replayed:
    return replay_step.begin(given, _first_memory(given.task, given.agent))


@functools.partial(jax.jit, static_argnums=0)
def _in_one_computation(engine: engines.Engine, given: Given) -> Replayed:
    return _advanced(engine, given, _first_state(given), np.int32(len(given.rows)))


def _in_slices(engine: engines.Engine, given: Given, count: int) -> Replayed:
    state = _first_state(given)
    for steps in Slices(_FIRST_STEPS).of(count):
        state = jax.block_until_ready(_advanced(engine, given, state, np.int32(steps)))
    return state


@functools.partial(cached_jit, static=(0,))
def _advanced(engine: engines.Engine, given: Given, state: Replayed, count: Any) -> Replayed:
    step, longest = replay_step.step, len(given.rows)
    return engines.repeat(engine, step, longest, CpuShare(), given, state, count, np.True_)


def _first_rows(array: Any, count: int) -> Any:
    """JAX would compile a program for each count."""
    return array if checks.is_traced(array) else np.asarray(array)[:count]


def _in_given_rows(log: Log, array: Any) -> Any:
    """With 0 in the rows that the log has dropped."""
    if log.origins is None:
        return array
    whole = namespace(array).zeros((math.prod(log.given_shape), *array.shape[1:]), array.dtype)
    if checks.is_traced(array):
        return whole.at[log.origins].set(array, indices_are_sorted=True, unique_indices=True)
    whole[log.origins] = array
    return whole


@cached_jit
def _shown_table(available: Array, learner: Learner, memory: Any) -> tuple[Array, Array]:
    return shown_table(own_table(learner, memory), available, target_of(learner))
