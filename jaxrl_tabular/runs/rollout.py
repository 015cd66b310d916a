"""Episodes of a given policy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import float_type, lookup
from jaxrl_tabular.core.randomness import key_from_words, philox, seed_words
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.alias import Categorical
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.model.policies import is_valid_choice
from jaxrl_tabular.model.sampler import Sampler, Transition
from jaxrl_tabular.model.sharing import of_step
from jaxrl_tabular.model.steps import varies
from jaxrl_tabular.model.steps_policies import checked_at_each_step, checked_steps_policy
from jaxrl_tabular.model.stretches import Stretch, stretches_of
from jaxrl_tabular.runs.derivatives import guarded, sampled_in_model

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
    mdp: MDP | Sequence[MDP],
    policy: Any,
    *,
    episodes: int = 1,
    steps: int | None = None,
    seed: Any = 0,
) -> Rollout:
    """Sample whole episodes, side by side. It works under `jit` and `vmap`.

    Args:
        mdp: The model, or a list with one for each step.
        policy: [S] actions or [S, A] probabilities, or either with an axis of steps in front.
        episodes: How many. The first ones do not depend on how many follow.
        steps: Where to cut an episode short; by default at the MDP's time limit, or after the
            last of a list.
        seed: An integer or a JAX key.
    """
    mdps = list(mdp) if isinstance(mdp, list | tuple) else None
    stretches = stretches_of(mdps) if mdps else []
    model = stretches[0].model if mdps else mdp
    if not mdps:
        require_one_mdp(model)
    assert isinstance(model, MDP)
    limit = len(mdps) if mdps else model.time_limit
    if steps is None and (limit is None or checks.is_traced(limit)):
        raise ValueError("give steps, since the MDP has no time limit, or a traced one")
    episodes = checks.whole_number("episodes", episodes, least=1, most=2**31 - 1)
    steps = checks.whole_number(
        "steps", limit if steps is None else steps, least=1, most=len(mdps) if mdps else 2**31 - 1
    )
    machine.require_memory(
        episodes * steps * (_BYTES_PER_STEP + 3 * model.num_actions),
        f"a roll-out of {episodes:,} episodes of {steps:,} steps",
    )
    stretches = stretches or [Stretch(model, 0, steps)]
    policies = _checked_policies(policy, stretches)
    words = guarded(seed_words(seed), "rollout", policies, lambda _: {0: "the policy"})
    samplers = []
    for x in stretches:
        samplers.append(
            Sampler.of_steps(x.model, mdps[x.steps]) if mdps else Sampler.of(model.unnamed())
        )
        words = guarded(words, "rollout", x.model, sampled_in_model)
    return _rollout(samplers, policies, words, episodes, steps)


def _may_be_one_hot(policy: Any) -> bool:
    return checks.is_traced(policy) or bool((policy.sum(axis=1) <= 1).all())


def _checked_policies(policy: Any, stretches: list[Stretch]) -> Any:
    """With an axis of steps in front, which has length 1 if one policy serves all."""
    policy = checks.numeric_array("policy", policy)
    model, horizon = stretches[0].model, stretches[-1].steps.stop
    if not varies(model) and policy.shape == model.legal.shape and _may_be_one_hot(policy):
        policy = policy.astype(float_type())  # Even if there are as many steps as states
    policy, per_step = checked_steps_policy(policy, model, horizon)
    if checks.is_traced(policy, stretches) or not (per_step or varies(model)):
        return policy if per_step else policy[None]
    return np.stack(checked_at_each_step(policy, per_step, stretches))


def _behaviour(policies: Array, actions: int) -> tuple[Callable[..., Array], Array]:
    """A function from a key, a time and a state to an action; and where the policy is sound.

    A state whose row of a traced policy is no distribution pays NaN, as an illegal action does.
    """
    if policies.ndim == 3:
        is_sound = is_valid_choice(policies, jnp.ones(policies.shape, bool))
        return Categorical.of(policies).sample, is_sound
    chosen = policies.clip(0, actions - 1)
    return lambda _, time, state: lookup(chosen, time, state), chosen == policies


def _at(samplers: list[Sampler], time: Any, use: Callable[[Sampler], Any]) -> Any:
    """`use` of that time's sampler. There is one for all steps, or a stack for each stretch."""
    if samplers[0].legal.ndim == 2:
        return use(samplers[0])
    firsts = np.cumsum([0, *(len(x.legal) for x in samplers[:-1])], dtype=np.int32)

    def within(sampler: Sampler, first: int) -> Any:
        return use(of_step(sampler, time - first))

    ways = [functools.partial(within, *x) for x in zip(samplers, firsts.tolist(), strict=True)]
    return lax.switch(jnp.searchsorted(firsts[1:], time, "right", method="compare_all"), ways)


@functools.partial(cached_jit, static=(3, 4))
def _rollout(
    samplers: list[Sampler], policies: Array, seed: Array, episodes: int, steps: int
) -> Rollout:
    act, is_sound = _behaviour(policies, samplers[0].legal.shape[-1])

    def keys(number: Array, time: Any) -> list[Array]:
        words = philox(seed, time, number, 0, 1)
        return [key_from_words(words[0], words[2]), key_from_words(words[1])]

    def begin(number: Array) -> Any:
        start_key, action_key = keys(number, 0)
        hidden, first = _at(samplers[:1], 0, lambda x: x.reset_hidden(start_key))
        return hidden, first, act(action_key, 0, first.state), jnp.bool_(True)

    def step(number: Array, carry: Any, time: Array) -> Any:
        hidden, observation, action, alive = carry
        outcome_key, action_key = keys(number, time + 1)
        hidden, transition = _at(
            samplers, time, lambda x: x.step_hidden(hidden, observation, action, outcome_key)
        )
        reached = transition.next_state
        transition = transition.replace(
            reward=jnp.where(lookup(is_sound, time, observation.state), transition.reward, jnp.nan),
            truncated=transition.truncated | (time == steps - 1),
            next_legal=_at(samplers, time + 1, lambda x: lookup(x.legal, reached)),
            next_action=act(action_key, time + 1, reached),
        )
        shown = jax.tree.map(lambda x: jnp.where(alive, x, jnp.zeros_like(x)), transition)
        carry = hidden, transition.next_observation, transition.next_action
        return (*carry, alive & ~transition.done), (shown, alive)

    def step_back(later: Array, transition: Transition) -> tuple[Array, Array]:
        # A return of -inf stays out of the product, which would spoil the others' derivatives.
        is_lost = later == -jnp.inf
        total = transition.reward + transition.discount * jnp.where(is_lost, 0, later)
        total = jnp.where(is_lost & (transition.discount > 0), -jnp.inf, total)
        return total, total

    def episode(number: Array) -> Rollout:
        times = jnp.arange(steps, dtype=jnp.int32)
        transitions, mask = lax.scan(functools.partial(step, number), begin(number), times)[1]
        nothing = jnp.zeros_like(transitions.reward[0])
        returns = lax.scan(step_back, nothing, transitions, reverse=True)[1]
        return Rollout(transitions=transitions, mask=mask, returns=returns)

    return jax.vmap(episode)(jnp.arange(episodes, dtype=jnp.uint32))
