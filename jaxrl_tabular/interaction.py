"""One step of a learner in a sampled MDP. Both engines repeat this very function."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.learners.protocol import Learner, Task
from jaxrl_tabular.numerics import Counter, RunningSum
from jaxrl_tabular.randomness import key_from_words, philox
from jaxrl_tabular.sampler import Observation, Sampler
from jaxrl_tabular.structs import Struct

# The third word of Philox's counter, after the two of the step number. A block of four random
# words that nothing uses is never computed, so Q-learning pays for one.
_MAIN, _EXTRA, _FIRST_ACTION, _FIRST_MEMORY = range(4)


class World(Struct):
    """What the runs on one MDP share."""

    sampler: Sampler
    gap: Array | None  # [S, A], V*(s) - Q*(s, a), if regret is recorded


class Agent(Struct):
    """What is fixed for one run."""

    learner: Learner
    seed: Any  # [2] uint32


class Progress(Struct):
    """What changes in one run. The totals that nobody asked for are None."""

    memory: Any
    state: Array
    action: Array  # Chosen already, so that the table is written before it is read
    time: Array
    strayed: Array  # Whether any action was illegal
    steps: Counter
    words: tuple[Array, ...]  # The next step's main block, which has no input to wait for
    reward: RunningSum | None
    regret: RunningSum | None
    episodes: Counter | None


def begin(world: World, agent: Agent, metrics: tuple[str, ...]) -> Progress:
    sampler, learner = world.sampler, agent.learner
    words = philox(agent.seed, 0, 0, _FIRST_ACTION, 0)
    memory_key = key_from_words(*philox(agent.seed, 0, 0, _FIRST_MEMORY, 0)[:2])
    task = Task(legal=sampler.legal, discount=sampler.discount, time_limit=sampler.time_limit)
    memory = jax.tree.map(_strongly_typed, learner.init(task, memory_key))
    observation = sampler.reset(key_from_words(words[0]))
    return Progress(
        memory=memory,
        state=observation.state,
        action=_act(learner, memory, observation, key_from_words(*words[2:])),
        time=observation.time,
        strayed=jnp.bool_(False),
        steps=Counter.zero(),
        words=philox(agent.seed, 0, 0, _MAIN, 0),
        reward=RunningSum.zero() if "reward" in metrics else None,
        regret=RunningSum.zero() if "regret" in metrics else None,
        episodes=Counter.zero() if "episodes" in metrics else None,
    )


def step(fixed: tuple[World, Agent], run: Progress) -> Progress:
    """Execute the chosen action, learn from the outcome, and choose the next action."""
    world, agent = fixed
    sampler, learner = world.sampler, agent.learner
    main = run.words
    steps = run.steps.add(1)
    words = philox(agent.seed, steps.low, steps.high, _MAIN, 0)
    extra = philox(agent.seed, run.steps.low, run.steps.high, _EXTRA, 0)

    transition = sampler.step(
        sampler.observe(run.state, run.time), run.action, key_from_words(main[0])
    )
    reached, done = transition.next_observation, transition.done
    if learner.needs_next_action:
        next_action = _act(learner, run.memory, reached, key_from_words(*extra[:2]))
        transition = transition.replace(next_action=next_action)
    memory = learner.update(run.memory, transition, key_from_words(*extra[2:]))
    _require_same_form(learner, run.memory, memory)

    fresh = sampler.reset(key_from_words(main[1]))
    observation = sampler.observe(
        jnp.where(done, fresh.state, reached.state), jnp.where(done, fresh.time, reached.time)
    )
    action = _act(learner, memory, observation, key_from_words(*main[2:]))
    if learner.needs_next_action:
        action = jnp.where(done, action, next_action)

    regret = None
    if run.regret is not None and world.gap is not None:
        regret = run.regret.add(
            jnp.where(jnp.isnan(transition.reward), jnp.nan, world.gap[run.state, run.action])
        )
    return Progress(
        memory=memory,
        state=observation.state,
        action=action,
        time=observation.time,
        strayed=run.strayed | jnp.isnan(transition.reward),
        steps=steps,
        words=words,
        reward=run.reward and run.reward.add(transition.reward),
        regret=regret,
        episodes=run.episodes and run.episodes.add(done),
    )


def _strongly_typed(leaf: Any) -> Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _act(learner: Learner, memory: Any, observation: Observation, key: Array) -> Array:
    action = jnp.asarray(learner.act(memory, observation, key))
    if action.shape or not jnp.issubdtype(action.dtype, jnp.integer):
        raise TypeError(
            f"{type(learner).__name__}.act must return one integer, not {jax.typeof(action)}"
        )
    return action.astype(jnp.int32)


def _require_same_form(learner: Learner, before: Any, after: Any) -> None:
    old, new = (
        jax.tree.map(lambda leaf: f"{jax.typeof(leaf).dtype}{list(jnp.shape(leaf))}", memory)
        for memory in (before, after)
    )
    if jax.tree.flatten(old) != jax.tree.flatten(new):
        raise TypeError(
            f"{type(learner).__name__}.update must return a memory of the form that init made, "
            f"{old}, not {new}"
        )
