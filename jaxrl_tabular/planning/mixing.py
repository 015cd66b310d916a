"""MDPs with a policy built in, so that one optimiser serves for evaluation too.

Call these under jit.
"""

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.model.mdp import MDP, tidied

_LISTS = "next_state", "probability", "reward", "terminated"


def following(mdp: MDP, policy: Array) -> MDP:
    """The MDP whose one action is `policy`."""
    mdp, states = tidied(mdp), jnp.arange(mdp.num_states)
    if policy.ndim == 1:
        lists = {name: getattr(mdp, name)[states, policy][:, None] for name in _LISTS}
    else:
        weighted = mdp.with_arrays(probability=policy[..., None] * mdp.probability)
        lists = {name: getattr(weighted, name).reshape(len(states), 1, -1) for name in _LISTS}
    return mdp.with_arrays(**lists, legal=mdp.legal[:, :1] | True)


def exploring(mdp: MDP, epsilon: Array) -> MDP:
    """The MDP in which, with chance `epsilon`, a random legal action replaces the chosen one."""
    mdp = tidied(mdp)
    uniform = mdp.legal / mdp.legal.sum(axis=1, keepdims=True, dtype=mdp.reward.dtype)
    random = following(mdp, epsilon * uniform)
    meant = mdp.with_arrays(probability=(1 - epsilon) * mdp.probability)
    lists = {
        name: jnp.concatenate(
            [getattr(meant, name), getattr(random, name).repeat(mdp.num_actions, axis=1)], axis=2
        )
        for name in _LISTS
    }
    return mdp.with_arrays(**lists)
