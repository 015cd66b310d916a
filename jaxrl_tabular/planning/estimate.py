"""What a planner is asked for, what it finds, and the error if that is not good enough."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core import checks, wording
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP, require_one_mdp

MAX_ITERATIONS = 1_000_000
_DEFAULT_AIM, _DEFAULT_ACCEPTANCE = 1e-5, 1e-3
_SMALLEST_SCALE = 1e-15  # Even with no reward at all, underflow keeps a bound above 0.


class ConvergenceError(RuntimeError, ValueError):
    """A planner could not prove the accuracy that was asked for."""


class Goal(Struct):
    """Stop at an error of `absolute + relative * max|V|`, or where rounding allows no better."""

    absolute: Any
    relative: Any
    max_iterations: Any = MAX_ITERATIONS

    @classmethod
    def checked(cls, mdp: MDP, tolerance: Any, max_iterations: Any = MAX_ITERATIONS) -> Self:
        require_one_mdp(mdp)
        limit = checks.whole_number("max_iterations", max_iterations, least=1, most=2**31 - 1)
        if tolerance is None:
            return cls(absolute=0.0, relative=_DEFAULT_AIM, max_iterations=limit)
        # Zero would mean no tolerance, so a tiny one must not round to it.
        tiny, tolerance = (
            float(jnp.finfo(float_type()).tiny),
            checks.positive("tolerance", tolerance),
        )
        floored = (
            jnp.maximum(tolerance, tiny) if checks.is_traced(tolerance) else max(tolerance, tiny)
        )
        return cls(absolute=floored, relative=0.0, max_iterations=limit)

    def aim(self, values: Array) -> Array:
        return self.absolute + self.relative * jnp.abs(values).max()

    def accepts(self, bound: Array, values: Array, rewards: Array) -> Array:
        """Where no value can be told from 0, the `rewards` of the policy found set the scale."""
        largest = jnp.where(jnp.isinf(values), 0, jnp.abs(values)).max()
        scale = jnp.where(largest > bound, largest, jnp.maximum(rewards.max(), _SMALLEST_SCALE))
        accepted = jnp.where(self.absolute > 0, self.absolute, _DEFAULT_ACCEPTANCE * scale)
        return (bound <= accepted) & jnp.isfinite(bound)

    def require(self, converged: Any, bound: Any, iterations: Any = 0, remedy: str = "") -> None:
        """Raise an error that names the cause and the cure, unless converged or traced."""
        if checks.is_traced(converged, bound) or converged:
            return
        wanted = (
            f"the tolerance {self.absolute:g}" if self.absolute else "1e-3 of the largest value"
        )
        if iterations >= self.max_iterations:
            cause = f"after {int(iterations)} iterations"
            cure = "raise max_iterations or the tolerance"
        else:
            cause = f"and {bound.dtype} allows no better"
            cure = "give a larger tolerance, or shorten the horizon or scale the rewards"
            if bound.dtype == jnp.float32:
                cure += f", or {wording.options.float64}"
        raise ConvergenceError(
            f"planning did not converge: the error bound {float(bound):.3g} is above {wanted} "
            f"{cause}; {remedy or cure}"
        )


class Estimate(Struct):
    values: Array  # [S]
    q: Array  # [S, A]
    policy: Array  # [S]
    error_bound: Array
    converged: Array
    iterations: Array
    endless: Array  # [S]: the policy idles for ever, or the value is -inf
    culprit: Array  # A state whose value is +inf or has no limit, or else -1

    def require(self, mdp: MDP, goal: Goal, remedy: str = "") -> None:
        if not checks.is_traced(self.culprit) and self.culprit >= 0:
            raise ConvergenceError(
                f"at discount 1, state {mdp.state_name(int(self.culprit))!r} has no finite value: "
                "it leads into a loop that gains reward for ever, or whose rewards cancel to "
                f"within the rounding of {self.values.dtype}; "
                + (remedy or "use a discount below 1, finite_horizon or average_reward")
            )
        goal.require(self.converged, self.error_bound, self.iterations, remedy)
