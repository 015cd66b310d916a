"""Solves (I - discount P) V = b for R policies in one model, with the policy axis last.

A policy that loops or dawdles makes plain passes very slow. BiCGSTAB (van der Vorst, 1992) needs
far fewer products but may break down. So only the true residual ends the iteration, and where
BiCGSTAB fails, elimination takes over in a small model and ever more passes in a large one.
"""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import pairwise_sum, two_sum, unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.planning.outcomes import Outcomes

_KRYLOV_STEPS = 128
_ROUNDS = 18  # The passes double with each, to a million in all.
_ROUNDS_BEFORE_ELIMINATION, _MOST_STATES_TO_ELIMINATE = 12, 1024
Operator = Callable[[Array], Array]


class Chains(Struct):
    """The Markov chains of R policies."""

    model: Outcomes
    policies: Array  # [A, S, R]. A state with no action is worth its entry of b.
    leak: Array  # [S, R]
    diagonal: Array  # [S, R]

    @classmethod
    def of(cls, model: Outcomes, policies: Array) -> Self:
        def average(per_action: Array) -> Array:
            return pairwise_sum(policies * per_action[..., None])

        states = jnp.arange(model.legal.shape[1])[None, None]
        moves = model.expect((model.next_state != states) & (model.next_state < states.size))
        leak = jnp.where(pairwise_sum(policies) > 0, average(model.leak), 1)
        return cls(
            model=model,
            policies=policies,
            leak=leak,
            diagonal=leak + model.discount * average(moves),
        )

    def __call__(self, values: Array) -> Array:
        """(I - discount P) V, in differences of V so that large values do not cancel."""
        here = values[None, None]
        drop = self.model.expect(here - self.model.successors(values, at_end=here))
        return self.leak * values + self.model.discount * pairwise_sum(self.policies * drop)

    def solve(self, b: Array, guess: Array, absolute: Any, relative: Any) -> tuple[Array, Array]:
        """[S, R] values, and for each column whether it was solved. No column depends on another.

        Before its last rounding, V has a residual within `absolute` or `relative * max|V|`.
        """
        eliminates = len(b) <= _MOST_STATES_TO_ELIMINATE

        def refine(carry: Any) -> Any:
            """Solve for the change from `base`, in which rounding is as small as the change is."""
            base, change, done, number = carry

            def allowed(values: Array) -> Array:
                size = jnp.maximum(_largest(values), _largest(b))
                return jnp.where(done, jnp.inf, jnp.maximum(absolute, relative * size))

            enough = allowed(base)
            residual = b - self(base)
            change += _bicgstab(self, self.diagonal, residual - self(change), enough / 4)
            change, left = _jacobi(self, self.diagonal, residual, enough / 2, change, 4 << number)
            done = left + 2 * unit_roundoff(b) * _largest(change) <= allowed(base + change)
            return *two_sum(base, change), done, number + 1

        values, _, done, _ = lax.while_loop(
            lambda carry: (
                ~carry[2].all()
                & (carry[3] < (_ROUNDS_BEFORE_ELIMINATION if eliminates else _ROUNDS))
            ),
            refine,
            (guess, jnp.zeros_like(b), jnp.zeros(b.shape[1], bool), jnp.int32(0)),
        )
        if not eliminates:
            return values, done

        def finish_one(carry: Any) -> Any:
            values, done = carry
            column = jnp.argmin(done)
            # It must depend on the carry, or XLA does it before the loop, needed or not.
            solved = self._eliminate(column, jnp.where(done[column], 0, b[:, column]))
            return values.at[:, column].set(solved), done.at[column].set(True)

        return lax.while_loop(lambda carry: ~carry[1].all(), finish_one, (values, done))

    def _eliminate(self, column: Array, b: Array) -> Array:
        """Remove one state after another. No probability is ever subtracted, so this is accurate
        however long episodes last (Grassmann, Taksar and Heyman, 1985)."""
        model, states = self.model, jnp.arange(len(b))
        weight = model.discount * model.probability * self.policies[None, ..., column]
        moves = (
            jnp.zeros((len(b), len(b)), b.dtype)
            .at[states[None, None], model.next_state]
            .add(weight, mode="drop")
        )

        def remove(state: Array, table: Array) -> Array:
            row = table[state].at[state].set(0)
            row /= row[:-1].sum()
            return (
                (table + table[:, state, None] * row[None]).at[:, state].set(0).at[state].set(row)
            )

        table = jnp.column_stack([moves, self.leak[:, column], b])
        return lax.fori_loop(0, len(b), remove, table)[:, -1]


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

    def one_pass(carry: Any) -> Any:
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
        one_pass,
        (start, jnp.full_like(enough, jnp.inf), jnp.int32(0)),
    )
    return solution, left


def _bicgstab(operator: Operator, diagonal: Array, right_side: Array, enough: Array) -> Array:
    """The iterate with the smallest residual, which is 0 if none helped."""
    # Any vector serves that is not orthogonal to what matters, so take one without a pattern.
    shadow = jnp.asarray(np.random.default_rng(0).random((len(diagonal), 1)), diagonal.dtype)
    # Scaled, so that products of residuals stay in range.
    scale = jnp.maximum(_largest(right_side), jnp.finfo(diagonal.dtype).tiny)
    enough = enough / scale

    def step(carry: Any) -> Any:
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
    end = lax.while_loop(lambda carry: carry[-2].any() & (carry[-1] < _KRYLOV_STEPS), step, start)
    *_, best, _, _, _ = end
    return best * scale[None]
