"""Backups of a model whose outcomes are computed. A state's is written once, in plain JAX.

Values come as [S, 2]: a sum of two floats, the second below the last digit of the first. A backup
takes differences of them and adds those with compensation, so it keeps the digits of an advantage.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import kahan_sum, lookup, two_sum, unit_roundoff
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.engines.mapping import Devices, for_each
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.storage.computed import Computed

# Of a term's magnitude: two in the change of value, the discounting, adding the reward, the
# product with the probability, two in the compensated sum, and the probability's own rounding.
_TERM_ROUNDINGS = 8
# Of the mean: the probabilities' rounding again, two in their sum, and the division by that.
_MEAN_ROUNDINGS = 4
# Of (1 - discount) V: the difference, the product, and leaving out V's second float.
_LEAK_ROUNDINGS = 3


class Unlisted(Struct):
    """What the matrix-free methods need of a model."""

    storage: Computed
    discount: Array
    discount_error: Array
    devices: Devices = static()
    lost: Array | None = None  # [S]: a pair that risks one of these states counts as illegal.

    def stand_in(self, by_state: Any) -> Any:
        """Each lost state copies the first that is not, so that iteration meets no -inf."""
        if (lost := self.lost) is None:
            return by_state
        source = jnp.where(lost, lost.argmin(), jnp.arange(len(lost)))
        return jax.tree.map(lambda x: x[source], by_state)


class Backed(Struct):
    """A backup of each state. The true advantage of a pair is within its `noise` of that found."""

    action: Array  # [S], the best
    best: Array  # Its advantage,
    best_noise: Array  # and noise
    upper: Array  # The most that any action's advantage can be
    advantage: Array | None  # [S, A], and -inf for an illegal action
    noise: Array | None


class _Job(Struct):
    model: Unlisted
    table: Array  # A row for each successor
    values: Array | None
    actions: Array | None
    has_risks: bool = static(default=False)  # Whether the table may hold -inf
    adds_rewards: bool = static(default=False)  # Their magnitudes, in a look ahead
    kept: tuple[str, ...] = static(default=())

    def over_actions(self, visit: Any, carry: Any, state: Array) -> Any:
        if self.actions is None:
            return self.model.storage.over_actions(visit, carry)
        return visit(carry, lookup(self.actions, state)[None])

    def run(self, function: Any) -> Any:
        storage = self.model.storage.replace(transition=None, survey=None, used=None)
        job = self.replace(model=self.model.replace(storage=storage, lost=None))
        work = storage.events * (storage.actions if self.actions is None else 1)
        return for_each(function, job, storage.states, work, self.model.devices)


def as_pairs(values: Array) -> Array:
    return jnp.stack([values, jnp.zeros_like(values)], axis=1)


def shifted(values: Array, change: Array) -> Array:
    total, lost = two_sum(values[:, 0], change)
    return jnp.stack(two_sum(total, lost + values[:, 1]), axis=1)


def backed_up(
    model: Unlisted,
    values: Array,
    actions: Array | None = None,
    kept: tuple[str, ...] = (),
    centres: Array | None = None,
) -> Backed:
    """Over all actions, or the [S] given ones.

    Of the [S, A] arrays it gives those that are `kept`. An advantage is Q less its state's entry
    of `centres`, which are by default the values.
    """
    table, own = _after_chance(model.storage, values), values if centres is None else centres
    if has_risks := model.lost is not None:
        risky = model.storage.after_chance(jnp.asarray(model.lost, values.dtype)) > 0
        table = table.at[:, 0].set(jnp.where(risky & (model.discount > 0), -np.inf, table[:, 0]))
    job = _Job(model=model, table=table, values=own, actions=actions, has_risks=has_risks)
    return job.replace(kept=kept).run(_back_up)


def ahead(
    model: Unlisted, values: Array, actions: Array | None = None, *, adds_rewards: bool = False
) -> Array:
    """`Computed.ahead` of plain [S] values, quickly and with no derivative."""
    chance, table = model.storage.transition, values
    if chance and chance.strides.width and not chance.strides.shares_successors:
        lists = chance.next_state, chance.probability, values
        table = for_each(_mean_after_chance, lists, chance.shape[0], chance.shape[2], model.devices)
    elif chance:
        table = model.storage.after_chance(values)
    job = _Job(model=model, table=table, values=None, actions=actions, adds_rewards=adds_rewards)
    return job.run(_look_ahead)


def _mean_after_chance(lists: tuple[Array, Array, Array], row: Array) -> Array:
    next_state, probability, values = lists
    return (lookup(probability, row, 0) * lookup(values, lookup(next_state, row, 0))).sum()


def _after_chance(storage: Computed, values: Array) -> Array:
    """Each successor's pair; for an afterstate, also the magnitude of the terms that made it."""
    if not (chance := storage.transition):
        return values
    near = storage.after_chance(values[:, 0])[:, None]
    reached = lookup(values, chance.next_state)
    terms = chance.probability * ((reached[..., 0] - chance.spread(near)) + reached[..., 1])
    rest = chance.total(terms) / chance.total(chance.probability)
    # Its two sums are plain, so each entry adds to their rounding.
    magnitude = chance.total(jnp.abs(terms)) * (1 + 2 * chance.shape[2] / _TERM_ROUNDINGS)
    return jnp.concatenate([near, rest, magnitude, jnp.zeros_like(near)], axis=1)


def _advantage(job: _Job, state: Array, action: Array) -> tuple[Array, Array]:
    model, own = job.model, lookup(job.values, state)  # type: ignore[arg-type]

    def add(sums: Any, probability: Array, successor: Array, reward: Array, ends: Array) -> Any:
        (total, mass, magnitude), possible = sums, probability > 0
        row = jnp.where(
            ends | ~possible if job.has_risks else ends, 0, lookup(job.table, successor)
        )
        change = (row[0] - own[0]) + (row[1] - own[1])
        reward = jnp.where(possible, reward, 0)
        size = jnp.abs(reward) + jnp.abs(change)
        size = size + row[2] if len(row) > 2 else size
        term = probability * (reward + model.discount * change)
        return kahan_sum(total, term), kahan_sum(mass, probability), magnitude + probability * size

    zero, roundoff = jnp.zeros_like(own[0]), unit_roundoff(own)
    first = (zero, zero), (zero, zero), zero
    (total, _), (mass, _), magnitude = model.storage.over_events(add, first, state, action)
    mean, leak = total / mass, (1 - model.discount) * own[0]
    advantage, size = mean - leak, jnp.abs(own[0])
    # Each term is scaled first, since a penalty may be near the largest float.
    noise = (_TERM_ROUNDINGS * roundoff + model.discount_error) * magnitude
    noise += _MEAN_ROUNDINGS * roundoff * jnp.abs(mean) + roundoff * jnp.abs(advantage)
    noise += _LEAK_ROUNDINGS * roundoff * jnp.abs(leak)
    noise += (4 * roundoff * roundoff + model.discount_error) * size
    # The magnitude was summed plainly, and each term may have been flushed to 0.
    noise = noise * (1.001 + 2 * roundoff * model.storage.events)
    noise += np.finfo(own.dtype).tiny * 4 * model.storage.events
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
    def add(total: Array, probability: Array, successor: Array, reward: Array, ends: Array) -> Any:
        if job.adds_rewards:
            total += jnp.where(probability > 0, probability * jnp.abs(reward), 0)
        return total + jnp.where(ends, 0, probability) * lookup(job.table, successor)

    def visit(_: None, actions: Array) -> tuple[None, Array]:
        zero = jnp.zeros((), job.table.dtype)
        each = functools.partial(job.model.storage.over_events, add, zero, state)
        return None, jax.vmap(each)(actions)

    return job.over_actions(visit, None, state)[1]


def under(model: Unlisted, policy: Array, values: Array) -> Array:
    """[S]: the discounted mean of the next values, under [S] actions or [S, A] probabilities."""
    return model.discount * _mean_ahead(model, policy, values, adds_rewards=False)


def scales_under(model: Unlisted, policy: Array, later: Array) -> Array:
    """[S]: likewise of the `later` scales, plus the mean magnitude of the reward."""
    return _mean_ahead(model, policy, model.discount * later, adds_rewards=True)


def _mean_ahead(model: Unlisted, policy: Array, values: Array, *, adds_rewards: bool) -> Array:
    if policy.ndim == 1:
        return model.stand_in(ahead(model, values, policy, adds_rewards=adds_rewards)[:, 0])
    return model.stand_in(weighted(policy, ahead(model, values, adds_rewards=adds_rewards)))


def weighted(weights: Array, per_pair: Array) -> Array:
    """An action that has no weight does not count, whatever it is worth."""
    return (weights * jnp.where(weights > 0, per_pair, 0)).sum(axis=-1)


def unlisted(mdp: MDP, devices: Devices = ()) -> Unlisted:
    storage: Any = mdp.storage
    discount, rounded = (checks.numeric_array("it", x) for x in (mdp.discount, mdp.rounded))
    error = rounded[2] * (discount != 1)
    return Unlisted(storage=storage, discount=mdp.discount, discount_error=error, devices=devices)
