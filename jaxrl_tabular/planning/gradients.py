"""Derivatives of a fixed point by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.bounds.certificate import soft_maximum
from jaxrl_tabular.planning.estimate import MAX_ITERATIONS
from jaxrl_tabular.planning.model import Model
from jaxrl_tabular.planning.outcomes import Outcomes

LinearMap = Callable[[Array], Array]


class FixedPoint(Struct):
    """An answer that was found without derivatives."""

    values: Array  # [S]
    q: Array  # [S, A]
    policy: Array  # [S, A], which earns the values; unused with a temperature
    constant: Array  # [S]: values that have no derivative, and are given 0
    valid: Array  # If not, derivatives are NaN.


@jax.custom_jvp
def differentiable(mdp: MDP, temperature: Array | None, known: FixedPoint) -> tuple[Array, Array]:
    """V and Q, with their derivatives with respect to the model and the temperature."""
    return known.values, known.q


@differentiable.defjvp
def _differentiate(primals: Any, tangents: Any) -> Any:
    mdp, temperature, known = primals
    values, q = differentiable(*primals)  # Through itself, so that second derivatives are right
    finite = jnp.where(jnp.isfinite(values), values, 0)

    def backup(mdp: MDP, temperature: Array | None, values: Array) -> tuple[Array, Array]:
        model = Outcomes.of(mdp)
        q = Model.action_values(model, values)
        if temperature is None:
            new = (known.policy.T * q).sum(axis=0)
        else:
            new = soft_maximum(q, model.legal, temperature)
        return jnp.where(known.constant & known.valid, 0, new), q.T

    direct, direct_q = jax.jvp(lambda m, t: backup(m, t, finite), primals[:2], tangents[:2])[1]
    _, onward = jax.linearize(lambda values: backup(mdp, temperature, values), finite)
    # On both sides, so that the series stops at once in forward and in reverse mode.
    poison = jnp.where(known.valid, 1, jnp.nan)
    change = poison * sum_of_powers(lambda change: onward(change)[0], poison * direct)
    return (values, q), (change, jnp.where(q == -jnp.inf, 0, direct_q + onward(change)[1]))


def sum_of_powers(operator: LinearMap, b: Array) -> Array:
    """b + M b + M M b + ..., or NaN if that does not settle. Its derivatives store no iterate."""

    def series(complement: LinearMap, b: Array) -> Array:
        def matters(carry: Any) -> Array:
            total, term, count = carry
            # By now the terms shrink by a factor of e in well under `count` steps.
            return jnp.abs(term).sum() * count > unit_roundoff(b) * jnp.abs(total).max()

        def add(carry: Any) -> Any:
            total, term, count = carry
            return total + term, term - complement(term), count + 1

        carry = lax.while_loop(
            lambda carry: matters(carry) & (carry[2] < MAX_ITERATIONS),
            add,
            (0 * b, b, jnp.int32(1)),
        )
        return jnp.where(matters(carry), jnp.nan, carry[0])

    return lax.custom_linear_solve(lambda x: x - operator(x), b, series, series)
