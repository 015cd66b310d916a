"""Policy iteration with a proof of its answer, at any discount.

The proof solves the problem twice more, for the difference from the answer: with every residual
lowered by all that rounding can have done to it, and with every one raised. Each of the two
results is then checked to be a bound by one backup. So the bound follows the true length of
episodes, where the certificate of value iteration must assume 1 / (1 - discount).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.planning import graph
from jaxrl_tabular.planning.estimate import Estimate, Goal
from jaxrl_tabular.planning.methods.episodic import Reduction
from jaxrl_tabular.planning.methods.linear import Chains
from jaxrl_tabular.planning.model import chosen
from jaxrl_tabular.planning.outcomes import Outcomes

_SIDES = 0, 0, -1, 1  # Solve, refine, bound from below, bound from above


class _Iterate(Struct):
    policy: Array
    offset: Array
    gaps: Array  # [A, S], the residuals of `offset`
    iterations: Array
    culprit: Array
    stuck: Array  # Whether an improvement was drawn into a loop
    finished: Array


def improve_policies(
    original: Outcomes, goal: Goal, policy: Array, reward_error: Any = 0.0
) -> Estimate:
    """Start from `policy`, where that is legal. The bound allows for a `reward_error` too."""
    reduction = Reduction.of(original, reward_error)
    model = reduction.model
    reward_error = jnp.pad(jnp.broadcast_to(reward_error, original.legal.shape), ((0, 2), (0, 0)))
    usable = chosen(model.legal, policy) & (policy >= 0) & (policy < len(original.legal))
    policy = jnp.where(usable, policy, model.greedy(model.mean_reward))
    policy = graph.steer(model, model.legal, ~_trapped(model, policy), policy)

    def stage(carry: Any, side: Array) -> Any:
        base, last = carry
        advantage, noise = model.advantage(base)
        noise += reward_error + 6 * model.roundoff * jnp.abs(advantage)
        # The room in which the linear solves may be inexact
        margin = chosen(noise + jnp.abs(advantage), last.policy).max() / 16
        margin = jnp.maximum(margin, jnp.finfo(base.dtype).tiny / model.roundoff**2) * jnp.abs(side)
        reward = advantage + side * (noise + margin)
        threshold = jnp.select([side < 0, side > 0], [jnp.inf, margin / 2], noise)
        found = _improve_until_stable(
            model, reward, threshold, margin / 4, last, goal.max_iterations
        )

        slack = margin - model.backup_error(found.offset)
        proven = jnp.where(
            side > 0,
            model.best(found.gaps - slack).max() < 0,
            chosen(found.gaps + slack, found.policy).min() > 0,
        )
        distance = jnp.where(reduction.doomed, 0, side * found.offset).max()
        base += jnp.where(side == 0, found.offset, 0)
        kept = found.replace(policy=jnp.where(side == 0, found.policy, last.policy))
        return (base, kept), jnp.where(proven, distance, jnp.inf)

    zeros = jnp.zeros_like(model.mean_reward)
    start = _Iterate(
        policy=policy,
        offset=zeros[0],
        gaps=zeros,
        iterations=jnp.int32(0),
        culprit=jnp.int32(-1),
        stuck=jnp.bool_(False),
        finished=jnp.bool_(False),
    )
    (base, last), distances = lax.scan(stage, (zeros[0], start), jnp.array(_SIDES, zeros.dtype))
    sound = ~last.stuck & jnp.isfinite(base).all() & (model.discount <= 1)
    bound = jnp.where(sound, distances[2:].max(), jnp.inf)
    values, (policy, endless) = reduction.values(base), reduction.policy(last.policy)
    values = jnp.where(last.culprit < 0, values, jnp.nan)
    return Estimate(
        values=values,
        q=original.action_values(values).T,
        policy=policy,
        error_bound=bound,
        converged=goal.accepts(bound, values, chosen(original.reward_size, policy)),
        iterations=last.iterations,
        endless=endless,
        culprit=last.culprit,
    )


def _trapped(model: Outcomes, policy: Array) -> Array:
    """[S]: where the undiscounted policy can never end."""
    chain = model.under(policy)
    fades = jnp.broadcast_to(model.discount < 1, policy.shape)
    return ~graph.can_reach(chain, chain.legal, fades, or_end=True)


def _improve_until_stable(
    model: Outcomes, reward: Array, threshold: Array, accuracy: Array, start: _Iterate, limit: Any
) -> _Iterate:
    """Evaluate and improve for these rewards, switching only where the gain passes `threshold`."""
    # Rounding can make near ties alternate. The proof does not rest on having settled.
    patience = start.iterations + reward.shape[1] + 100

    def step(last: _Iterate) -> _Iterate:
        chain = model.under(last.policy)
        b = chosen(reward, last.policy)[:, None]
        chains = Chains.of(chain, jnp.ones_like(b)[None])
        offset = chains.solve(b, last.offset[:, None], accuracy, 4 * model.roundoff)[0][:, 0]
        gaps = reward + (model.discount * model.ahead(offset) - offset[None])

        gain = (
            gaps
            - threshold
            - jnp.where(accuracy > 0, 0, 64 * model.roundoff * jnp.abs(offset).max())
        )
        better = model.greedy(gain)
        switches = (chosen(gain, better) > 0) & (better != last.policy) & (last.iterations < limit)
        policy = jnp.where(switches, better, last.policy)
        # Only a loop that loses less than rounding can show draws an improving policy into it.
        trapped = _trapped(model, policy)
        earning = jnp.where(trapped, chosen(model.mean_reward + model.reward_size, policy), 0)
        return _Iterate(
            policy=jnp.where(trapped.any(), last.policy, policy),
            offset=offset,
            gaps=gaps,
            iterations=last.iterations + switches.any(),
            stuck=trapped.any(),
            culprit=jnp.where(earning.max() > 0, jnp.argmax(earning).astype(jnp.int32), -1),
            finished=trapped.any() | ~switches.any() | (last.iterations >= patience),
        )

    fresh = start.replace(offset=jnp.zeros_like(start.offset), finished=start.stuck)
    return lax.while_loop(lambda last: ~last.finished, step, fresh)
