"""The best reward per step."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_tabular.chains.rows import table_of
from jaxrl_tabular.compiler.launch.routine import run, to_fill
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import on_device
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP, with_lists
from jaxrl_tabular.planning.estimate import ConvergenceError, checked_goal, require
from jaxrl_tabular.planning.goal import Goal
from jaxrl_tabular.planning.matrix_free import gain
from jaxrl_tabular.planning.matrix_free.rounds import PATIENCE_WITH_ONE_POLICY
from jaxrl_tabular.planning.matrix_free.watching import Watch
from jaxrl_tabular.planning.methods import long_run
from jaxrl_tabular.planning.methods.plan import MAX_ITERATIONS
from jaxrl_tabular.planning.optimise import can_be_listed, is_computed

_PATIENCE_BEFORE_LISTING = 2


class AverageSolution(Struct):
    """gain + bias(s) = max_a E[r + bias(s')]."""

    gain: Array
    bias: Array  # [S], 0 in the first feasible state
    q: Array  # [S, A]: E[r - gain + bias(s')]
    policy: Array  # [S]
    error_bound: Array  # On the gain, from every state, of the optimum and of the policy
    bias_error_bound: Array  # inf where equally good loops leave the bias undetermined
    converged: Array
    iterations: Array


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
    goal = checked_goal(mdp, tolerance, max_iterations)
    return best_gain(_without_derivative(mdp) if checks.is_traced(mdp) else mdp, goal, Watch())[0]


@jax.custom_jvp
def _without_derivative(mdp: MDP) -> MDP:
    return mdp


@_without_derivative.defjvp
def _refuse(*_: Any) -> Any:
    raise NotImplementedError("average_reward has no derivative; use solve with a discount near 1")


def best_gain(mdp: MDP, goal: Goal, watch: Watch | None = None) -> tuple[AverageSolution, Array]:
    """The solution, and the [S, A] advantages from its unrounded bias."""
    if is_computed(mdp):
        return _matrix_free(mdp, goal, watch)
    number, index, shape = float_type(), np.int32, mdp.legal.shape
    types = {
        "gain": ((), number),
        "bias": (shape[:1], number),
        "q": (shape, number),
        "policy": (shape[:1], index),
        "error_bound": ((), number),
        "bias_error_bound": ((), number),
        "iterations": ((), index),
        "advantage": (shape, number),
        "obstacle": ((3,), index),
    }
    answer = long_run.Answer(**{name: to_fill(*type) for name, type in types.items()})
    status, (*arrays, advantage, obstacle) = run(long_run.optimise, table_of(mdp), goal, answer)
    solution = AverageSolution(
        **dict(zip(types, arrays, strict=False)), converged=np.True_ & (status == 1)
    )
    if not checks.is_traced(status):
        ends, poor, rich = (mdp.state_name(state) for state in obstacle.tolist())
        if obstacle[0] >= 0:
            raise ValueError(
                "average reward is for an MDP that never ends, but it can in state "
                f"{ends!r}; let such outcomes lead to a start, or use solve"
            )
        if obstacle[1] >= 0:
            raise ConvergenceError(
                f"the MDP is multichain: state {poor!r} cannot earn as much per step as state "
                f"{rich!r}; solve its parts separately, or use a discount"
            )
        remedy = "give a larger tolerance, or use a discount if some states are very hard to leave"
        remedy = remedy if solution.iterations < goal.limit else ""
        require(goal, solution.converged, solution.error_bound, solution.iterations, remedy)
    return on_device((solution, advantage))


def _matrix_free(mdp: MDP, goal: Goal, watch: Watch | None) -> tuple[AverageSolution, Array]:
    ends = mdp.storage.extent(mdp.legal)[1]
    if not checks.is_traced(ends) and ends:
        raise ValueError(
            "average reward is for an MDP that never ends, but this one can; "
            "let such outcomes lead to a start, or use solve"
        )
    # Backups alone cannot tell a slow chain from separate ones, but the model's graph can.
    may_list = can_be_listed(mdp) and not checks.is_transformed(mdp, goal.tolerance)
    patience = _PATIENCE_BEFORE_LISTING if may_list else PATIENCE_WITH_ONE_POLICY
    fields = gain.best_gain(mdp, goal, patience, watch)
    advantage, solution = fields.pop("advantage"), AverageSolution(**fields)
    if may_list and not solution.converged and solution.iterations < goal.limit:
        return best_gain(with_lists(mdp), goal)
    remedy = "if the best gain depends on the start, solve the parts separately, or use a discount"
    require(goal, solution.converged, solution.error_bound, solution.iterations, remedy)
    return solution, advantage
