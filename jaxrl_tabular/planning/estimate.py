"""What a planner is asked for, what it finds, and the error if that is not good enough."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks, wording
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP, require_discount_up_to_one, require_one_mdp
from jaxrl_tabular.planning.goal import AIM, Goal
from jaxrl_tabular.planning.methods.plan import MAX_ITERATIONS

_LEFT_BY_ITERATION = 1e-6  # Of a state's scale. The rest of the aim is for rounding.


class ConvergenceError(RuntimeError, ValueError):
    """A planner could not prove the accuracy that was asked for."""


def checked_goal(
    mdp: MDP,
    tolerance: Any,
    max_iterations: Any = MAX_ITERATIONS,
    relative: float = _LEFT_BY_ITERATION,
) -> Goal:
    require_one_mdp(mdp)
    limit = checks.whole_number("max_iterations", max_iterations, least=1, most=2**31 - 1)
    number, info = float_type().type, np.finfo(float_type())
    if tolerance is None:
        return Goal(tolerance=number(0), aim=number(AIM), relative=number(relative), limit=limit)
    # Zero would mean no tolerance, so a tiny one must not round to it.
    tolerance = checks.positive("tolerance", tolerance)
    xp: Any = jnp if checks.is_traced(tolerance) else np
    tolerance = xp.asarray(xp.clip(tolerance, float(info.tiny), float(info.max)), info.dtype)
    return Goal(tolerance=tolerance, aim=number(0), relative=number(relative), limit=limit)


def endless_goal(mdp: MDP, tolerance: Any, max_iterations: Any) -> Goal:
    """For the total reward of all the steps to come."""
    goal = checked_goal(mdp, tolerance, max_iterations)
    require_discount_up_to_one(mdp)
    return goal


def require(goal: Goal, converged: Any, bound: Any, iterations: Any = 0, remedy: str = "") -> None:
    """Raise an error that names the cause and the cure, unless converged or traced."""
    if checks.is_traced(converged, bound) or converged:
        return
    wanted = (
        f"the tolerance {goal.tolerance:g}" if goal.tolerance else "what some state's scale allows"
    )
    if iterations >= goal.limit:
        cause = f"after {int(iterations)} iterations"
        cure = "raise max_iterations or the tolerance"
    else:
        cause = f"and {bound.dtype} allows no better"
        cure = "give a larger tolerance, or " * bool(bound < np.inf)
        cure += "shorten the horizon or scale the rewards"
        if bound.dtype == jnp.float32:
            cure += f", or {wording.options.float64}"
    raise ConvergenceError(
        f"planning did not converge: the error bound {float(bound):.3g} is above {wanted}, "
        f"{cause}; {remedy or cure}"
    )


class Estimate(Struct):
    """The arrays of `total_reward.Answer`."""

    values: Array
    q: Array
    policy: Array
    state_bounds: Array
    error_bound: Array
    iterations: Array
    method: Array
    culprit: Array
    endless: Array
    advantage: Array
    converged: Array

    def require(self, mdp: MDP, goal: Goal, remedy: str = "") -> None:
        if not checks.is_traced(self.culprit) and self.culprit >= 0:
            raise ConvergenceError(
                f"at discount 1, state {mdp.state_name(int(self.culprit))!r} has no finite value: "
                "it leads into a loop that gains reward or entropy for ever, or whose rewards "
                "cancel to "
                f"within the rounding of {self.values.dtype}; "
                + (remedy or "use a discount below 1, finite_horizon or average_reward")
            )
        require(goal, self.converged, self.error_bound, self.iterations, remedy)
