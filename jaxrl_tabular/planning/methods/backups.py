"""What is done to the values between two checks of their residual."""

from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.planning.batching import any_in_batch
from jaxrl_tabular.planning.bounds.certificate import Residual
from jaxrl_tabular.planning.model import chosen
from jaxrl_tabular.planning.outcomes import Outcomes


class Method(Struct, ABC):
    @abstractmethod
    def improve(self, residual: Residual, offset: Array, gaps: Array, aim: Array) -> Array:
        """A better offset, given its [A, S] residuals `gaps`. An error of `aim` would be enough."""


class Synchronous(Method):
    """Value iteration."""

    def improve(self, residual: Residual, offset: Array, gaps: Array, aim: Array) -> Array:
        return offset + residual.best(gaps)


class InPlace(Method):
    """Gauss-Seidel value iteration."""

    order: Array  # [S]

    def improve(self, residual: Residual, offset: Array, gaps: Array, aim: Array) -> Array:
        assert isinstance(residual.model, Outcomes)
        return back_up_in_place(residual.model, residual.at_base, offset, self.order)[0]


class Evaluating(Method):
    """Modified policy iteration: a greedy backup, then cheap backups of that one policy."""

    backups: Any
    adaptive: bool = static()  # Stop early once evaluation has little left to add.

    def improve(self, residual: Residual, offset: Array, gaps: Array, aim: Array) -> Array:
        policy = residual.model.greedy(gaps)
        chain, reward = residual.model.under(policy), chosen(residual.at_base, policy)

        def spread(change: Array) -> Array:
            return jnp.ptp(change / chain.leak[0])

        def backup(offset: Array) -> Array:
            return reward + chain.discount * chain.ahead(offset)[0]

        def burst(carry: Any) -> Any:
            """A batch goes in step, which costs less than holding some of it still."""
            offset, count, _ = carry
            length = jnp.minimum(self.backups - count, 2 + count)
            before = lax.fori_loop(1, length, lambda _, offset: backup(offset), offset)
            offset = backup(before)
            return (
                offset,
                count + length,
                any_in_batch(spread(offset - before) > enough) | (not self.adaptive),
            )

        change = chosen(gaps, policy)
        enough = jnp.maximum(spread(change) / 32, aim)
        start = offset + change, jnp.int32(0), jnp.bool_(True)
        return lax.while_loop(lambda carry: carry[2] & (carry[1] < self.backups), burst, start)[0]


def back_up_in_place(
    model: Outcomes, reward: Array, values: Array, order: Array
) -> tuple[Array, Array]:
    """Back up one state at a time, each from the newest values. Gives V and the [S, A] Q."""
    last = len(values) - 1
    rows = [array.T[order] for array in (model.next_state, model.probability, model.legal, reward)]

    def visit(carry: Any, row: Any) -> Any:
        # The last state's write comes first, since XLA copies an array that is read, then written.
        values, pending, value = carry
        state, next_state, probability, legal, reward = row
        values = values.at[pending].set(value)
        reached = jnp.where(next_state > last, 0, values[jnp.minimum(next_state, last)])
        q = jnp.where(
            legal, reward + model.discount * (probability * reached).sum(axis=1), -jnp.inf
        )
        return (values, state, q.max()), q

    _, q = lax.scan(visit, (values, jnp.int32(0), values[0]), (order, *rows))
    q = jnp.empty_like(q).at[order].set(q)
    return q.max(axis=1), q
