"""What every planner's result has, and the error that takes its place if it falls short."""

from typing import Any

import numpy as np
from jax import Array

from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.core import checks, wording
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.engines import Attempt

UNDECIDED = "not chosen until it runs"
NEEDS_A_GRAPH = 'use engine="native", which can search the model for loops and separate chains'


class ConvergenceError(RuntimeError, ValueError):
    """A planner could not prove the accuracy that was asked for."""


class Result(Struct):
    error_bound: Array
    converged: Array  # Whether the bounds meet the tolerance
    _fell_back: Array | None  # These two are as in `Attempt`.
    _engines: tuple[str, ...] = static()

    @property
    def engine(self) -> str:
        """The name of the engine that ran. For a batch, the names of all that did."""
        if self._fell_back is None:
            return self._engines[0]
        if checks.is_traced(self._fell_back):
            return UNDECIDED
        first, second = self._engines
        return ", ".join(second if x else first for x in np.unique(self._fell_back))


def common_fields(attempt: Attempt[Estimate]) -> dict[str, Any]:
    """Those of `Result`, and Q."""
    return {
        "q": attempt.answer.q,
        "error_bound": attempt.answer.error_bound,
        "converged": attempt.converged,
        "_fell_back": attempt.fell_back,
        "_engines": attempt.engines,
    }


def require(attempt: Attempt[Estimate], mdp: MDP, goal: Goal, remedy: str = "") -> None:
    """Raise an error that names the cause and the cure, unless it has converged or is traced."""
    status, found = attempt.status, attempt.answer
    if checks.is_traced(status) or status == Status.CONVERGED:
        return
    culprits = [] if found.culprits is None else np.asarray(found.culprits).tolist()
    names = [mdp.state_name(state) for state in culprits if state >= 0]
    if status == Status.UNBOUNDED:
        raise ConvergenceError(
            f"at discount 1, state {names[0]!r} has no finite value: it leads into a loop that "
            "gains reward or entropy for ever, or whose rewards cancel to within the rounding of "
            f"{found.values.dtype}; "
            + (remedy or "use a discount below 1, finite_horizon or average_reward")
        )
    if status == Status.TERMINATES:
        where = f"it can in state {names[0]!r}" if names else "this one can"
        raise ValueError(
            f"average reward is for an MDP that never ends, but {where}; "
            "let such outcomes lead to a start, or use solve"
        )
    cause, cure = _shortfall(attempt, mdp, goal, remedy)
    wanted = (
        f"the tolerance {goal.tolerance:g}" if goal.tolerance else "what some state's scale allows"
    )
    raise ConvergenceError(
        f"planning did not converge: the error bound {float(found.error_bound):.3g} is above "
        f"{wanted}, {cause}; {cure}"
    )


def _shortfall(attempt: Attempt[Estimate], mdp: MDP, goal: Goal, remedy: str) -> tuple[str, str]:
    found, bound = attempt.answer, attempt.answer.error_bound
    if attempt.status == Status.OUT_OF_ITERATIONS:
        return f"after {goal.limit} iterations", "raise max_iterations or the tolerance"
    is_average = found.gains is not None
    is_undiscounted = found.state_bounds is not None and mdp.discount == 1
    if attempt.engines == ("xla",) and is_average:
        return "perhaps since some states are very hard to leave", remedy or NEEDS_A_GRAPH
    if attempt.engines == ("xla",) and is_undiscounted and bound == np.inf:
        return "perhaps since some cycle has steps that do not lose reward", remedy or NEEDS_A_GRAPH
    cure = "shorten the horizon or scale the rewards"
    if is_average:
        cure = "use a discount if some states are very hard to leave"
    if bound < np.inf:
        cure = f"give a larger tolerance, or {cure}"
    if bound.dtype == np.float32:
        cure += f", or {wording.options.float64}"
    return f"and {bound.dtype} allows no better", remedy or cure
