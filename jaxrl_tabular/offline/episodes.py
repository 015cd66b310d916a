"""Logged episodes, and what an off-policy estimate needs of each step."""

import functools
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, lookup, namespace
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.offline.policies import Tables
from jaxrl_tabular.runs.columns import Log
from jaxrl_tabular.runs.logged_steps import episodes_of, require_whole_episodes
from jaxrl_tabular.runs.rollout import Rollout

_COLUMNS = "state", "action", "reward", "next_state", "terminated"


class Terms(Struct):
    """A masked step has a ratio and a discount of 1, and a step with a fault has a ratio of NaN."""

    ratio: Any
    reward: Any
    discount: Any
    correction: Any  # discount * V(s') - Q(s, a), if there is a Q
    is_last: Any  # None for a roll-out, whose next two fields have an entry for each episode
    is_first: Any
    first_value: Any  # V(s)


class Episodes(Struct):
    """A roll-out's [episodes, steps] arrays, or [T] columns with one episode after another."""

    state: Any
    action: Any
    reward: Any
    next_state: Any
    terminated: Any
    time: Any
    discount: Any
    mask: Any
    is_last: Any  # None for a roll-out

    @classmethod
    def of(cls, experience: Any, shape: tuple[int, int], discount: Any) -> tuple[Self, Any]:
        """With whether they are valid, as far as that is not left to `terms`."""
        if isinstance(experience, Rollout):
            if discount is not None:
                raise TypeError("give discount with columns only, since a Rollout has its own")
            if experience.mask.ndim > 2:
                raise ValueError("this is a batch of roll-outs; map over it with jax.vmap")
            fields = {
                x: getattr(experience.transitions, x) for x in (*_COLUMNS, "time", "discount")
            }
            episodes = cls(**fields, mask=experience.mask, is_last=None)
            if experience.mask.ndim == 1:  # One episode, as under `vmap`
                episodes = jax.tree.map(lambda x: x[None], episodes)
            return episodes, np.True_
        log = Log.of(experience)
        if discount is None:
            raise TypeError("give discount with columns")
        discount = checks.numeric_array("discount", checks.fraction("discount", discount))
        log.check(*shape)
        require_whole_episodes(log)
        (truncated, time), terminated = episodes_of(log), log.columns["terminated"]
        episodes = cls(
            **{name: log.columns[name] for name in _COLUMNS},
            time=time,
            discount=namespace(terminated, discount)
            .where(terminated, 0, discount)
            .astype(float_type()),
            mask=np.ones(len(log), bool) if log.mask is None else log.mask,
            is_last=terminated | truncated,
        )
        return episodes, log.is_valid() & (discount >= 0) & (discount <= 1)

    def terms(self, tables: Tables) -> Terms:
        """`require_sound` tells the reason for a NaN."""
        mask, is_faulty = self.mask, functools.reduce(operator.or_, tables.faults().values())
        ratio = self._entries(jnp.where(is_faulty, jnp.nan, tables.ratios()), self.action)
        is_sound = jnp.isfinite(self.reward)
        for index, count in zip((self.state, self.action), tables.shape, strict=True):
            is_sound &= (index >= 0) & (index < count)
        if tables.horizon:
            is_sound &= self.time < tables.horizon
        if self.is_last is None:
            is_sound &= ~_follows_a_gap(mask)
        correction = first_value = None
        if tables.q is not None:
            q, values = tables.estimates()
            goes_on = mask & ~self.terminated
            ahead = jnp.where(goes_on, lookup(values, self.time + 1, self.next_state, 0), 0)
            correction = jnp.where(mask, self.discount * ahead - self._entries(q, self.action), 0)
            first_value = self._entries(values, 0)
            is_sound &= ~goes_on | (self.next_state >= 0) & (self.next_state < tables.shape[0])
        terms = Terms(
            ratio=jnp.where(mask, jnp.where(is_sound, ratio, jnp.nan), 1),
            reward=jnp.where(mask, self.reward, 0),
            discount=jnp.where(mask, self.discount, 1),
            correction=correction,
            is_last=None if self.is_last is None else mask & self.is_last,
            is_first=mask & (self.time == 0),
            first_value=first_value,
        )
        if self.is_last is not None:
            return terms
        first_value = None if first_value is None else first_value[:, 0]
        return terms.replace(is_first=mask.any(axis=1), first_value=first_value)

    def _entries(self, table: Array, action: Any) -> Array:
        return lookup(table, self.time if len(table) > 1 else 0, self.state, action)


def _follows_a_gap(mask: Any) -> Any:
    """Whether each step of a roll-out comes after one that is masked."""
    return ~namespace(mask).pad(mask[:, :-1], [(0, 0), (1, 0)], constant_values=True)


def require_sound(experience: Any, tables: Tables) -> None:
    """Raise an error that names the first row with a fault, if that can be seen."""
    log = Log.of(experience)
    if checks.is_traced(log.mask, log.columns["state"], log.columns["action"]):
        return
    if log.mask is not None:
        raise ValueError("there are no transitions, since all are masked")
    log.check(*tables.shape)
    if isinstance(experience, Rollout):
        mask = np.atleast_2d(experience.mask)
        log.require(~_follows_a_gap(mask)[mask], "the episode goes on after a masked step")
    state, action, time = log.columns["state"], log.columns["action"], episodes_of(log)[1]
    if horizon := tables.horizon:
        log.require(time < horizon, f"the episode is longer than the policies' {horizon} steps")

    def require(is_good: Any, problem: str, *index: Any, where: Any = np.True_) -> None:
        if not checks.is_traced(is_good, index):
            entry = (np.minimum(i, n - 1) for i, n in zip(index, is_good.shape, strict=True))
            log.require(is_good[tuple(entry)] | ~where, problem, *index[1:])

    for problem, is_faulty in tables.faults().items():
        require(~is_faulty, problem, time, state, action)
    if tables.q is None or checks.is_traced(tables.q, tables.policy, log.columns["terminated"]):
        return
    is_finite, goes_on = np.isfinite(tables.estimates()[1][..., 0]), ~log.columns["terminated"]
    problem = "state {0} needs a policy, and a finite q for that policy's actions"
    require(is_finite, problem, time, state)
    require(is_finite, problem, time + 1, log.columns["next_state"], where=goes_on)
