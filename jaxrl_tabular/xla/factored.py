"""The backup of a model from afterstates, as array code in float64.

The mean of the next values is found once for each afterstate, and every pair looks its own up.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.contract.request import Method, Request
from jaxrl_tabular.core.numerics import lookup, unit_roundoff
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.sharing import for_any_step, of_step
from jaxrl_tabular.model.steps import over_steps
from jaxrl_tabular.model.storage import Lists
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.xla.listed import OTHER_ROUNDINGS, Listed
from jaxrl_tabular.xla.model import Product

_COLUMNS_AT_ONCE = 32  # Of a chain's matrix


class Afterstates(Listed):
    moves: Factored  # type: ignore[assignment]
    stack: MDP | None = None  # If it varies in time, the other fields are for the first step.

    @staticmethod
    def of(mdp: MDP, result: np.dtype, legal_next: Array | None = None) -> "Afterstates":
        """In x64 mode."""
        storage, available = mdp.storage, mdp.available
        assert isinstance(storage, Factored)
        reward = jnp.where(available, storage.reward, 0).astype(float)
        least = jnp.where(reward != 0, abs(reward), np.inf).min()
        rounded, discount = mdp.rounded.astype(float), mdp.discount.astype(float)
        roundoff, terminal = SLACK * np.finfo(result).epsneg, jnp.zeros(len(reward), bool)
        transition = storage.transition.with_matrices(_normalised)
        return Afterstates(
            available=available,
            discount=discount,
            discount_error=jnp.where(discount == 1, 0, rounded[2]),
            least_reward=jnp.where(least < np.inf, least, 0),
            can_terminate=jnp.bool_(False),
            valid=storage.is_valid(available, terminal) & (discount >= 0) & (discount < np.inf),
            terminal=terminal,
            result=result,
            moves=storage.replace(transition=transition, used=available),
            ending=jnp.zeros((1, 1)),
            reward=reward,
            size=abs(reward),
            reward_error=roundoff * rounded[1] * abs(reward),
            probability_error=len(transition.matrices) * roundoff * rounded[0],
        )

    @staticmethod
    def of_stack(stack: MDP, result: np.dtype) -> "Afterstates":
        """Each step's model is made when it is needed, so that only one is in memory."""

        def summary(mdp: MDP) -> tuple[Array, Array]:
            own = Afterstates.of(mdp, result)
            return own.valid, own.least_reward

        valid, least_reward = over_steps(summary, stack := for_any_step(stack))
        first = Afterstates.of(of_step(stack, 0), result)
        return first.replace(stack=stack, valid=valid, least_reward=least_reward)

    def at_step(self, step: Array) -> Self:
        if self.stack is None:
            return self
        return Afterstates.of(of_step(self.stack, step), self.result)  # type: ignore[return-value]

    @property
    def longest(self) -> int:
        """The terms of a mean, which takes one sum for each matrix."""
        return sum(matrix.shape[2] + 2 for matrix in self.moves.transition.matrices)

    @property
    def backup_cost(self) -> float:
        return 4 + 3 * self.actions / self.longest

    def advantages(self, values: Array, centres: Array) -> tuple[Array, Array]:
        first, arithmetic = (
            values[:, 0],
            (2 * self.longest + OTHER_ROUNDINGS) * unit_roundoff(values),
        )
        terms = jnp.stack([first, values[:, 1], abs(first), first * first])
        near, rest, magnitude, square = jax.vmap(self.moves.transition.ahead)(terms)
        # Rounding a probability matters only as far as its outcome differs from the mean. The root
        # of the variance bounds that, unless a square has overflowed or a rare outcome is huge.
        variance = square - near * near + 4 * arithmetic * square + np.finfo(values.dtype).tiny
        deviation = jnp.fmin(jnp.sqrt(variance), 2 * magnitude)
        onward = self.discount + self.discount_error
        error = onward * (arithmetic * magnitude + self.probability_error * deviation)
        error += SLACK * self.discount_error * (abs(near) + arithmetic * magnitude)

        near, rest, error = map(self.moves.by_pair, (near, rest, error))
        own, leak = centres[:, :1], (1 - self.discount) * centres[:, :1]
        mean = (near - own) + (rest - centres[:, 1:])
        terms = self.size + onward * abs(mean) + abs(leak)
        noise = error + self.reward_error + OTHER_ROUNDINGS * unit_roundoff(values) * terms
        return self.reward + self.discount * mean - leak, noise

    def following(self, policy: Array) -> Product:
        if policy.ndim == 2:
            return lambda x: (policy * self.ahead(x)).sum(axis=1)
        states, transition = jnp.arange(self.states), self.moves.transition
        taken, acts = (lookup(x, states, policy) for x in (self.moves.afterstate, self.available))
        return lambda x: jnp.where(acts, lookup(transition.ahead(x), taken), 0)

    def moving(self, weights: Array) -> Array:
        return lax.map(self.following(weights), jnp.eye(self.states), batch_size=_COLUMNS_AT_ONCE).T

    def staying(self) -> Array:
        return self.moves.staying()

    def without_choice(self, weights: Array) -> Array:
        return ~self.available.any(axis=1)


def _normalised(matrix: Lists) -> Lists:
    weights = matrix.probability.astype(float)
    return matrix.replace(probability=weights / matrix.spread(matrix.total(weights)))


def request_on_factors(mdp: MDP, request: Request) -> Request:
    """A pass in place needs lists. Where those would be large, plain backups take its place."""
    if request.method == Method.IN_PLACE and not mdp.storage.is_listed:
        return dataclasses.replace(request, method=Method.VALUE_ITERATION)
    return request
