"""A true bound on the error of float64 values, from one backup.

Adding c to V lowers each pair's residual by c times its leak, the chance that the step is the last
to count. So V* - V is at most the largest residual over leak, and a policy earns at least V plus
the least of its own. Each is first widened by all that rounding, of the inputs too, can have done.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import larger, lookup, stored, unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.methods.gauss_seidel.passes import outcomes_of, rewards_of
from jaxrl_tabular.planning.model import discount_error


class Answer(Struct):
    values: Array
    q: Array
    policy: Array
    error_bound: Array
    reward_size: Array  # The largest of the policy's mean magnitudes


def prove(mdp: MDP, roundings: Array, values: Array, answer: Answer) -> Answer:
    """Fill `answer` in from `Work.values`. `roundings` are those of each probability."""
    discount, roundoff = mdp.discount.astype(jnp.float64), unit_roundoff(mdp.probability)
    arithmetic = (mdp.next_state.shape[2] + 8) * 2.0**-53
    discount_rounding, share = discount_error(discount, roundoff), roundings * roundoff + arithmetic
    flushed = 8 * mdp.next_state.shape[2] * float(jnp.finfo(mdp.probability.dtype).tiny)

    def back_up(state: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        """Q, how far above and how far below V it can put the state, and the reward's size."""
        successor, chance = outcomes_of(mdp, state, action)
        chance, reward = chance.astype(jnp.float64), rewards_of(mdp, state, action)
        own, reached = lookup(values, state, 0), lookup(values, successor, 0)
        earned = reward + discount * reached
        q, paid, ahead, surprise = (
            (chance * x).sum()
            for x in (earned, jnp.abs(reward), jnp.abs(reached), jnp.abs(earned - own))
        )
        # Rounding a probability matters only as far as its outcome differs from the others. The
        # bound holds whether a row that misses 1 is scaled or taken at its word.
        excess = jnp.abs(chance.sum() - 1) + arithmetic
        noise = (share + excess) * surprise + (roundoff + arithmetic) * paid + flushed
        noise = 1.01 * (noise + (discount_rounding + arithmetic) * ahead + excess * jnp.abs(own))
        leak = 1 - discount + discount * jnp.where(successor == mdp.num_states, chance, 0).sum()
        leak = leak * (1 - 2 * share - excess) - 1.01 * (discount_rounding + excess)
        horizon = jnp.where(leak > 0, 1 / leak, np.nan)
        return q, (q - own + noise) * horizon, (own - q + noise) * horizon, paid

    def visit(state: Array, answer: Answer) -> Answer:
        def try_action(action: Array, carry: Any) -> Any:
            table, highest, best = carry
            q, above, below, paid = back_up(state, action)
            usable = lookup(mdp.legal, state, action) & (q != -np.inf)
            better = usable & ((below < best[0]) | (best[1] < 0))
            return (
                stored(table, jnp.where(usable, q, -np.inf), state, action),
                jnp.where(usable, jnp.maximum(highest, above), highest),
                tuple(jnp.where(better, *x) for x in zip((below, action, paid), best, strict=True)),
            )

        value = lookup(values, state, 0)
        nothing = answer.q, np.float64(0), (jnp.abs(value), np.int64(-1), np.float64(0))
        q, above, (below, action, paid) = lax.fori_loop(0, mdp.num_actions, try_action, nothing)
        bound = jnp.maximum(above, below) + unit_roundoff(answer.values) * jnp.abs(value) + flushed
        return Answer(
            values=stored(answer.values, value, state),
            q=q,
            policy=stored(answer.policy, jnp.maximum(action, 0), state),
            error_bound=jnp.maximum(answer.error_bound, bound),
            reward_size=larger(answer.reward_size, paid),
        )

    answer = answer.replace(error_bound=np.float64(0), reward_size=np.float64(0))
    answer = lax.fori_loop(0, mdp.num_states, visit, answer)
    sound = jnp.isfinite(answer.error_bound) & jnp.isfinite(answer.values).all()
    return answer.replace(error_bound=jnp.where(sound, 1.001 * answer.error_bound, np.inf))
