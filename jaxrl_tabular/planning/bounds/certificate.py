"""True bounds on a discounted fixed point, from the residual of a guess.

Write the guess as V = base + offset. Adding c to V lowers the residual of each pair by c * leak, so

    min_s max_a residual / leak  <=  V* - V  <=  max_s max_a residual / leak.

These are MacQueen's bounds, extended to episodes that end. They stay true in floating point
because each residual is first widened by all that rounding, of the inputs too, can have done to
it. That widening is small: the residual of `base` is computed in extended precision, and plain
arithmetic touches only `offset`.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import logsumexp

from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.planning.batching import any_in_batch
from jaxrl_tabular.planning.model import Model


class Residual(Struct):
    """The Bellman residual near `base`. With a temperature, the maximum over actions is soft."""

    model: Model
    at_base: Array  # [A, S]
    noise: Array  # [A, S]: how far `at_base` can be from the exact model's
    temperature: Array | None

    @classmethod
    def around(cls, model: Model, base: Array, temperature: Array | None) -> Self:
        advantage, noise = lax.cond(
            any_in_batch((base != 0).any()), lambda: model.advantage(base), model.advantage_at_zero
        )
        noise += 6 * model.roundoff * jnp.abs(advantage)  # For the sums in `enclose`
        if temperature is not None:
            noise += (len(advantage) + 16) * model.roundoff * temperature
        return cls(model=model, at_base=advantage, noise=noise, temperature=temperature)

    def at(self, offset: Array) -> Array:
        def moved() -> Array:
            return self.at_base + (self.model.discount * self.model.ahead(offset) - offset[None])

        return lax.cond(any_in_batch((offset != 0).any()), moved, lambda: self.at_base)

    def best(self, per_action: Array) -> Array:
        if self.temperature is None:
            return self.model.best(per_action)
        return soft_maximum(per_action, self.model.legal, self.temperature)

    def shifts(self, lowest: Array, highest: Array) -> tuple[Array, Array]:
        """The range of V* - V, if each residual lies between `lowest` and `highest`."""
        leak, best = self.model.leak, self.model.best
        if self.temperature is None:
            return best(lowest / leak).min(), best(highest / leak).max()
        # Every action has a share in a soft maximum, so take the worst leak.
        return -best(-self.best(lowest)[None] / leak).max(), best(
            self.best(highest)[None] / leak
        ).max()

    def enclose(self, offset: Array, residual: Array) -> tuple[Array, Array, Array]:
        """[S] bounds on V* - base, given `at(offset)`, and a policy that earns the lower one."""
        model = self.model
        noise = self.noise + model.backup_error(offset)

        # The shift is an offset too, which meets the uncertainty of the leak.
        leak_error = 1.01 * model.drift + model.sum_roundoff * model.leak
        relative_leak_error = model.best(leak_error / model.leak).max()
        low, high = self.shifts(residual - noise, residual + noise)
        largest = jnp.maximum(jnp.abs(low), jnp.abs(high)) / jnp.maximum(1 - relative_leak_error, 0)
        noise += largest * leak_error
        low, high = self.shifts(residual - noise, residual + noise)

        # One more backup gives each state its own interval, so a terminal state stays at 0.
        noise += (model.drift + 8 * model.roundoff) * largest
        assured = residual - noise + (1 - model.leak) * low
        upper = offset + self.best(residual + noise + (1 - model.leak) * high)
        return offset + self.best(assured), upper, model.greedy(assured)


def soft_maximum(per_action: Array, legal: Array, temperature: Array) -> Array:
    """temperature * log sum_a exp(Q / temperature), over the first axis."""
    top = jnp.where(legal, per_action, -jnp.inf).max(axis=0)
    below = jnp.where(legal, per_action - top[None], 0) / temperature
    return top + temperature * logsumexp(below, axis=0, where=legal)
