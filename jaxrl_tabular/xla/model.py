"""What the methods need of a model, which is little more than each state's backup.

Values come as [S, 2]: a sum of two floats, the second below the last digit of the first. A backup
takes differences of them, so it keeps the digits of an advantage, which is Q less V.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import LEAST_ENTROPY, UNDISCOUNTED_LEAK, Goal
from jaxrl_tabular.contract.request import Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core.numerics import two_sum, unit_roundoff
from jaxrl_tabular.core.structs import Struct, row_of, static
from jaxrl_tabular.model.feasibility import spread_back
from jaxrl_tabular.model.policies import action_probabilities, is_valid_choice
from jaxrl_tabular.model.storage import Storage
from jaxrl_tabular.xla.choices import CHOICES

Product = Callable[[Array], Array]
_SMALLEST_SCALE = 2.0**50  # In the smallest floats. Even with no reward, underflow keeps a bound.


class Backed(Struct):
    """A backup of each state. The true advantage of a pair is within its `noise` of that found."""

    action: Array  # [S], the best
    best: Array  # Its advantage,
    best_noise: Array  # and noise
    upper: Array  # The most that any action's advantage can be
    advantage: Array | None  # [S, A], and -inf for an action that is not available
    noise: Array | None


class Model(Struct, ABC):
    available: Array  # [S, A]
    discount: Array
    discount_error: Array
    least_reward: Array  # The smallest magnitude above 0, or 0
    can_terminate: Array
    valid: Array
    terminal: Array | None  # [S]: those that have no legal action, or None if there are none
    lost: Array | None = None  # [S]: a pair that risks one of these counts as unavailable.
    stops: Array | None = None  # [S]: the methods hold these at 0, and no move leaves them.
    result: np.dtype = static()  # The floats of the inputs and the results, which may be narrower

    @property
    @abstractmethod
    def longest(self) -> int:
        """The most outcomes of a pair."""

    @property
    @abstractmethod
    def backup_cost(self) -> float:
        """In products with the chain of one action for each state."""

    @abstractmethod
    def backed_up(
        self, values: Array, centres: Array, actions: Array | None, kept: tuple[str, ...]
    ) -> Backed:
        """Over all actions, or the [S] given ones. An advantage is Q less its state's centre.

        Of the [S, A] arrays it gives at least those that are `kept`.
        """

    @abstractmethod
    def ahead(self, values: Array) -> Array:
        """[S, A]: the mean of plain [S] values over the outcomes that go on."""

    @abstractmethod
    def following(self, policy: Array) -> Product:
        """The same under [S] actions or [S, A] probabilities."""

    @abstractmethod
    def pushing(self, policy: Array) -> Product:
        """Its transpose, which takes visits one step on."""

    @abstractmethod
    def reward_size(self, policy: Array) -> Array:
        """[S]: the mean magnitude of the policy's next reward."""

    @abstractmethod
    def dead_ends(self) -> Array | None:
        """[S], or None if there are none."""

    @property
    @abstractmethod
    def outcomes(self) -> Storage: ...

    def at_step(self, step: Array) -> Self:
        """It may be a stack, with one model for each step."""
        return row_of(self, step) if self.available.ndim == 3 else self

    def at(self, values: Array) -> Self:
        """Where the probabilities depend on the values, its products are then for these."""
        return self

    def carrying(self, errors: Array) -> tuple[Self, Any]:
        """For values with these [S] errors: the model, and the [S, A] errors beyond its noise."""
        growth = 1 + 2 * self.roundoff + 2 * unit_roundoff(errors) * self.longest
        return self, growth * (self.discount + self.discount_error) * self.ahead(errors)

    @property
    def is_contested(self) -> bool:
        """Whether the probabilities are chosen against the policy."""
        return False

    def chain(self, policy: Array, most: int) -> tuple[Array, Array] | None:
        """The [S, S] chances of moving, and those of ending; if it has at `most` so many states."""
        return None

    def without_endless(self, rule: Rule) -> Self:
        """At discount 1, with the states that cannot end taken out, as far as they can be found."""
        return self

    def without_choice(self, weights: Array) -> Array | None:
        """[S]: where the episode ends whatever a policy says; None if that is not known."""
        return None

    @property
    def states(self) -> int:
        return self.available.shape[-2]

    @property
    def actions(self) -> int:
        return self.available.shape[-1]

    @property
    def roundoff(self) -> float:
        """Of the results."""
        return float(np.finfo(self.result).epsneg)

    def leak(self) -> Array:
        return jnp.where(self.discount < 1, 1 - self.discount, UNDISCOUNTED_LEAK)

    def least_scale(self, rule: Rule, steps: Any) -> Array:
        """With so many `steps` to come."""
        least = jnp.maximum(self.least_reward, _SMALLEST_SCALE * np.finfo(self.result).tiny)
        return jnp.maximum(least, LEAST_ENTROPY * rule.temperature * steps)

    def unless_stopped(self, by_state: Array, instead: Any = 0) -> Array:
        return by_state if self.stops is None else jnp.where(self.stops, instead, by_state)

    def onward(self, policy: Array) -> Product:
        """`following`, discounted."""
        following = self.following(policy)
        return lambda x: self.unless_stopped(self.discount * following(x))

    def without_infeasible(self, rule: Rule) -> Self:
        """States that are worth -inf under the rule are `lost`. They stop, like terminal ones."""
        if (lost := self.dead_ends()) is not None:
            taken = CHOICES[rule.choice].unavoidable(rule, self.available)
            used = self.available if taken is None else self.available & taken
            infeasible = spread_back(self.outcomes, lost, used, needs_all=taken is None)
            lost = jnp.where(self.discount > 0, infeasible, lost)
        return self.replace(lost=lost, stops=either(lost, self.terminal))

    def status(self, is_met: Any, is_exhausted: Any = False) -> Array:
        failure = jnp.where(is_exhausted, Status.OUT_OF_ITERATIONS, Status.FELL_SHORT)
        status = jnp.where(self.valid, jnp.where(is_met, Status.CONVERGED, failure), Status.INVALID)
        return status.astype(jnp.int32)

    def shown(self, numbers: Array, is_lost: Any = False) -> Array:
        return jnp.where(self.valid, jnp.where(is_lost, -np.inf, numbers), np.nan)

    def uniform_policy(self) -> tuple[Array, Array]:
        """For states where no action is better than another: [S] actions, and [S, A] logs."""
        named = self.available | ~self.available.any(axis=1, keepdims=True)
        counts = named.sum(axis=1, keepdims=True, dtype=self.discount.dtype)
        return named.argmax(axis=1).astype(jnp.int32), jnp.where(named, -jnp.log(counts), -np.inf)

    def checked(self, rule: Rule) -> tuple[Self, Rule]:
        """Both in the arithmetic's floats. It is no longer `valid` if the rule is not."""
        number = self.discount.dtype
        rule = jax.tree.map(lambda x: x.astype(number) if x.dtype.kind == "f" else x, rule)
        if not rule.is_given():
            return self.replace(valid=self.valid & CHOICES[rule.choice].is_valid(rule)), rule
        weights = action_probabilities(rule.policy(), self.actions)
        is_sound = is_valid_choice(weights, self.available)
        if (excused := self.without_choice(weights)) is not None:
            actions, logs = self.uniform_policy()
            replaced, is_sound = excused & ~is_sound, is_sound | excused
            if rule.choice == Choice.ACTIONS:
                rule = dataclasses.replace(rule, actions=jnp.where(replaced, actions, rule.actions))
            else:
                weights = jnp.where(replaced[:, None], jnp.exp(logs), weights)
                rule = dataclasses.replace(rule, probabilities=weights)
        return self.replace(valid=self.valid & is_sound.all()), rule


def as_pairs(values: Array) -> Array:
    return jnp.stack([values, jnp.zeros_like(values)], axis=1)


def shifted(values: Array, change: Array) -> Array:
    total, remainder = two_sum(values[:, 0], change)
    return jnp.stack(two_sum(total, remainder + values[:, 1]), axis=1)


def either(first: Array | None, second: Array | None) -> Array | None:
    """Of two sets of states, where None is known to be empty."""
    if first is None or second is None:
        return second if first is None else first
    return first | second


def _register(record: type) -> None:
    """As a pytree, in which flags and choices are static."""
    fields = dataclasses.fields(record)
    fixed = [x.name for x in fields if x.type in (bool, Choice, Method)]
    leaves = [x.name for x in fields if x.name not in fixed]

    def flatten(one: Any) -> Any:
        return [getattr(one, x) for x in leaves], tuple(getattr(one, x) for x in fixed)

    def unflatten(settings: Any, children: Any) -> Any:
        return record(**dict(zip(fixed + leaves, [*settings, *children], strict=True)))

    jax.tree_util.register_pytree_node(record, flatten, unflatten)


for _record in Estimate, Goal, Request, Rule:
    _register(_record)
