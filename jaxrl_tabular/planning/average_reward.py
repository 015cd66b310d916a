"""The best reward per step."""

from typing import Any

import jax
from jax import Array

from jaxrl_tabular.contract.request import MAX_ITERATIONS
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import on_device
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.planning.asking import goal_of
from jaxrl_tabular.planning.criteria import long_run
from jaxrl_tabular.planning.results import Result, common_fields, require
from jaxrl_tabular.xla.watching import Watch


class AverageSolution(Result):
    """gain + bias(s) = max_a E[r + bias(s')].

    `error_bound` is on the gain, from every feasible state, of the optimum and of the policy.
    """

    gain: Array
    bias: Array  # [S], 0 in the first feasible state
    q: Array  # [S, A]: E[r - gain + bias(s')]
    policy: Array  # [S]
    bias_error_bound: Array  # inf where equally good loops leave the bias undetermined
    iterations: Array


def average_reward(
    mdp: MDP, *, tolerance: Any = None, max_iterations: int = MAX_ITERATIONS, engine: str = "auto"
) -> AverageSolution:
    """Find the best long-run reward per step of an MDP that never ends. Its discount plays no part.

    `tolerance` bounds the error of the gain, and the arguments are otherwise as for `solve`.
    Periodic chains are solved, and so are several chains that have the same gain.

    Raises:
        ConvergenceError: If the gain depends on the start, or the tolerance cannot be met. Under
            `jit` or `vmap`, `converged` is false instead.
    """
    require_one_mdp(mdp)
    goal, watch = goal_of(tolerance, max_iterations), Watch(progress=None, shares_devices=True)
    attempt = long_run(
        _without_derivative(mdp) if checks.is_traced(mdp) else mdp, goal, engine, watch
    )
    require(attempt, mdp, goal)
    found = attempt.answer
    own = {x: getattr(found, x) for x in ("gain", "policy", "bias_error_bound", "iterations")}
    return on_device(AverageSolution(**common_fields(attempt), bias=found.values, **own))


@jax.custom_jvp
def _without_derivative(mdp: MDP) -> MDP:
    return mdp


@_without_derivative.defjvp
def _refuse(*_: Any) -> Any:
    raise NotImplementedError("average_reward has no derivative; use solve with a discount near 1")
