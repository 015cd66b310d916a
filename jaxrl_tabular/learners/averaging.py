"""Polyak-Ruppert averaging."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import RunningSum, lookup, one_more
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.linear import LinearLearner
from jaxrl_tabular.learners.parts.estimates import pair_entry, read, write
from jaxrl_tabular.learners.parts.tabular import TableLearner
from jaxrl_tabular.learners.wrapper import Wrapper
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.targets import LinearValues
from jaxrl_tabular.model.task import Task


class Averages(Struct):
    """An entry's total is brought up to date only when the entry changes."""

    inner: Any
    held: Array  # Each entry as it was last read
    since: Array  # uint32: the steps that its total covers
    total: RunningSum
    counted: Array  # uint32 steps, after those that are left out
    waiting: Array

    @property
    def weights(self) -> Array:
        """The mean of whatever is averaged."""
        pending = (self.counted - self.since).astype(self.held.dtype)
        usable = (self.counted > 0) & (self.held != -jnp.inf)
        total = self.total.total + jnp.where(usable, self.held, 0) * pending
        return jnp.where(
            usable, total / jnp.maximum(self.counted, 1).astype(total.dtype), self.held
        )


class PolyakAveraging(Wrapper):
    """Acts and learns as `inner` does, but shows the mean of its tables since step `burn_in`.

    A step reads only the entry that it began with, and holds that until the next visit. So the mean
    is exact for one-step learners. Of a synchronous learner the whole table is read, and of a
    linear one the weights. It covers the first 2^32 - 1 steps.
    """

    burn_in: Any = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not checks.is_traced(self.burn_in):
            vars(self)["burn_in"] = checks.whole_number(
                "burn_in", self.burn_in, least=0, most=2**31 - 1
            )
        if not self.inner.target().has_error:
            raise TypeError(
                f"{type(self.inner).__name__} estimates no values that could be averaged"
            )
        if isinstance(self.inner.target(), LinearValues) and not isinstance(
            self.inner, LinearLearner
        ):
            raise TypeError(
                "to average weights, put PolyakAveraging directly around a linear learner"
            )

    def _may_stall(self, task: Task) -> bool:
        return self.inner._may_stall(task)

    def _whole(self, memory: Any) -> Array:
        return memory.weights if isinstance(self.inner, LinearLearner) else self.inner.table(memory)

    def _changed(
        self, memory: Any, transition: Transition, axes: int
    ) -> tuple[Array | None, Array]:
        """An entry, or None for all; and its value."""
        if self.is_synchronous or isinstance(self.inner, LinearLearner):
            return None, self._whole(memory)
        if isinstance(self.inner, TableLearner):
            row = self.inner.estimate(memory, transition.state)
        else:
            row = lookup(self.inner.table(memory), transition.state)
        if axes == 1:
            return transition.state.astype(jnp.uint32), row
        return pair_entry(transition), row[transition.action]

    def inner_memory(self, memory: Averages) -> Any:
        return memory.inner

    def init(self, task: Task, key: Array) -> Averages:
        held = self._whole(inner := self.inner.init(task, key))
        return Averages(
            inner=inner,
            held=held,
            since=jnp.zeros(held.shape, jnp.uint32),
            total=RunningSum(total=jnp.zeros_like(held), lost=jnp.zeros_like(held)),
            counted=jnp.uint32(0),
            waiting=jnp.asarray(self.burn_in).astype(jnp.uint32),
        )

    def update(self, memory: Averages, transition: Transition, key: Array) -> Averages:
        inner, sums = self.inner.update(memory.inner, transition, key), memory.total
        entry, value = self._changed(inner, transition, memory.held.ndim)
        old, steps = read(memory.held, entry), memory.counted - read(memory.since, entry)
        own = RunningSum(total=read(sums.total, entry), lost=read(sums.lost, entry))
        own = own.add(jnp.where(old == -jnp.inf, 0, old) * steps.astype(old.dtype))
        return Averages(
            inner=inner,
            held=write(memory.held, entry, value),
            since=write(memory.since, entry, jnp.broadcast_to(memory.counted, old.shape)),
            total=RunningSum(
                total=write(sums.total, entry, own.total), lost=write(sums.lost, entry, own.lost)
            ),
            counted=jnp.where(memory.waiting > 0, 0, one_more(memory.counted)),
            waiting=jnp.maximum(memory.waiting, 1) - 1,
        )

    def table(self, memory: Averages) -> Array:
        mean = memory.weights
        return self.inner.values_of(mean) if isinstance(self.inner, LinearLearner) else mean
