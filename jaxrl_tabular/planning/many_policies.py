"""The values of R policies in one model, quickly, with the policy axis last in every array.

A half-learned policy often loops, and then plain sweeps converge only as fast as the discount
decays. BiCGSTAB (van der Vorst, 1992) needs far fewer products but may break down. So only the
true residual ends the search, and sweeps take over where BiCGSTAB has had its turns.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.numerics import pairwise_sum, two_sum, unit_roundoff
from jaxrl_tabular.planning.bellman import Bellman

_KRYLOV_ROUNDS, _KRYLOV_STEPS, _MOST_ROUNDS = 16, 128, 100
Operator = Callable[[Array], Array]
Carry = Any


def evaluate_many(model: Bellman, policies: Array, guess: Array, tolerance: Array) -> Array:
    """[S, R] values of [A, S, R] policies, each within its `tolerance` or the rounding floor.

    No column depends on another. One that cannot be solved, as at discount 1, is NaN.
    """
    discount, states = model.discount, jnp.arange(model.legal.shape[1])
    onward = jnp.where(model.terminated, 0, discount * model.probability)

    def average(per_action: Array) -> Array:
        return pairwise_sum(policies * per_action[..., None])

    reward = average(model.expect(model.reward))
    leak = average(1 - discount + discount * model.expect(model.terminated))
    diagonal = leak + average(pairwise_sum(onward * (model.next_state != states[None, None])))

    def operator(values: Array) -> Array:
        """(I - discount P) V, in differences of V so that large values do not cancel."""
        reached = values.at[model.next_state].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        drop = pairwise_sum(onward[..., None] * (values[None, None] - reached))
        return leak * values + pairwise_sum(policies * drop)

    def refine(carry: Carry) -> Carry:
        """Solve for the change from `base`, in which rounding is as small as the change is."""
        base, change, done, number = carry
        roundoff = unit_roundoff(base)
        enough = (1 - discount) * jnp.maximum(tolerance, 8 * roundoff * _largest(base)) / 2
        enough = jnp.where(done, jnp.inf, enough)
        residual = reward - operator(base)
        steps = jnp.where(number < _KRYLOV_ROUNDS, _KRYLOV_STEPS, 0)
        change += _bicgstab(operator, diagonal, residual - operator(change), enough / 2, steps)
        sweeps = jnp.where(number < _KRYLOV_ROUNDS, 4, 2 / (1 - discount))
        change, left = _jacobi(operator, diagonal, residual, enough, change, sweeps)
        settled = left + 4 * roundoff * _largest(change) <= 1.5 * enough
        base, change = two_sum(base, change)
        return base, change, settled | ~jnp.isfinite(_largest(base) + left), number + 1

    hopeless = ~(tolerance >= 0) | ~(discount < 1)
    values, _, done, _ = lax.while_loop(
        lambda carry: ~carry[2].all() & (carry[3] < _MOST_ROUNDS),
        refine,
        (jnp.where(jnp.isfinite(guess), guess, 0), jnp.zeros_like(guess), hopeless, jnp.int32(0)),
    )
    return jnp.where((done & ~hopeless)[None], values, jnp.nan)


def _largest(columns: Array) -> Array:
    return jnp.abs(columns).max(axis=0)


def _dot(x: Array, y: Array) -> Array:
    return (x * y).sum(axis=0, keepdims=True)


def _jacobi(
    operator: Operator,
    diagonal: Array,
    right_side: Array,
    enough: Array,
    start: Array,
    limit: Array,
) -> tuple[Array, Array]:
    """A better solution, and a bound on its residual."""

    def sweep(carry: Carry) -> Carry:
        solution, _, count = carry
        residual = right_side - operator(solution)
        left = _largest(residual)
        return (
            jnp.where((left > enough)[None], solution + residual / diagonal, solution),
            left,
            count + 1,
        )

    solution, left, _ = lax.while_loop(
        lambda carry: (carry[1] > enough).any() & (carry[2] < limit),
        sweep,
        (start, jnp.full_like(enough, jnp.inf), jnp.int32(0)),
    )
    return solution, left


def _bicgstab(
    operator: Operator, diagonal: Array, right_side: Array, enough: Array, limit: Array
) -> Array:
    """The iterate with the smallest residual, which is 0 if none helped."""
    # Any vector serves that is not orthogonal to what matters, so take one without a pattern.
    shadow = jnp.asarray(np.random.default_rng(0).random((len(diagonal), 1)), diagonal.dtype)
    # Scaled, so that products of residuals stay in range.
    scale = jnp.maximum(_largest(right_side), jnp.finfo(diagonal.dtype).tiny)
    enough = enough / scale

    def step(carry: Carry) -> Carry:
        solution, residual, direction, rho, best, smallest, going, count = carry
        along = operator(direction) / diagonal
        alpha = rho / _dot(shadow, along)
        halfway = residual - alpha * along
        bent = operator(halfway) / diagonal
        omega = jnp.nan_to_num(_dot(bent, halfway) / _dot(bent, bent))
        solution += alpha * direction + omega * halfway
        residual = halfway - omega * bent
        next_rho = _dot(shadow, residual)
        direction = residual + next_rho / rho * alpha / omega * (direction - omega * along)
        size = jnp.sqrt(_dot(residual, residual))[0]
        better = going & (size < smallest)
        best, smallest = jnp.where(better[None], solution, best), jnp.where(better, size, smallest)
        going &= (size > enough) & jnp.isfinite(size)
        return solution, residual, direction, next_rho, best, smallest, going, count + 1

    residual, zeros = right_side / scale[None] / diagonal, jnp.zeros_like(right_side)
    size = jnp.sqrt(_dot(residual, residual))[0]
    start = (
        zeros,
        residual,
        residual,
        _dot(shadow, residual),
        zeros,
        size,
        enough < 0.5,
        jnp.int32(0),
    )
    best = lax.while_loop(lambda carry: carry[-2].any() & (carry[-1] < limit), step, start)[4]
    return best * scale[None]
