"""Derivatives of a fixed point by the implicit function theorem."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.numerics import unit_roundoff
from jaxrl_tabular.planning.bellman import Bellman

Linear = Callable[[Array], Array]


def differentiable(bellman: Bellman, values: Array) -> Array:
    """`values`, a fixed point of `bellman`, with its derivative with respect to the model."""
    discount = lax.stop_gradient(bellman.discount)

    def invert(operator: Linear, right_side: Array) -> Array:
        """(I - M)^-1 b as b + M b + M M b + ..., where M contracts by the discount."""

        def matters(carry: tuple[Array, Array]) -> Array:
            total, term = carry
            visible = unit_roundoff(total) * (1 - discount) * jnp.abs(total).max()
            return (jnp.abs(term).sum() > visible) & (discount < 1)

        def add(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            total, term = carry
            return total + term, term - operator(term)

        return lax.while_loop(matters, add, (jnp.zeros_like(right_side), right_side))[0]

    return lax.custom_root(
        lambda guess: guess - bellman.backup(guess),
        values,
        solve=lambda _, known: known,
        tangent_solve=lambda operator, b: lax.custom_linear_solve(operator, b, invert, invert),
    )
