"""The robust backup of any storage, as a `Model`, so that the usual methods and bounds serve it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.core.float64 import in_float64
from jaxrl_tabular.core.numerics import along_last, lookup
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.engines.mapping import for_each
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.sharing import for_any_step
from jaxrl_tabular.model.steps import at_step, varies
from jaxrl_tabular.model.storage.computed import Computed
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.protocol import Row
from jaxrl_tabular.xla.choices import weighted
from jaxrl_tabular.xla.listed import best_of
from jaxrl_tabular.xla.model import Backed, Model, Product, as_pairs
from jaxrl_tabular.xla.robust import pairs
from jaxrl_tabular.xla.robust.nature import Nature
from jaxrl_tabular.xla.robust.pairs import Job

Term = Callable[[Row, Array], Array]
_MOST_IN_LANES = 32  # Outcomes of a pair. Each lane would need memory of its own for more.
MOST_KEPT = 2**25  # Outcomes. With more, nature chooses again for each product.


class Robust(Model):
    nominal: Model
    mdp: MDP
    nature: Nature
    values: Any = None  # Those at which nature chooses, for all but a backup
    errors: Array | None = None  # [S]: those of the values that it backs up
    fuses: bool = static()  # Whether our compiler may run the pairs in lanes

    @staticmethod
    def of(nominal: Model, mdp: MDP, nature: Nature, fuses: bool) -> "Robust":
        common = {x.name: getattr(nominal, x.name) for x in dataclasses.fields(Model)}
        if isinstance(mdp.storage, Computed):
            mdp = mdp._changed(storage=mdp.storage.replace(survey=None))
        return Robust(**common, nominal=nominal, mdp=for_any_step(mdp), nature=nature, fuses=fuses)

    def at_step(self, step: Array) -> Self:
        if not varies(self.mdp):
            return self
        own = self.nominal.at_step(step), at_step(self.mdp, step)
        return Robust.of(*own, self.nature, self.fuses)  # type: ignore[return-value]

    def at(self, values: Array) -> Self:
        return self.replace(values=values)

    def carrying(self, errors: Array) -> tuple[Self, Any]:
        return self.replace(errors=errors), 0

    @property
    def is_contested(self) -> bool:
        return not self.nature.is_optimistic

    @property
    def longest(self) -> int:
        return self.mdp.storage.shape[2]

    @property
    def backup_cost(self) -> float:
        return 8 * self.actions

    def backed_up(
        self, values: Array, centres: Array, actions: Array | None, kept: tuple[str, ...]
    ) -> Backed:
        only = actions if self.nature.is_whole and not kept else None
        if values.dtype == np.float64:
            advantage, noise = self.advantages(values, centres, only)
        else:
            advantage, noise = in_float64(_widened, self, values, centres, only)
        available = self.available
        if only is not None:
            available = lookup(available, jnp.arange(self.states), only)[:, None]
        advantage = jnp.where(available, advantage, -np.inf)
        noise = jnp.where(advantage > -np.inf, noise + np.finfo(self.result).tiny, 0)
        if only is None:
            return best_of(advantage, noise, actions, kept)
        found = best_of(advantage, noise, jnp.zeros_like(only), kept)
        return found.replace(action=only, advantage=None)

    def advantages(
        self, values: Array, centres: Array, actions: Array | None
    ) -> tuple[Array, Array]:
        """With their noise: [S, A], or [S, 1] for some actions."""
        if actions is None and self.shares_rows:
            return self._by_afterstate(values, centres)
        parts = [self.mapped(pairs.advantage, job) for job in self.jobs(values, centres, actions)]
        advantages, noises = zip(*parts, strict=True)
        return self._joined([*advantages]), self._joined([*noises])

    @property
    def shares_rows(self) -> bool:
        """Whether one choice serves all the pairs of an afterstate, and that saves work."""
        storage = self.mdp.storage
        if not isinstance(storage, Factored):
            return False
        return storage.transition.rows < self.available.size and self.nature.is_alike_everywhere

    def _by_afterstate(self, values: Array, centres: Array) -> tuple[Array, Array]:
        """Each afterstate is backed up as the one pair of a state that pays and is worth 0."""
        storage: Any = self.mdp.storage
        rows = jnp.arange(storage.transition.rows, dtype=jnp.int32)[:, None]
        alone = Factored.of(rows, jnp.zeros_like(rows, values.dtype), storage.transition)
        model = self.replace(mdp=self.mdp._changed(storage=alone))
        (job,) = model.jobs(values, jnp.zeros_like(centres[:1]), None)
        onward, noise = (lookup(x, storage.afterstate) for x in self.mapped(pairs.advantage, job))
        reward = jnp.where(self.available, storage.reward, 0).astype(values.dtype)
        noise += job.arithmetic * (abs(reward) + abs(onward) + abs(centres[:, :1]))
        noise += SLACK * self.roundoff * abs(reward)
        return reward + (onward - centres[:, :1]) - centres[:, 1:], noise

    def jobs(self, values: Array, centres: Array | None, actions: Array | None) -> list[Job]:
        known: Any = {"lost": self.lost, "centres": centres, "errors": self.errors}
        outlook = self.nature.outlook(values, self.discount, self.discount_error, **known)
        return self.nature.jobs(self.mdp.storage, outlook, self.roundoff, actions)

    def in_lanes(self, function: Any, given: Any, count: int, width: int, rows: int = 1) -> Any:
        """`for_each`, of a function that goes through so many rows of this width."""
        fuses = self.fuses and width <= _MOST_IN_LANES
        return for_each(function, given, count, rows * width, fuses=fuses, is_crowded=True)

    def mapped(self, function: Callable[..., Any], job: Job, *more: Array) -> Any:
        """`function(job, state, action, *more)` for each of the job's pairs."""
        return self.in_lanes(_at_place(function), (job, more), len(job.pairs), job.width)

    def _joined(self, parts: list[Array]) -> Array:
        return self.nature.joined(parts, self.available.shape)

    def _taken(self, policy: Array) -> tuple[list[Job], Array]:
        """The jobs for a policy's pairs, and their weights as `_joined` has them."""
        if policy.ndim == 1 and self.nature.is_whole:
            acts = lookup(self.available, jnp.arange(self.states), policy)
            return self.jobs(self.values, None, policy), acts[:, None].astype(self.discount.dtype)
        weights = jnp.where(self.available, action_probabilities(policy, self.actions), 0)
        return self.jobs(self.values, None, None), weights

    def _means(self, term: Term, policy: Array) -> Product:
        """[S]: the mean of `term(row, x)` over the policy's pairs and nature's outcomes."""
        jobs, weights = self._taken(policy)

        def means(job: Job) -> Product:
            if len(job.pairs) * job.width > MOST_KEPT:
                return lambda x: self.mapped(_mean_of(term), job, x)
            rows = self.mapped(pairs.chosen_outcomes, job)
            return lambda x: along_last(jnp.add, rows.probability * term(rows, x))

        parts = [*map(means, jobs)]
        return lambda x: weighted(weights, self._joined([part(x) for part in parts]))

    def ahead(self, values: Array) -> Array:
        jobs = self.jobs(self.values, None, None)
        return self._joined([self.mapped(_mean_of(_reached), job, values) for job in jobs])

    def following(self, policy: Array) -> Product:
        return self._means(_reached, policy)

    def pushing(self, policy: Array) -> Product:
        raise NotImplementedError("visits belong to the ordinary model of nature's choice")

    def reward_size(self, policy: Array) -> Array:
        return self._means(_reward_size, policy)(self.values[:, 0])

    def chain(self, policy: Array, most: int) -> tuple[Array, Array] | None:
        if self.states > most:
            return None
        jobs, weights = self._taken(policy)
        moving, endings = jnp.zeros((self.states, self.states), self.discount.dtype), []
        for job in jobs:
            rows = self.mapped(pairs.chosen_outcomes, job)
            state, action = jnp.divmod(job.pairs[:, None], self.actions)
            own = lookup(weights, state, action)
            chances = jnp.where((own > 0) & ~rows.terminated, own * rows.probability, 0)
            moving = moving.at[state, rows.next_state].add(chances, mode="drop")
            endings.append(jnp.where(rows.terminated, rows.probability, 0).sum(axis=1))
        return moving, jnp.where(weights.any(axis=1), weighted(weights, self._joined(endings)), 1)

    def dead_ends(self) -> Array | None:
        return self.nominal.dead_ends()

    @property
    def outcomes(self) -> Any:
        return _Risks(model=self)

    def without_choice(self, weights: Array) -> Array | None:
        return self.nominal.without_choice(weights)


class _Risks(Struct):
    """As much of a `Storage` as finding the infeasible states needs."""

    model: Robust

    def onward(self, used: Array) -> Self:
        return self

    def risks(self, lost: Array) -> Array:
        """Nature may reach a state that the model cannot, or be able to avoid one."""
        zeros = as_pairs(jnp.zeros(len(lost), self.model.discount.dtype))
        found = self.model.replace(lost=lost).backed_up(zeros, zeros, None, ("advantage",))
        assert found.advantage is not None
        return found.advantage == -np.inf


@functools.cache  # Kernels are kept by their function.
def _at_place(function: Callable[..., Any]) -> Callable[[Any, Array], Any]:
    return lambda given, place: function(given[0], *given[0].pair(place), *given[1])


@functools.cache
def _mean_of(term: Term) -> Callable[..., Array]:
    def mean(job: Job, state: Array, action: Array, values: Array) -> Array:
        row = pairs.chosen_outcomes(job, state, action)
        return (row.probability * term(row, values)).sum()

    return mean


def _reached(row: Row, values: Array) -> Array:
    return jnp.where(row.terminated, 0, lookup(values, row.next_state))


def _reward_size(row: Row, values: Array) -> Array:
    return abs(row.reward)


def _widened(result: np.dtype, model: Robust, values: Array, centres: Array, actions: Any) -> Any:
    """In x64 mode, for a model whose rounds are in float32. Its results will be rounded again."""
    advantage, noise = model.advantages(values.astype(float), centres.astype(float), actions)
    return advantage, noise + SLACK * model.roundoff * (abs(advantage) + noise)
