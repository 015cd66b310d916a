"""Posterior sampling."""

import copy
import dataclasses
import enum
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, lookup, namespace
from jaxrl_tabular.core.structs import optional
from jaxrl_tabular.learners.parts.dirichlet import broken_sticks, log_gamma_draws, normal_draws
from jaxrl_tabular.learners.parts.evidence import Evidence
from jaxrl_tabular.learners.parts.induction import Backup, RowBackup, Rows
from jaxrl_tabular.learners.parts.replanning import Replanning
from jaxrl_tabular.model.task import Task

_PAIRS_AT_ONCE = 96  # Few enough that most need no second attempt, and enough to fill vectors


class _Strength(enum.Enum):
    UP_TO_ONE_VISIT = enum.auto()
    ANY = enum.auto()


class _Part(NamedTuple):
    """Independent gamma variates, or their logarithms. A state may have some in several parts."""

    weights: Array  # [S, A, M]
    successors: Array | None  # Likewise, or None for all states and the end, or for known ones


class PSRL(Replanning):
    """Before each episode, solve one model drawn from the posterior (Osband et al., 2013).

    The prior is worth `prior` visits to each pair. Next states are Dirichlet, with those visits
    spread evenly. Mean rewards are normal, around the middle of the rewards' range, and the
    standard deviation of one reward is taken to be half of that range.

    Attributes:
        prior: A positive number.
        support: [S, A, K] states, over which each pair's prior is spread; a state that is repeated
            counts once. By default all states, and the end if the MDP can terminate.
    """

    prior: Any = 1.0
    support: Any = optional(default=None)
    _shares: Any = dataclasses.field(default=None, repr=False)  # Of the prior, like `support`
    _strength: _Strength = dataclasses.field(
        default=_Strength.ANY, repr=False, metadata={"static": True}
    )
    exploration_fields = ("prior",)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["prior"] = checks.positive("prior", self.prior)
        vars(self).update(_strength=_Strength.ANY, _shares=None)
        if self.support is not None:
            vars(self)["support"] = _checked_support(self.support)
            vars(self)["_shares"] = _even_shares(self.support)

    def _fitted(self, task: Task | None) -> Self:
        """What a prior has beyond one visit takes a draw for each state, so few runs should."""
        fitted = copy.copy(self)
        is_weak = not checks.is_traced(self.prior) and self.prior <= 1
        vars(fitted)["_strength"] = _Strength.UP_TO_ONE_VISIT if is_weak else _Strength.ANY
        return fitted

    def check(self, task: Task) -> None:
        super().check(task)
        if self.support is not None:
            _require_fit(self.support, task)

    def reach(self, evidence: Evidence, state: Array) -> tuple[Array, Array]:
        if self.support is None:
            return jnp.uint32(0), jnp.uint32(evidence.task.num_states)
        first, end = super().reach(evidence, state)
        own = lookup(self.support, state).astype(jnp.uint32)
        return jnp.minimum(first, own[:, 0].min()), jnp.maximum(end, own[:, -1].max() + 1)

    def backup(self, evidence: Evidence, key: Array) -> Backup:
        task, visits, keys = evidence.task, evidence.visits, jax.random.split(key)
        least, most = task.reward_range
        known = visits + self.prior
        mean = (visits * evidence.rewards.values + self.prior * (least + most) / 2) / known
        noise = (most - least) / 2 * normal_draws(keys[0], visits) / jnp.sqrt(known)
        rewards = task.q_table(mean + noise)
        parts, totals = self._transitions(lax.stop_gradient(evidence), keys[1])

        def of_rows(rows: Rows) -> RowBackup:
            own, reward, total = jax.tree.map(rows, (parts, rewards, totals))
            return lambda ahead: reward + sum(ahead.weighted(*part) for part in own) / total

        return of_rows

    def _transitions(self, evidence: Evidence, key: Array) -> tuple[list[_Part], Array]:
        """Weights, and each pair's total. They may have rows past the last state."""
        states, actions = evidence.task.legal.shape
        blocks = min(max(states * actions // _PAIRS_AT_ONCE, 1), states)
        size = -(-states // blocks)

        def of_block(number: Array) -> tuple[list[_Part], Array]:
            own = number * size + jnp.arange(size, dtype=jnp.uint32)
            return self._drawn(evidence, lambda x: lookup(x, own), jax.random.fold_in(key, number))

        if blocks == 1:
            parts, totals = self._drawn(evidence, lambda x: x, key)
        else:
            drawn = lax.map(of_block, jnp.arange(-(-states // size), dtype=jnp.uint32))
            parts, totals = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), drawn)
        parts[0] = parts[0]._replace(successors=evidence.successors)
        if evidence.successors is not None and self.support is not None:
            parts[1] = parts[1]._replace(successors=self.support)
        return parts, totals

    def _drawn(self, evidence: Evidence, rows: Rows, key: Array) -> tuple[list[_Part], Array]:
        parts = self._log_weights(evidence, rows, jax.random.split(key, 4))
        tops = jnp.stack([part.weights.max(axis=2) for part in parts]).max(axis=0)
        tops = lax.optimization_barrier(tops)  # Or it would be found again for each weight.
        parts = [part._replace(weights=jnp.exp(part.weights - tops[..., None])) for part in parts]
        parts = lax.optimization_barrier(parts)
        return parts, jnp.stack([part.weights.sum(axis=2) for part in parts]).sum(axis=0)

    def _log_weights(self, evidence: Evidence, rows: Rows, keys: Array) -> list[_Part]:
        """The first part has the slots of the evidence, and any second one those of the support."""
        task, prior = evidence.task, jnp.asarray(self.prior, float_type())
        counts = rows(evidence.arrivals).astype(prior.dtype)
        if evidence.successors is None:
            shapes = counts + prior * self._prior_shares(task, rows)
            return [_Part(log_gamma_draws(keys[0], shapes), None)]
        seen = _Part(log_gamma_draws(keys[0], counts), None)
        if self.support is not None:
            shapes = prior * rows(self._shares)
            return [seen, _Part(log_gamma_draws(keys[1], shapes), None)]

        worth, pairs = jnp.minimum(prior, 1), counts[..., 0]
        choices = jnp.where(task.can_terminate, task.num_states + 1, task.num_states)
        shares, owners = broken_sticks(keys[1], worth, choices, pairs)
        whole = log_gamma_draws(keys[2], jnp.full_like(pairs, worth))
        parts = [seen, _Part(whole[..., None] + shares, owners)]
        if self._strength is _Strength.ANY:
            shapes = (prior - worth) * self._prior_shares(task, rows)
            parts.append(_Part(log_gamma_draws(keys[3], shapes), None))
        return parts

    def _prior_shares(self, task: Task, rows: Rows) -> Array:
        """Of each state and of the end, for the pairs of these rows."""
        states, shape = task.num_states, (*rows(task.legal).shape, task.num_states + 1)
        if self.support is None:
            numbers = lax.broadcasted_iota(jnp.int32, shape, 2)
            choices = jnp.where(task.can_terminate, states + 1, states)
            return jnp.where(numbers < choices, 1 / choices.astype(float_type()), 0)
        support = rows(self.support)
        pairs = (lax.broadcasted_iota(jnp.int32, support.shape, axis) for axis in (0, 1))
        return jnp.zeros(shape, float_type()).at[*pairs, support].add(rows(self._shares))


def _even_shares(support: Any) -> Any:
    """Over the distinct states of each sorted row. All are NaN if a traced one is out of range."""
    xp, is_valid = namespace(support), ((support >= 0) & (support < len(support))).all()
    counts = xp.where(xp.diff(support, axis=2, prepend=-1) > 0, xp.where(is_valid, 1.0, np.nan), 0)
    return counts / counts.sum(axis=2, keepdims=True)


def _checked_support(support: Any) -> Any:
    support = checks.numeric_array("support", support)
    if support.ndim != 3 or not support.size:
        raise ValueError(
            f"support must be [states, actions, successors], but has shape {support.shape}"
        )
    if support.dtype.kind not in "iu":
        raise TypeError(f"support must list states as integers, not as {support.dtype}")
    is_outside = (support < 0) | (support >= len(support))
    if not checks.is_traced(support) and is_outside.any():
        place = checks.first_index(is_outside)
        raise ValueError(
            f"support{list(place)} is {support[place]}, but the states are 0 to "
            f"{len(support) - 1}; fill a short list by repeating one of its states"
        )
    return namespace(support).sort(support, axis=2).astype(np.int32)


def _require_fit(support: Any, task: Task) -> None:
    if support.shape[:2] != task.legal.shape:
        raise ValueError(
            f"support must have shape ({task.num_states}, {task.num_actions}, K) for this MDP, "
            f"not {support.shape}"
        )
    mdp = task._model
    if mdp is None or checks.is_traced(support, mdp) or not mdp.storage.is_listed:
        return
    found = mdp.storage.listed().entries(np.asarray(mdp.available))
    shape = *task.legal.shape, task.num_states
    allowed = np.ravel_multi_index((*np.indices(support.shape)[:2], support), shape)
    possible = np.ravel_multi_index((found.state, found.action, found.next_state), shape)
    if (is_lacking := ~np.isin(possible, allowed) & ~found.terminated).any():
        state, action, reached = np.unravel_index(possible[is_lacking][0], shape)
        raise ValueError(
            f"support[{state}, {action}] lacks state {reached}, to which that pair can lead"
        )
