"""Experience: what an agent sees, and how it is drawn from a model."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl_tabular.core import checks, elementary
from jaxrl_tabular.core.compiling import cached_jit, numpy_if_small
from jaxrl_tabular.core.numerics import (
    bitcast_to_int,
    float_type,
    from_start,
    lookup,
    namespace,
)
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.alias import Categorical, alias_columns
from jaxrl_tabular.model.game import Game
from jaxrl_tabular.model.mdp import MDP, require_one_model
from jaxrl_tabular.model.steps import over_steps
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.simulated import Simulated
from jaxrl_tabular.model.validity import is_valid, is_valid_stack, spoiled_unless

_LONGEST_TIME = 2**31 - 1
_NOISE = 0x6E6F6973  # Folded into a step's key; a simulator is unlikely to fold in the same.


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
    outcomes: Any  # The storage's `Draws`, or else its simulator
    legal: Array  # [S, A]
    discount: Array
    time_limit: Array | None
    reward_std: Array | None
    # In a game, each player's legal actions. A step then takes a joint action, and pays [N].
    players: tuple[Array, ...] = ()

    @staticmethod
    def of(mdp: MDP) -> "Sampler":
        require_one_model(mdp)
        if checks.is_traced(mdp):
            mdp = spoiled_unless(is_valid(mdp), mdp)
        return (_from_arrays if mdp.storage.is_stored else _from_code)(mdp.unnamed())

    @staticmethod
    def of_steps(stack: MDP, mdps: Sequence[MDP]) -> "Sampler":
        """With an axis of steps in front of each array. `stack` is that of the `mdps`."""
        if any(x.reward_std is not None for x in mdps):
            stack = stack._changed(reward_std=jnp.stack([_noise_of(x, stack) for x in mdps]))
        return _from_stack(stack)

    @property
    def simulator(self) -> Simulated | None:
        return self.outcomes if isinstance(self.outcomes, Simulated) else None

    def observe(self, state: ArrayLike, time: ArrayLike = 0) -> Observation:
        """The observation in a state of your choice."""
        state = from_start(state, len(self.legal)).astype(jnp.int32)
        return Observation(
            state=state, legal=lookup(self.legal, state), time=jnp.asarray(time, jnp.int32)
        )

    @jax.jit
    def reset(self, key: Array) -> Observation:
        """Start an episode."""
        self._require_model()
        return self.observe(self.start.sample(key))

    @jax.jit
    def step(self, observation: Observation, action: Array, key: Array) -> Transition:
        """Take an action. One that is illegal or does not exist ends the episode and pays NaN.

        In a state whose every action pays -inf, each ends the episode and pays that.
        """
        self._require_model()
        state, action = jnp.asarray(observation.state), jnp.asarray(action, jnp.int32)
        outcome = self.outcomes.draw(key, state.astype(jnp.uint32), action.astype(jnp.uint32))
        destination = bitcast_to_int(outcome[..., 0])
        reward = outcome[..., 1 : 1 + len(self.players)] if self.players else outcome[..., 1]
        reward = self._noisy(reward, state, action, key)
        return self._led(observation, action, destination >> 1, reward, destination & 1 == 1)

    def _noisy(self, reward: Array, state: Array, action: Array, key: Array) -> Array:
        if (std := self.reward_std) is None:
            return reward
        noise = elementary.normal(jax.random.fold_in(key, _NOISE), reward.shape, reward.dtype)
        return reward + (lookup(std, state, action) if std.ndim else std) * noise

    def _require_model(self) -> None:
        if self.simulator:
            self.simulator.listed()

    def reset_hidden(self, key: Array) -> tuple[Any, Observation]:
        """Like `reset`, but for a simulator too, whose hidden state comes first.

        A model's is None.
        """
        if not self.simulator:
            return None, self.reset(key)
        hidden, row = self.simulator.reset(key)
        return hidden, self.observe(jnp.clip(row, 0, len(self.legal) - 1))

    def step_hidden(
        self, hidden: Any, observation: Observation, action: Array, key: Array
    ) -> tuple[Any, Transition]:
        """Likewise for `step`.

        Going on in a row outside the table ends the episode and pays NaN.
        """
        if not self.simulator:
            return None, self.step(observation, action, key)
        hidden, row, reward, ends = self.simulator.step(hidden, action, key)
        inside = row.astype(jnp.uint32) < len(self.legal)
        reward = jnp.where(
            inside | ends, self._noisy(reward, observation.state, action, key), jnp.nan
        )
        outcome = jnp.where(inside, row, observation.state), reward, ends | ~inside
        return hidden, self._led(observation, action, *outcome)

    def _led(
        self, observation: Observation, action: Array, next_state: Array, reward: Array, ends: Array
    ) -> Transition:
        exists = action.astype(jnp.uint32) < self.legal.shape[1]
        state, terminated = jnp.asarray(observation.state), ends | ~exists
        limit = self.time_limit
        return Transition(
            state=state,
            action=action,
            reward=jnp.where(exists, reward, jnp.nan),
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


def _prepared(mdp: MDP) -> Sampler:
    available, xp, several = mdp.available, namespace(mdp), (mdp.start > 0).sum() > 1
    has_choice, is_spoiled = available.any(axis=1), xp.isnan(mdp.discount)
    # An illegal action must not look like a free way out, unless the state has no other.
    refused = xp.where(mdp.legal.any(axis=1), -xp.inf, 0)
    refused = xp.where(has_choice | is_spoiled, xp.nan, refused).astype(float_type())
    players = mdp.legal_by_player if isinstance(mdp, Game) else ()
    return Sampler(
        start=Categorical(columns=alias_columns(mdp.start)),
        only_start=xp.where(several, -1, mdp.start.argmax()).astype(jnp.int32),
        outcomes=mdp.storage.drawn(available & ~is_spoiled, refused),
        legal=available | ~has_choice[:, None],
        discount=mdp.discount,
        time_limit=mdp.time_limit,
        reward_std=mdp.reward_std,
        players=tuple(own | ~has_choice[:, None] for own in players),
    )


def _noise_of(mdp: MDP, stack: MDP) -> Array:
    own = jnp.broadcast_to(0.0 if mdp.reward_std is None else mdp.reward_std, mdp.legal.shape)
    return jnp.pad(own, [(0, 0), (0, stack.num_actions - mdp.num_actions)])


@cached_jit
def _from_stack(stack: MDP) -> Sampler:
    valid = is_valid_stack(stack)
    sampler = over_steps(lambda mdp: _prepared(spoiled_unless(valid, mdp)), stack)
    if not isinstance(storage := stack.storage, Factored):
        return sampler
    # These take the place of a table for each step, which is then never computed.
    shared: Any = storage.transition
    outcomes = sampler.outcomes.replace(transition=shared.each(storage.chance_drawn).stacked())
    return sampler.replace(outcomes=outcomes)


_from_arrays, _from_code = numpy_if_small(_prepared), cached_jit(_prepared)
