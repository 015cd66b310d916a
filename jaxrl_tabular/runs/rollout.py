"""Episodes of a given policy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.randomness import key_from_words, philox, seed_words
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.alias import Categorical
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.model.policies import action_probabilities, checked_policy
from jaxrl_tabular.model.sampler import Sampler, Transition

_BYTES_PER_STEP = 160  # With the copies that are made on the way


class Rollout(Struct):
    """Arrays are [episodes, steps]. Past an episode's end they hold 0, and `mask` is false."""

    transitions: Transition
    mask: Array
    returns: Array  # The discounted rewards from this step to the episode's last

    @property
    def lengths(self) -> Array:
        return self.mask.sum(axis=-1)

    @property
    def complete(self) -> Array:
        """[episodes]: whether it terminated. The returns of the others lack all that came after."""
        return self.transitions.terminated.any(axis=-1)


def rollout(
    mdp: MDP, policy: Any, *, episodes: int = 1, steps: int | None = None, seed: Any = 0
) -> Rollout:
    """Sample whole episodes, side by side. It works under `jit` and `vmap`.

    Args:
        mdp: The model.
        policy: [S] actions or [S, A] probabilities.
        episodes: How many. The first ones do not depend on how many follow.
        steps: Where to cut an episode short; by default at the MDP's time limit.
        seed: An integer or a JAX key.
    """
    require_one_mdp(mdp)
    if steps is None and (mdp.time_limit is None or checks.is_traced(mdp.time_limit)):
        raise ValueError("give steps, since the MDP has no time limit, or a traced one")
    episodes = checks.whole_number("episodes", episodes, least=1, most=2**31 - 1)
    steps = checks.whole_number(
        "steps", mdp.time_limit if steps is None else steps, least=1, most=2**31 - 1
    )
    machine.require_memory(
        episodes * steps * (_BYTES_PER_STEP + 3 * mdp.num_actions),
        f"a roll-out of {episodes:,} episodes of {steps:,} steps",
    )
    policy, sampler = checked_policy(policy, mdp), Sampler.of(mdp.unnamed())
    return _rollout(sampler, policy, seed_words(seed), episodes, steps)


@functools.partial(cached_jit, static=(3, 4))
def _rollout(sampler: Sampler, policy: Array, seed: Array, episodes: int, steps: int) -> Rollout:
    behaviour = Categorical.of(action_probabilities(policy, sampler.legal.shape[1]))

    def episode(number: Array) -> Rollout:
        def keys(time: Any) -> list[Array]:
            words = philox(seed, time, number, 0, 1)
            return [key_from_words(words[0], words[2]), key_from_words(words[1])]

        def step(carry: Any, _: None) -> Any:
            hidden, observation, action, alive = carry
            outcome_key, action_key = keys(observation.time + 1)
            hidden, transition = sampler.step_hidden(hidden, observation, action, outcome_key)
            transition = transition.replace(
                truncated=transition.truncated | (observation.time == steps - 1),
                next_action=behaviour.sample(action_key, transition.next_state),
            )
            shown = jax.tree.map(lambda x: jnp.where(alive, x, jnp.zeros_like(x)), transition)
            carry = hidden, transition.next_observation, transition.next_action
            return (*carry, alive & ~transition.done), (shown, alive)

        def step_back(later: Array, transition: Transition) -> tuple[Array, Array]:
            total = transition.reward + transition.discount * later
            return total, total

        start_key, action_key = keys(0)
        hidden, first = sampler.reset_hidden(start_key)
        start = hidden, first, behaviour.sample(action_key, first.state), jnp.bool_(True)
        transitions, mask = lax.scan(step, start, length=steps)[1]
        nothing = jnp.zeros_like(transitions.reward[0])
        returns = lax.scan(step_back, nothing, transitions, reverse=True)[1]
        return Rollout(transitions=transitions, mask=mask, returns=returns)

    return jax.vmap(episode)(jnp.arange(episodes, dtype=jnp.uint32))
