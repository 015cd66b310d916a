"""Experience: what an agent sees, and how it is drawn from a model."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl_tabular.core.compiling import numpy_if_small
from jaxrl_tabular.core.numerics import (
    bitcast_to_float,
    bitcast_to_int,
    float_type,
    from_start,
    lookup,
    namespace,
)
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.alias import Categorical, alias_columns
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.model.storage import Draws

_LONGEST_TIME = 2**31 - 1


class Observation(Struct):
    """Where an agent is when it must act."""

    state: Array  # [] int32
    legal: Array  # [A] bool
    time: Array  # [] int32, the steps so far in this episode; it stays at 2^31 - 1


class Transition(Struct):
    """One step of experience. All fields are scalars but `next_legal`."""

    state: Array
    action: Array
    reward: Array
    next_state: Array  # The state reached, even where the episode ends
    next_legal: Array  # [A] bool
    discount: Array  # The MDP's, or 0 on termination. A time limit leaves it alone.
    terminated: Array
    truncated: Array  # The time limit is reached. Termination wins where both are set.
    time: Array  # 0 for the first step of an episode
    next_action: Array | None = None  # Given to learners that set `needs_next_action`

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated

    @property
    def next_observation(self) -> Observation:
        time = jnp.minimum(self.time, _LONGEST_TIME - 1) + 1
        return Observation(state=self.next_state, legal=self.next_legal, time=time)


class Sampler(Struct):
    """An MDP prepared so that `reset` and `step` are quick. Build it with `of`."""

    start: Categorical
    only_start: Array  # The state, or -1 if there are several
    outcomes: Draws  # Of the destination and the reward, side by side for one load
    legal: Array  # [S, A]
    discount: Array
    time_limit: Array | None

    @staticmethod
    @numpy_if_small
    def of(mdp: MDP) -> "Sampler":
        require_one_mdp(mdp)
        storage, available, xp = mdp.storage, mdp.available, namespace(mdp)
        legal, used = available | ~available.any(axis=1, keepdims=True), storage.spread(available)
        probability = xp.where(used, storage.probability, storage.is_first).astype(float_type())
        reward = xp.where(used & (probability > 0), storage.reward, 0).astype(float_type())
        # An illegal action must not look like a free way out.
        reward = xp.where(storage.spread(legal), reward, jnp.nan)
        next_state = xp.clip(storage.next_state, 0, mdp.num_states - 1)
        destination = bitcast_to_float(2 * next_state + (storage.terminated | ~used), reward)
        several = (mdp.start > 0).sum() > 1
        return Sampler(
            start=Categorical(columns=alias_columns(mdp.start)),
            only_start=xp.where(several, -1, mdp.start.argmax()).astype(jnp.int32),
            outcomes=storage.replace(probability=probability).draws(
                xp.stack([destination, reward], axis=-1)
            ),
            legal=legal,
            discount=mdp.discount,
            time_limit=mdp.time_limit,
        )

    def observe(self, state: ArrayLike, time: ArrayLike = 0) -> Observation:
        """The observation in a state of your choice."""
        state = from_start(state, len(self.legal)).astype(jnp.int32)
        return Observation(
            state=state, legal=lookup(self.legal, state), time=jnp.asarray(time, jnp.int32)
        )

    @jax.jit
    def reset(self, key: Array) -> Observation:
        """Start an episode."""
        return self.observe(self.start.sample(key))

    @jax.jit
    def step(self, observation: Observation, action: Array, key: Array) -> Transition:
        """Take an action. One that is illegal or does not exist ends the episode and pays NaN."""
        state, action = jnp.asarray(observation.state), jnp.asarray(action, jnp.int32)
        pair = state.astype(jnp.uint32), action.astype(jnp.uint32)
        outcome = self.outcomes.draw(key, *pair)
        destination = bitcast_to_int(outcome[..., 0])
        exists = pair[1] < self.legal.shape[1]
        next_state, terminated = destination >> 1, (destination & 1 == 1) | ~exists
        limit = self.time_limit
        return Transition(
            state=state,
            action=action,
            reward=jnp.where(exists, outcome[..., 1], jnp.nan),
            next_state=next_state,
            next_legal=lookup(self.legal, next_state),
            discount=jnp.where(terminated, 0, self.discount),
            terminated=terminated,
            truncated=jnp.bool_(False) if limit is None else observation.time >= limit - 1,
            time=observation.time,
        )

    def step_everywhere(self, key: Array) -> Transition:
        """One outcome of each pair, as [S, A] arrays. An illegal action ends and pays 0."""
        state, action = (lax.broadcasted_iota(jnp.int32, self.legal.shape, axis) for axis in (0, 1))
        endless = self.replace(time_limit=None)
        each = endless.step(self.observe(state, jnp.zeros_like(state)), action, key)
        return each.replace(
            reward=jnp.where(self.legal, each.reward, 0), truncated=jnp.zeros_like(self.legal)
        )
