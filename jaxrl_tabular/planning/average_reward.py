"""The best reward per step, by relative value iteration."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import two_sum
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning import graph
from jaxrl_tabular.planning.estimate import MAX_ITERATIONS, ConvergenceError, Goal
from jaxrl_tabular.planning.methods.policy_iteration import improve_policies
from jaxrl_tabular.planning.model import chosen
from jaxrl_tabular.planning.outcomes import Outcomes


class AverageSolution(Struct):
    """gain + bias(s) = max_a E[r + bias(s')]."""

    gain: Array
    bias: Array  # [S], 0 in state 0
    q: Array  # [S, A]: E[r - gain + bias(s')]
    policy: Array  # [S]
    error_bound: Array  # On the gain, from every state, of the optimum and of the policy
    bias_error_bound: Array  # inf where equally good loops leave the bias undetermined
    converged: Array
    iterations: Array


class _BiasEstimate(Struct):
    bias: Array
    rest: Array  # The bias's digits beyond one float
    policy: Array
    gain: Array
    error_bound: Array
    iterations: Array
    apart: Array  # [2]: two states that are proven to differ in gain, or else -1
    finished: Array


def average_reward(
    mdp: MDP, *, tolerance: Any = None, max_iterations: int = MAX_ITERATIONS
) -> AverageSolution:
    """Find the best long-run reward per step of an MDP that never ends. Its discount plays no part.

    `tolerance` bounds the error of the gain, and is otherwise as for `solve`. Periodic chains are
    solved, and so are several chains that have the same gain.

    Raises:
        ConvergenceError: If the gain depends on the start, or the tolerance cannot be met. Under
            `jit` or `vmap`, `converged` is false instead.
    """
    goal = Goal.checked(mdp, tolerance, max_iterations)
    solution, apart, ends = relative_values(_without_derivative(mdp.unnamed()), goal)
    if not checks.is_traced(solution):
        if ends >= 0:
            raise ValueError(
                "average reward is for an MDP that never ends, but it can in state "
                f"{mdp.state_name(int(ends))!r}; let such outcomes lead to a start, or use solve"
            )
        if apart[0] >= 0:
            poor, rich = (mdp.state_name(int(state)) for state in apart)
            raise ConvergenceError(
                f"the MDP is multichain: state {poor!r} cannot earn as much per step as state "
                f"{rich!r}; solve its parts separately, or use a discount"
            )
    goal.require(solution.converged, solution.error_bound, solution.iterations)
    return solution


@jax.custom_jvp
def _without_derivative(mdp: MDP) -> MDP:
    return mdp


@_without_derivative.defjvp
def _refuse(*_: Any) -> Any:
    raise NotImplementedError("average_reward has no derivative; use solve with a discount near 1")


@cached_jit
def relative_values(mdp: MDP, goal: Goal) -> tuple[AverageSolution, Array, Array]:
    """With no error: the solution, two states that differ in gain, and one that can end, or -1."""
    mdp = mdp.with_arrays(discount=jnp.ones_like(mdp.discount))
    model = Outcomes.of(lax.optimization_barrier(mdp))
    can_end = (model.legal & (model.ending > 0)).any(axis=0)
    zeros, unknown = jnp.zeros_like(model.mean_reward[0]), jnp.asarray(jnp.inf, model.reward.dtype)
    first = _BiasEstimate(
        bias=zeros,
        rest=zeros,
        policy=model.greedy(model.mean_reward),
        gain=jnp.nan * unknown,
        error_bound=unknown,
        iterations=jnp.int32(0),
        apart=jnp.full(2, -1, jnp.int32),
        finished=can_end.any(),
    )
    last = lax.while_loop(
        lambda last: ~last.finished, lambda last: _refine(model, goal, last), first
    )
    converged = goal.accepts(last.error_bound, last.gain, chosen(model.reward_size, last.policy))
    bias = last.bias - last.bias[0]
    solution = AverageSolution(
        gain=last.gain,
        bias=bias,
        q=jnp.where(mdp.available, model.action_values(bias).T - last.gain, -jnp.inf),
        policy=last.policy,
        error_bound=last.error_bound,
        bias_error_bound=_bias_error(model, goal, last, bias, converged),
        converged=converged,
        iterations=last.iterations,
    )
    return solution, last.apart, jnp.where(can_end.any(), jnp.argmax(can_end), -1)


def _refine(model: Outcomes, goal: Goal, last: _BiasEstimate) -> _BiasEstimate:
    """Whatever the bias, every state's gain lies between the least and the greatest residual."""
    advantage, noise = model.advantage(last.bias)
    noise += 4 * model.roundoff * jnp.abs(advantage)
    floor = chosen(noise, last.policy).max()
    # The bias needs more digits than the gain, so without a tolerance take all there are.
    enough = jnp.maximum(goal.absolute - floor, floor / 4)

    def gaps_at(offset: Array) -> Array:
        return advantage + (model.ahead(offset) - offset[None])

    def step(carry: Any) -> Any:
        offset, count, _ = carry
        residual = model.best(gaps_at(offset))
        # Half steps keep a periodic chain from oscillating.
        return offset + (residual - residual[0]) / 2, count + 1, jnp.ptp(residual)

    length = jnp.minimum(last.iterations + 64, goal.max_iterations - last.iterations)
    start = last.rest, jnp.int32(0), jnp.full_like(floor, jnp.inf)
    offset, count, spread = lax.while_loop(lambda c: (c[2] > enough) & (c[1] < length), step, start)

    gaps, noise = gaps_at(offset), noise + model.backup_error(offset)
    policy = model.greedy(gaps)
    lowest, highest = chosen(gaps - noise, policy), model.best(gaps + noise)
    gain = lowest.min() / 2 + highest.max() / 2
    bound = 1.001 * (highest.max() - lowest.min()) / 2 + model.roundoff * jnp.abs(gain)

    # The same holds within the states that each state can reach.
    chain = model.under(policy)
    sound = jnp.isfinite(bound)
    at_most = graph.largest_ahead(model, model.legal, jnp.where(sound, highest, 0))
    at_least = -graph.largest_ahead(chain, chain.legal, jnp.where(sound, -lowest, 0))
    multichain = at_least.max() - at_most.min() > 2 * goal.absolute
    settled = (spread <= enough) & ((bound <= goal.absolute) | (bound > 0.9 * last.error_bound))
    bias, rest = two_sum(last.bias, offset)
    return _BiasEstimate(
        bias=bias,
        rest=rest,
        policy=policy,
        gain=gain,
        error_bound=jnp.where(sound, bound, jnp.inf),
        iterations=last.iterations + count,
        apart=jnp.where(multichain, jnp.stack([at_most.argmin(), at_least.argmax()]), -1).astype(
            jnp.int32
        ),
        finished=settled | multichain | ~sound | (last.iterations + count >= goal.max_iterations),
    )


def _bias_error(
    model: Outcomes, goal: Goal, last: _BiasEstimate, bias: Array, converged: Array
) -> Array:
    """The bias is the best total of r - gain up to a state that the best policy keeps visiting."""
    chain, count = model.under(last.policy), len(bias)

    def spread(_: Any, visits: Array) -> Array:
        return (visits + chain.pushed(visits)) / 2

    # The busiest state is reached soonest, which keeps the bound tight.
    visits = lax.fori_loop(
        0, jnp.minimum(last.iterations + 64, 10_000), spread, jnp.ones_like(bias)
    )
    recurrent = graph.end_components(chain, chain.legal)[0][0]
    home = jnp.argmax(jnp.where(recurrent, visits, -1))
    homeward = Outcomes.from_lists(
        count,
        next_state=jnp.where((model.next_state == home) | ~converged, count, model.next_state),
        probability=model.probability,
        reward=model.reward - jnp.where(converged, last.gain, 0),
        legal=model.legal,
        discount=model.discount,
        roundoff=model.roundoff,
        roundings=model.roundings,
    )
    reward_error = (
        jnp.where(converged, last.error_bound, 0) + 2 * model.roundoff * model.reward_size
    )
    total = improve_policies(homeward, goal, last.policy, reward_error)
    rounding = 4 * model.roundoff * jnp.abs(total.values).max()
    error = jnp.abs(total.values - total.values[0] - bias).max() + 2 * total.error_bound + rounding
    return jnp.where(converged & jnp.isfinite(error), error, jnp.inf)
