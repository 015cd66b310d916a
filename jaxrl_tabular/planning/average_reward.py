"""The reward per step in the long run."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.contract.request import MAX_ITERATIONS
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import on_device
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.model.policies import checked_policy
from jaxrl_tabular.model.validity import is_valid_start
from jaxrl_tabular.planning.asking import goal_of, rule_of
from jaxrl_tabular.planning.criteria import long_run
from jaxrl_tabular.planning.results import Result, common_fields, require
from jaxrl_tabular.xla.watching import Watch

_ROUNDINGS = 4  # In a mean of gains: of the start, of a difference, of a product and of the result


class AverageSolution(Result):
    """gains(s) + bias(s) = E[r + bias(s')] under the policy.

    `error_bound` is on `gain` and on each of the `gains`, of the optimum and of the policy.
    """

    gain: Array  # The mean of the gains under the start distribution
    gains: Array  # [S]
    bias: Array  # [S], 0 in the first feasible state
    q: Array  # [S, A]: E[r - gains(s) + bias(s')]
    policy: Array  # [S], or the one that was given
    bias_error_bound: Array  # inf where several closed classes leave the bias undetermined
    iterations: Array


def average_reward(
    mdp: MDP,
    policy: Any = None,
    *,
    tolerance: Any = None,
    max_iterations: int = MAX_ITERATIONS,
    engine: str = "auto",
) -> AverageSolution:
    """Find the long-run reward per step of an MDP that never ends. Its discount plays no part.

    It is the best from each state, or that of `policy`, which is [S] actions or [S, A]
    probabilities. Chains may be periodic, and may fall into parts with different gains.
    `tolerance` bounds the error of the gains, and the arguments are otherwise as for `solve`.

    Raises:
        ConvergenceError: If the tolerance cannot be met. Under `jit` or `vmap`, `converged` is
            false instead.
    """
    require_one_mdp(mdp)
    goal, watch = goal_of(tolerance, max_iterations), Watch(progress=None, shares_devices=True)
    policy = None if policy is None else checked_policy(policy, mdp)
    attempt = long_run(mdp, rule_of(policy=policy), goal, engine, watch)
    require(attempt, mdp, goal)
    found, fields = attempt.answer, common_fields(attempt)
    gain, rounding = _from_start(mdp, found.gains)
    bound = checks.numeric_array("error_bound", found.error_bound)  # Adding compiles nothing.
    fields["error_bound"] = bound + rounding
    fields["converged"] &= is_valid_start(mdp)
    own = {x: getattr(found, x) for x in ("gains", "bias_error_bound", "iterations")}
    own["policy"] = found.policy if policy is None else policy
    return on_device(AverageSolution(**fields, **own, gain=gain, bias=found.values))


def _from_start(mdp: MDP, gains: Any) -> tuple[Any, Any]:
    """The mean gain, and what rounding adds to its error. Equal gains give just that number."""
    xp = checks.namespace_for(gains, mdp.start)
    start, gains = (xp.asarray(x, float) for x in (mdp.start, gains))
    is_lost = gains == -np.inf
    gains = xp.where(is_lost, 0, gains)
    level = gains[start.argmax()]
    mean, spread = level + (start * (gains - level)).sum(), (start * abs(gains - level)).sum()
    rounding = _ROUNDINGS * np.finfo(float_type()).epsneg * (spread + abs(level))
    rounding = xp.where(spread > 0, rounding, 0)
    if xp is jnp:
        plain = (start * gains).sum()  # It gives the derivative.
        mean = lax.stop_gradient(mean) + (plain - lax.stop_gradient(plain))
        mean, rounding = (
            mean * jnp.where(is_valid_start(mdp), 1, np.nan),
            lax.stop_gradient(rounding),
        )
    mean = xp.where((is_lost & (start > 0)).any(), -np.inf, mean)
    return mean.astype(float_type()), rounding.astype(float_type())
