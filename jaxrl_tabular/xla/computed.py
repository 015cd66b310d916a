"""The backup of a model whose outcomes are computed. A state's is written once, in plain JAX.

It is in JAX's own precision, and adds its terms with compensation.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import float_type, kahan_sum, lookup, unit_roundoff
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.engines.mapping import Devices, for_each
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.storage.computed import Computed, Survey
from jaxrl_tabular.xla.choices import weighted
from jaxrl_tabular.xla.model import Backed, Model, Product

# Of a term's magnitude: two in the change of value, the discounting, adding the reward, the
# product with the probability, two in the compensated sum, and the probability's own rounding.
_TERM_ROUNDINGS = 8
# Of the mean: the probabilities' rounding again, two in their sum, and the division by that.
_MEAN_ROUNDINGS = 4
# Of (1 - discount) V: the difference, the product, and leaving out V's second float.
_LEAK_ROUNDINGS = 3
_MANY_EVENTS = 8  # Keeping each advantage then costs little beside finding it.


class Unlisted(Model):
    storage: Computed
    devices: Devices = static()  # Those that share the states
    fuses: bool = static()  # Whether our compiler may run the states in lanes
    is_rewarded: bool = static(default=True)  # If not, a backup takes each finite reward as 0.

    @staticmethod
    def of(mdp: MDP, devices: Devices, fuses: bool) -> "Unlisted":
        storage: Any = mdp.storage
        available, discount_error, valid = _prepared(
            storage.survey, mdp.legal, mdp.discount, mdp.rounded
        )
        return Unlisted(
            available=mdp.legal if available is None else available,
            discount=mdp.discount,
            discount_error=discount_error,
            least_reward=storage.survey.least_reward,
            can_terminate=storage.survey.can_terminate,
            valid=valid,
            terminal=None,
            result=float_type(),
            storage=storage,
            devices=devices,
            fuses=fuses,
        )

    @property
    def longest(self) -> int:
        return 2 * self.storage.events

    @property
    def backup_cost(self) -> float:
        return self.actions

    def backed_up(
        self, values: Array, centres: Array, actions: Array | None, kept: tuple[str, ...]
    ) -> Backed:
        table = values
        if self.lost is not None:
            is_risky = self.lost & (self.discount > 0)
            table = table.at[:, 0].set(jnp.where(is_risky, -np.inf, table[:, 0]))
        if not kept and actions is None and self.storage.events >= _MANY_EVENTS:
            kept = ("advantage",)
        options = {"values": centres, "kept": kept, "has_risks": self.lost is not None}
        found = self._for_each_state(
            _back_up, table=table, actions=actions, is_rewarded=self.is_rewarded, **options
        )
        # An action whose sum overflows looks as if it were ruled out, so then nothing is known.
        both, survey = jnp.append(values[:, 0], centres[:, 0]), self.storage.survey
        assert survey
        span = jnp.maximum(both.max(), 0) - jnp.minimum(both.min(), 0)
        largest = jnp.where(jnp.isfinite(survey.reward_range), abs(survey.reward_range), 0).max()
        unknown = jnp.where(span + largest < np.inf, 0, np.inf)
        noise = None if found.noise is None else found.noise + unknown
        return found.replace(upper=found.upper + unknown, noise=noise)

    def ahead(self, values: Array, actions: Array | None = None) -> Array:
        """With [S] `actions` it is for those alone, and has one column."""
        return self._for_each_state(_look_ahead, table=values, actions=actions)

    def following(self, policy: Array) -> Product:
        if policy.ndim == 1:
            return lambda x: self.ahead(x, policy)[:, 0]
        return lambda x: weighted(policy, self.ahead(x))

    def pushing(self, policy: Array) -> Product:
        storage, like = self.storage.onward(self.available), jnp.zeros(self.states, self.result)
        if policy.ndim == 1:
            return lambda x: jax.vjp(lambda y: storage.ahead(y, policy), like)[1](x[:, None])[0]
        return lambda x: jax.vjp(storage.ahead, like)[1](policy * x[:, None])[0]

    def reward_size(self, policy: Array) -> Array:
        if policy.ndim == 1:
            return self._for_each_state(_reward_size, table=None, actions=policy)[:, 0]
        return weighted(policy, self._for_each_state(_reward_size, table=None, actions=None))

    def unrewarded(self) -> "Unlisted":
        return self.replace(is_rewarded=False)

    def dead_ends(self) -> Array | None:
        assert self.storage.survey
        return self.storage.survey.dead_ends

    @property
    def outcomes(self) -> Computed:
        return self.storage

    def _for_each_state(self, function: Any, **fields: Any) -> Any:
        storage = self.storage.replace(survey=None, used=None)
        job = _Job(
            storage=storage, discount=self.discount, discount_error=self.discount_error, **fields
        )
        work = storage.events * (storage.actions if job.actions is None else 1)
        return for_each(function, job, self.states, work, self.devices, fuses=self.fuses)


@cached_jit
def _prepared(survey: Survey, legal: Array, discount: Array, rounded: Array) -> Any:
    """The available actions, unless they are the legal ones; the discount's error; and validity."""
    available = None if survey.dead_ends is None else legal & ~survey.dead_ends[:, None]
    valid = survey.valid & (discount >= 0) & (discount < np.inf)
    return available, jnp.where(discount == 1, 0, rounded[2]), valid


class _Job(Struct):
    storage: Computed
    discount: Array
    discount_error: Array
    table: Any  # A row for each state
    actions: Array | None
    values: Any = None
    has_risks: bool = static(default=False)  # Whether the table may hold -inf
    is_rewarded: bool = static(default=True)
    kept: tuple[str, ...] = static(default=())

    def over_actions(self, visit: Any, carry: Any, state: Array) -> Any:
        if self.actions is None:
            return self.storage.over_actions(visit, carry)
        return visit(carry, lookup(self.actions, state)[None])

    def sums(self, term: Any, state: Array) -> Array:
        """For each action, of `term(probability, successor, reward, ends)` over the events."""

        def add(total: Array, *outcome: Array) -> Array:
            return total + term(*outcome)

        def visit(_: None, actions: Array) -> tuple[None, Array]:
            zero = jnp.zeros((), self.discount.dtype)
            each = functools.partial(self.storage.over_events, add, zero, state)
            return None, jax.vmap(each)(actions)

        return self.over_actions(visit, None, state)[1]


def _advantage(job: _Job, state: Array, action: Array) -> tuple[Array, Array]:
    own = lookup(job.values, state)

    def add(sums: Any, probability: Array, successor: Array, reward: Array, ends: Array) -> Any:
        (total, mass, magnitude), possible = sums, probability > 0
        is_ignored = ends | ~possible if job.has_risks else ends  # 0 times -inf would be NaN.
        row = jnp.where(is_ignored, 0, lookup(job.table, successor))
        change = (row[0] - own[0]) + (row[1] - own[1])
        is_paid = possible if job.is_rewarded else possible & ~jnp.isfinite(reward)
        reward = jnp.where(is_paid, reward, 0)
        size = jnp.abs(reward) + jnp.abs(change)
        term = probability * (reward + job.discount * change)
        return kahan_sum(total, term), kahan_sum(mass, probability), magnitude + probability * size

    zero, roundoff = jnp.zeros_like(own[0]), unit_roundoff(own)
    first = (zero, zero), (zero, zero), zero
    (total, _), (mass, _), magnitude = job.storage.over_events(add, first, state, action)
    mean, leak = total / mass, (1 - job.discount) * own[0]
    advantage, size = mean - leak, jnp.abs(own[0])
    # Each term is scaled first, since a penalty may be near the largest float.
    noise = (_TERM_ROUNDINGS * roundoff + job.discount_error) * magnitude
    noise += _MEAN_ROUNDINGS * roundoff * jnp.abs(mean) + roundoff * jnp.abs(advantage)
    noise += _LEAK_ROUNDINGS * roundoff * jnp.abs(leak)
    noise += (4 * roundoff * roundoff + job.discount_error) * size
    # The magnitude was summed plainly, and each term may have been flushed to 0.
    noise = noise * (1.001 + 2 * roundoff * job.storage.events)
    noise += np.finfo(own.dtype).tiny * 4 * job.storage.events
    legal = jnp.abs(mean) < np.inf
    return jnp.where(legal, advantage, -np.inf), jnp.where(legal, noise, 0)


def _back_up(job: _Job, state: Array) -> Backed:
    def visit(before: Backed, actions: Array) -> tuple[Backed, dict[str, Array]]:
        advantage, noise = jax.vmap(functools.partial(_advantage, job, state))(actions)
        for action, own, error in zip(actions, advantage, noise, strict=True):
            better, highest = own > before.best, own + error
            before = before.replace(
                action=jnp.where(better, action, before.action),
                best=jnp.where(better, own, before.best),
                best_noise=jnp.where(better, error, before.best_noise),
                upper=jnp.where(highest > before.upper, highest, before.upper),
            )
        rows = {"advantage": advantage, "noise": noise}
        return before, {name: rows[name] for name in job.kept}

    lowest = jnp.asarray(-np.inf, job.table.dtype)
    none = {"advantage": None, "noise": None}
    first = Backed(action=jnp.int32(0), best=lowest, best_noise=-lowest, upper=lowest, **none)
    found, rows = job.over_actions(visit, first, state)
    return found.replace(**rows)


def _look_ahead(job: _Job, state: Array) -> Array:
    def term(probability: Array, successor: Array, _: Array, ends: Array) -> Array:
        return jnp.where(ends, 0, probability) * lookup(job.table, successor)

    return job.sums(term, state)


def _reward_size(job: _Job, state: Array) -> Array:
    def term(probability: Array, _: Array, reward: Array, ends: Array) -> Array:
        return jnp.where(probability > 0, probability * jnp.abs(reward), 0)

    return job.sums(term, state)
