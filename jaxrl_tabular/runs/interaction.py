"""One step of a learner in an MDP, or of several in a game. Both engines repeat this function."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import Counter, RunningSum, lookup, strongly_typed
from jaxrl_tabular.core.randomness import key_from_words, philox
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.core.wide_product import high_word
from jaxrl_tabular.learners.players import each_player
from jaxrl_tabular.learners.protocol import Learner, target_of
from jaxrl_tabular.metrics.table import Need, needs_of
from jaxrl_tabular.model.sampler import Observation, Sampler, Transition
from jaxrl_tabular.model.storage.padded import AliasDraws
from jaxrl_tabular.model.task import Task

# The third word of Philox's counter, after the two of the step number. A block of four random
# words that nothing uses is never computed, so Q-learning pays for one. The fourth word numbers
# the further blocks that a game needs.
_MAIN, _EXTRA, _FIRST_ACTION, _FIRST_MEMORY, _RESET = range(5)
_MODELS_BLOCK = np.uint32(2**32 - 1)
_MOST_WIDENED = 2**20  # Bytes of outcomes


class World(Struct):
    """What the runs on one MDP share."""

    sampler: Sampler
    # V*(s) - Q*(s, a) for the regret, as [S, A] or [H, S, A], unless the outcomes carry it
    gap: Array | None

    @classmethod
    def of(cls, sampler: Sampler, gap: Array | None) -> Self:
        """A gap beside an outcome comes in the same load, which pays while the rows stay cached."""
        draws = sampler.outcomes
        if (
            gap is not None
            and isinstance(draws, AliasDraws)
            and (gap.ndim, gap.dtype) == (2, np.float32)
            and draws.rows.nbytes <= _MOST_WIDENED
        ):
            return cls(sampler=sampler.replace(outcomes=draws.carrying(gap)), gap=None)
        return cls(sampler=sampler, gap=gap)

    def gap_of(self, now: Observation, action: Array, key: Array) -> Array:
        """`key` is the step's own, so that the compiler merges this draw with the step's."""
        if self.gap is None:
            pair = now.state.astype(jnp.uint32), action.astype(jnp.uint32)
            return self.sampler.outcomes.draw(key, *pair)[2]
        return lookup(self.gap, *(now.time, now.state, action)[-self.gap.ndim :])


class Agent(Struct):
    """What is fixed for one run."""

    learner: Any  # A `Learner`, or a game's `Players`
    seed: Any  # [2] uint32
    player: int = static(default=0)

    def of_player(self, player: int) -> "Agent":
        return Agent(learner=self.learner.learners[player], seed=self.seed, player=player)


class Tally(Struct):
    """For a run that pauses when it has made `goal` episodes, or `cap` steps."""

    ended: Array
    goal: Array
    cap: Array
    reward: RunningSum  # Of the latest episode
    length: Array

    @property
    def is_capped(self) -> Array:
        """At a pause."""
        return self.ended < self.goal

    def after(self, transition: Transition) -> "Tally":
        so_far = jax.tree.map(lambda x: jnp.where(transition.time == 0, 0, x), self.reward)
        return self.replace(
            ended=self.ended + transition.done,
            reward=so_far.add(transition.reward),
            length=transition.time + 1,
        )

    def pauses(self, steps: Counter) -> Array:
        return (self.ended >= self.goal) | (steps.low >= self.cap)


class RunState(Struct):
    """What changes in one run. The totals that nobody asked for are None."""

    memory: Any
    state: Array
    action: Any  # Chosen already, so that the table is written before it is read; in a game, [N]
    time: Array
    strayed: Array  # Whether any action was illegal
    steps: Counter
    words: tuple[Array, ...]  # The next step's main blocks, which have no input to wait for
    reward: RunningSum | None
    regret: RunningSum | None
    episodes: Counter | None
    hidden: Any  # A simulator's state
    tally: Tally | None
    stopping: Any = None  # A `Stopping`, if the run has a rule
    paused: Array | None  # The engines look for it here, at the end.


def first_memory(task: Task, agent: Agent) -> Any:
    key = key_from_words(*philox(agent.seed, 0, 0, _FIRST_MEMORY, agent.player)[:2])
    return strongly_typed(agent.learner.init(task, key))


def updated(agent: Agent, memory: Any, transition: Transition, steps: Counter) -> Any:
    """The memory after the transition that follows this many `steps`."""
    key = key_from_words(*philox(agent.seed, steps.low, steps.high, _EXTRA, agent.player)[2:])
    return agent.learner.update(memory, transition, key)


def begin(
    world: World, task: Task, agent: Agent, metrics: tuple[str, ...], by_episodes: bool
) -> RunState:
    none, needs = jnp.uint32(0), needs_of(metrics)
    sampler, learner = world.sampler, agent.learner
    rewards = (len(sampler.players),) if sampler.players else ()
    tally = Tally(
        ended=none, goal=none, cap=none, reward=RunningSum.zero(rewards), length=jnp.int32(0)
    )
    steps = Counter.zero()
    words = _words(agent, steps, _FIRST_ACTION)
    of_model = _of_model(agent, steps, _FIRST_ACTION, words)
    if sampler.simulator:
        hidden, observation = sampler.reset_hidden(key_from_words(*of_model))
    else:
        hidden, observation = None, _reset(sampler, learner, of_model[0])
    start = _start_players if sampler.players else _start_learner
    memory, action = start(task, agent, observation, words)
    return RunState(
        memory=memory,
        state=observation.state,
        action=action,
        time=observation.time,
        strayed=jnp.bool_(False),
        steps=steps,
        words=_words(agent, steps, _MAIN),
        reward=RunningSum.zero(rewards) if Need.REWARD in needs else None,
        regret=RunningSum.zero() if Need.REGRET in needs else None,
        episodes=Counter.zero() if Need.EPISODE_COUNT in needs else None,
        hidden=hidden,
        tally=tally if by_episodes else None,
        paused=jnp.bool_(True) if by_episodes else None,
    )


def _words(agent: Agent, steps: Counter, purpose: int) -> tuple[Array, ...]:
    """A block for every two players."""
    blocks = range((len(each_player(agent.learner)) + 1) // 2)
    return tuple(x for i in blocks for x in philox(agent.seed, steps.low, steps.high, purpose, i))


def _action_key(agent: Agent, words: tuple[Array, ...]) -> Array:
    """The first player of a block has its second half."""
    block, is_second = divmod(agent.player, 2)
    first = 4 * block if is_second else 4 * block + 2
    return key_from_words(*words[first : first + 2])


def _of_model(agent: Agent, steps: Counter, purpose: int, words: tuple[Array, ...]) -> Any:
    """Two words: those that a lone learner leaves over, or else of a block that may go unused."""
    if len(each_player(agent.learner)) == 1:
        return words[:2]
    return philox(agent.seed, steps.low, steps.high, purpose, _MODELS_BLOCK)[:2]


def _start_learner(
    task: Task, agent: Agent, observation: Observation, words: tuple[Array, ...]
) -> tuple[Any, Array]:
    """The first memory and the first action."""
    memory = first_memory(task, agent)
    return memory, _act(agent.learner, memory, observation, _action_key(agent, words))


def _start_players(
    task: Task, agent: Agent, observation: Observation, words: tuple[Array, ...]
) -> tuple[Any, Array]:
    starts = (
        _start_learner(
            own.replace(may_stall=task.may_stall),
            agent.of_player(player),
            observation.replace(legal=lookup(own.legal, observation.state)),
            words,
        )
        for player, own in enumerate(task.players)
    )
    memories, actions = zip(*starts, strict=True)
    return memories, jnp.stack(actions)


def aimed(run: RunState, count: Array, cap: Any) -> tuple[RunState, Array]:
    """The run made ready for `count` more steps or episodes, and the most steps that may take."""
    if run.tally is None:
        return run, count
    goal = run.tally.goal + count.astype(jnp.uint32)
    tally = run.tally.replace(goal=goal, cap=jnp.asarray(cap, jnp.uint32))
    return run.replace(tally=tally, paused=tally.pauses(run.steps)), jnp.asarray(cap, jnp.int32)


def step(fixed: tuple[World, Agent], run: RunState) -> RunState:
    """Execute the chosen action, learn from the outcome, and choose the next action."""
    world, agent = fixed
    sampler, learner = world.sampler, agent.learner
    steps = run.steps.add(1)
    words = _words(agent, steps, _MAIN)
    if learner.is_synchronous:
        transitions = sampler.step_everywhere(key_from_words(*run.words[:2]))
        memory = updated(agent, run.memory, transitions, run.steps)
        return run.replace(memory=memory, steps=steps, words=words)

    of_model = _of_model(agent, run.steps, _MAIN, run.words)
    key = key_from_words(*of_model[: 2 if sampler.simulator else 1])
    now = _observe(sampler, run.state, run.time)
    taken = _joint_action(sampler, run.action) if sampler.players else run.action
    hidden, transition = sampler.step_hidden(run.hidden, now, taken, key)
    if horizon := target_of(learner).criterion.horizon:
        transition = transition.replace(truncated=run.time >= horizon - 1)
    hidden, start = _next_start(sampler, agent, run, hidden, transition.done)
    learn_and_act = _all_learn_and_act if sampler.players else _learn_and_act
    memory, observation, action = learn_and_act(sampler, agent, run, transition, start)

    tally = run.tally and run.tally.after(transition)
    return RunState(
        memory=memory,
        state=observation.state,
        action=action,
        time=observation.time,
        strayed=run.strayed | jnp.isnan(transition.reward).any(),
        steps=steps,
        words=words,
        reward=run.reward and run.reward.add(transition.reward),
        regret=run.regret and run.regret.add(world.gap_of(now, taken, key)),
        episodes=run.episodes and run.episodes.add(transition.done),
        hidden=hidden,
        tally=tally,
        paused=None if tally is None else tally.pauses(steps),
    )


def _next_start(sampler: Sampler, agent: Agent, run: RunState, hidden: Any, done: Array) -> Any:
    """The hidden state to go on from, and the state in which a new episode begins."""

    def simulated() -> Any:
        words = philox(agent.seed, run.steps.low, run.steps.high, _RESET, 0)
        fresh, observation = sampler.reset_hidden(key_from_words(*words[:2]))
        return fresh, observation.state

    def drawn() -> Array:
        word = _of_model(agent, run.steps, _MAIN, run.words)[1]
        return _reset(sampler, agent.learner, word).state

    if sampler.simulator:
        return lax.cond(done, simulated, lambda: (hidden, run.state))
    return None, lax.cond(
        done & ((sampler.only_start < 0) | agent.learner.exploring_starts),
        drawn,
        lambda: sampler.only_start,
    )


def _learn_and_act(
    sampler: Sampler, agent: Agent, run: RunState, transition: Transition, start: Array
) -> tuple[Any, Observation, Array]:
    """Looking things up is the main cost of a step, so what few steps need is under a `cond`."""
    learner, done, reached = agent.learner, transition.done, transition.next_observation

    def restarted(where: Array) -> Observation:
        state, time = jnp.where(where, start, reached.state), jnp.where(where, 0, reached.time)
        return _observe(sampler, state, time)

    def act(observation: Observation) -> Array:
        return _act(learner, memory, observation, _action_key(agent, run.words))

    if learner.needs_next_action:
        extra = philox(agent.seed, run.steps.low, run.steps.high, _EXTRA, agent.player)
        action = _act(learner, run.memory, reached, key_from_words(*extra[:2]))
        memory = updated(agent, run.memory, transition.replace(next_action=action), run.steps)
        unforeseen = done
    elif learner.ignores_final_state:
        ahead = restarted(transition.terminated)
        shown = transition.replace(next_state=ahead.state, next_legal=ahead.legal)
        memory = updated(agent, run.memory, shown, run.steps)
        action, unforeseen = act(ahead), transition.truncated & ~transition.terminated
    else:
        memory = updated(agent, run.memory, transition, run.steps)
        return memory, restarted(done), act(restarted(done))
    action = lax.cond(unforeseen, lambda: act(_observe(sampler, start, 0)), lambda: action)
    return memory, restarted(done), action


def _joint_action(sampler: Sampler, actions: Array) -> Array:
    """It is -1, and so does not exist, if some player's action does not."""
    joint, exists = jnp.int32(0), jnp.bool_(True)
    for action, legal in zip(actions, sampler.players, strict=True):
        joint = joint * legal.shape[1] + action
        exists &= action.astype(jnp.uint32) < legal.shape[1]
    return jnp.where(exists, joint, -1)


def _all_learn_and_act(
    sampler: Sampler, agent: Agent, run: RunState, transition: Transition, start: Array
) -> tuple[Any, Observation, Array]:
    """Each player is shown the state, its own action and its own reward."""
    turns = (
        _learn_and_act(
            sampler.replace(legal=legal),
            agent.of_player(player),
            run.replace(memory=run.memory[player]),
            transition.replace(
                action=run.action[player],
                reward=transition.reward[player],
                next_legal=lookup(legal, transition.next_state),
            ),
            start,
        )
        for player, legal in enumerate(sampler.players)
    )
    memories, observations, actions = zip(*turns, strict=True)
    return memories, observations[0], jnp.stack(actions)


def _observe(sampler: Sampler, state: Array, time: Any) -> Observation:
    return sampler.observe(state.astype(jnp.uint32), time)  # It then needs no check for a sign.


def _reset(sampler: Sampler, learner: Learner, word: Array) -> Observation:
    if learner.exploring_starts:
        return sampler.observe(high_word(word, jnp.uint32(len(sampler.legal))))
    return sampler.reset(key_from_words(word))


def _act(learner: Learner, memory: Any, observation: Observation, key: Array) -> Array:
    return learner.act(memory, observation, key).astype(jnp.int32)
