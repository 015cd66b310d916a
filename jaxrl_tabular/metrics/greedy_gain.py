"""The reward per step of the policy that is greedy for a Q table."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import two_sum, unit_roundoff
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning import graph
from jaxrl_tabular.planning.mixing import following
from jaxrl_tabular.planning.outcomes import Outcomes

_FIRST_ROUND, _LONGEST_ROUND = 64, 2**20


def gain_from_start(mdp: MDP, policy: Array, tolerance: Array) -> Array:
    """Within `tolerance`, for any number of chains; or NaN if they mix too slowly to prove it.

    Steps change neither the gain of the start, nor that of the rewards averaged over them. And a
    state's gain lies between the least and the greatest of those averages that it can reach.
    """
    chain = Outcomes.of(following(*lax.stop_gradient((mdp, policy))))
    rewards, start = chain.mean_reward[0], lax.stop_gradient(mdp.start)
    tolerance += 16 * unit_roundoff(rewards) * jnp.abs(rewards).max()

    def half_step(_: Any, carry: Any) -> Any:
        """A half, so that periodic chains settle too."""
        visits, rewards, lost = carry
        change = chain.expect(chain.successors(rewards) - rewards[None, None])[0] / 2
        return (visits + chain.pushed(visits)) / 2, *two_sum(rewards, change + lost)

    def refine(state: Any) -> Any:
        carry, length, *_ = state
        visits, rewards, _ = carry = lax.fori_loop(0, length, half_step, carry)
        high, low = (
            sign * (visits * graph.largest_ahead(chain, chain.legal, sign * rewards)).sum()
            for sign in (1, -1)
        )
        return carry, 2 * length, (high + low) / 2 / visits.sum(), (high - low) / 2

    unknown = jnp.full_like(tolerance, jnp.inf)
    first = (start, jnp.where(jnp.isfinite(rewards), rewards, 0), jnp.zeros_like(rewards))
    _, _, gain, bound = lax.while_loop(
        lambda state: (state[3] > tolerance) & (state[1] <= _LONGEST_ROUND),
        refine,
        (first, _FIRST_ROUND, unknown, unknown),
    )
    return jnp.where(bound <= tolerance, gain, jnp.nan)
