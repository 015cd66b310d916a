"""`replay`: a learner over given transitions."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_tabular import engines
from jaxrl_tabular.compiler.launch.kernel import CpuShare
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.numerics import Counter
from jaxrl_tabular.core.randomness import seed_words
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.core.slicing import Slices
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.learners.stalling import may_stall
from jaxrl_tabular.metrics.scores import shown_table
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.columns import columns_of, in_rounds, in_sequence, seen_task
from jaxrl_tabular.runs.dead_ends import require_no_dead_end
from jaxrl_tabular.runs.interaction import Agent
from jaxrl_tabular.runs.run import Run
from jaxrl_tabular.runs.settings import checked_learner
from jaxrl_tabular.runs.tables import own_table
from jaxrl_tabular.runs.user_code import CodeReader

_FIRST_STEPS = 1024


@cached_jit
def _first_memory(task: Task, agent: Agent) -> Any:
    return rounded_as_written(interaction.first_memory, task, agent)(task, agent)


def replay(
    learner: Learner,
    experience: Any,
    mdp: MDP | None = None,
    *,
    shape: tuple[int, int] | None = None,
    discount: Any = None,
    seed: Any = 0,
    engine: str = "auto",
) -> Run:
    """Give a learner these transitions, one after another. It never acts.

    Args:
        learner: The learning rule, which may be traced.
        experience: A `Rollout`, or the columns `state`, `action`, `reward`, `next_state` and
            `terminated`, and optionally `truncated` and `next_action`.
        mdp: The model, for its legal actions and discount. Without one, give the next two.
        shape: The numbers of states and actions.
        discount: From 0 to 1.
        seed: For a learner that draws random numbers of its own.
        engine: As for `train`.
    """
    require_own_jax()
    if (mdp is None) != (shape is not None) or (mdp is None) != (discount is not None):
        raise TypeError("give either an mdp, or both shape=(states, actions) and discount")
    columns = columns_of(experience)
    if mdp is None:
        states, actions = (
            checks.whole_number("each of shape", n, least=1, most=2**29)
            for n in checks.shaped("shape", shape, (2,))
        )
        machine.require_memory(8 * states * actions, f"a table of shape {shape}")
        legal: Any = np.ones((states, actions), bool)
        discount = checks.fraction("discount", discount)
    else:
        whole = Task.of(mdp)
        legal, discount = whole.legal, mdp.discount
    if checks.is_traced(legal):
        raise TypeError("replay checks its transitions against the MDP, so that cannot be traced")
    task = seen_task(columns, legal, discount)
    learner = checked_learner(task, learner, acts=False)
    if mdp is not None:
        require_no_dead_end(learner, whole)
    runnable, target = CodeReader().read(learner, task).runnable(learner), learner.target()
    agent = Agent(learner=runnable, seed=seed_words(seed))
    task = task.replace(may_stall=may_stall(runnable, task.discount))
    transitions = in_sequence(
        columns, task, next_actions=learner.needs_next_action, horizon=target.criterion.horizon
    )
    if learner.is_synchronous:
        transitions = in_rounds(transitions, task)

    size = machine.size_in_bytes(jax.eval_shape(interaction.first_memory, task, agent))
    machine.require_memory(4 * size, f"{type(learner).__name__} on these transitions")
    count, state = len(transitions.state), (_first_memory(task, agent), Counter.zero())
    length = max(1 << (count - 1).bit_length(), 64)  # So that few lengths need compiling
    fixed = agent, jax.tree.map(lambda x: x[np.minimum(np.arange(length), count - 1)], transitions)
    obstacle = engines.obstacle(_step, fixed, state, engine)
    chosen = engines.choose(engine, obstacle, type(learner).__name__)
    traced, fixed = checks.is_transformed(fixed, state), jax.device_put(fixed)
    for steps in [count] if traced else Slices(_FIRST_STEPS).of(count):
        state = jax.block_until_ready(_replay(chosen, length, fixed, state, np.int32(steps)))
    memory = state[0]
    available = task.legal if mdp is None else mdp.available
    table, diverged = _shown_table(available, agent.learner, memory)
    return Run.of(
        table,
        target,
        metrics={},
        memory=memory,
        diverged=diverged,
        log_steps=(),
        engine=chosen.name,
    )


@cached_jit
def _shown_table(available: Array, learner: Learner, memory: Any) -> tuple[Array, Array]:
    return shown_table(own_table(learner, memory), available, learner.target())


def _step(fixed: tuple[Agent, Transition], state: tuple[Any, Counter]) -> tuple[Any, Counter]:
    (agent, transitions), (memory, steps) = fixed, state
    transition = jax.tree.map(lambda column: column[steps.low], transitions)
    return interaction.updated(agent, memory, transition, steps), steps.add(1)


@functools.partial(cached_jit, static=(0, 1))
def _replay(engine: engines.Engine, length: int, fixed: Any, state: Any, count: Any) -> Any:
    return engines.repeat(engine, _step, length, CpuShare(), fixed, state, count, np.True_)
