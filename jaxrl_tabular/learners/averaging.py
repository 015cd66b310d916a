"""Polyak-Ruppert averaging."""

from typing import Any, Self, TypeGuard

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import RunningSum, one_more
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.linear import LinearLearner
from jaxrl_tabular.learners.parts.estimates import read, write
from jaxrl_tabular.learners.parts.tabular import TableLearner
from jaxrl_tabular.learners.protocol import Learner, target_of
from jaxrl_tabular.learners.wrapper import Wrapper
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.targets import LinearValues
from jaxrl_tabular.model.task import Task

# A subclass that overrides only these changes the same entries as its base.
_METHODS_THAT_WRITE_NOTHING = {
    *("act", "check", "log_probabilities", "next_value", "one_step_target", "target")
}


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

    def holding(self, entry: Array | None, value: Array) -> Self:
        """The entry, or with None the whole table, has this value from the present step on."""
        old, steps = read(self.held, entry), self.counted - read(self.since, entry)
        total, lost = self.total.total, self.total.lost
        own = RunningSum(total=read(total, entry), lost=read(lost, entry))
        own = own.add(jnp.where(old == -jnp.inf, 0, old) * steps.astype(old.dtype))
        return self.replace(
            held=write(self.held, entry, value),
            since=write(self.since, entry, jnp.broadcast_to(self.counted, old.shape)),
            total=RunningSum(
                total=write(total, entry, own.total), lost=write(lost, entry, own.lost)
            ),
        )


def _knows_its_changes(learner: Learner) -> TypeGuard[TableLearner]:
    """A user's own method may write anywhere in the table."""
    classes = type(learner).__mro__
    ours = [x for x in classes if x.__module__.startswith(f"{__package__}.")]
    overridden = {
        name
        for cls in classes[: classes.index(Learner)]
        if cls not in ours
        for name in vars(cls)
        if not name.startswith("__") and any(callable(vars(x).get(name)) for x in ours)
    }
    return isinstance(learner, TableLearner) and overridden <= _METHODS_THAT_WRITE_NOTHING


class PolyakAveraging(Wrapper):
    """Acts and learns as `inner` does, but shows the mean of its tables since step `burn_in`.

    A step reads the entries that it may have changed, which for traces and for a learner of your
    own are all. Of a linear learner it reads the weights. The mean covers the first 2^32 - 1 steps.
    """

    burn_in: Any = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not checks.is_traced(self.burn_in):
            vars(self)["burn_in"] = checks.whole_number(
                "burn_in", self.burn_in, least=0, most=2**31 - 1
            )
        if not target_of(self.inner).has_error:
            raise TypeError(
                f"{type(self.inner).__name__} estimates no values that could be averaged"
            )
        if isinstance(target_of(self.inner), LinearValues) and not isinstance(
            self.inner, LinearLearner
        ):
            raise TypeError(
                "to average weights, put PolyakAveraging directly around a linear learner"
            )

    def _whole(self, memory: Any) -> Array:
        return memory.weights if isinstance(self.inner, LinearLearner) else self.inner.table(memory)

    def _followed(
        self, averages: Averages, inner: Any, transition: Transition, key: Array
    ) -> Averages:
        """`averages`, holding the table of the memory `inner`, which this transition has given."""
        learner = self.inner

        def hold_all(averages: Averages) -> Averages:
            return averages.holding(None, self._whole(inner))

        if not _knows_its_changes(learner):
            return hold_all(averages)
        changes = learner._changes(inner, transition, key)
        if changes.everything is True:
            return hold_all(averages)

        def hold(averages: Averages, entry: Array, state: Array, action: Array) -> Averages:
            row = learner.estimate(inner, state)
            return averages.holding(entry, row[action] if row.ndim else row)

        def hold_other(averages: Averages, entry: Array) -> tuple[Averages, None]:
            in_a_row = averages.held.size // len(averages.held)
            return hold(averages, entry, *divmod(entry, in_a_row)), None

        averages = hold(averages, learner.entry(transition), transition.state, transition.action)
        if changes.entries is not None:
            averages = lax.scan(hold_other, averages, changes.entries)[0]
        if changes.everything is False:
            return averages
        return lax.cond(changes.everything, hold_all, lambda same: same, averages)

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
        inner = self.inner.update(memory.inner, transition, key)
        return self._followed(memory.replace(inner=None), inner, transition, key).replace(
            inner=inner,
            counted=jnp.where(memory.waiting > 0, 0, one_more(memory.counted)),
            waiting=jnp.maximum(memory.waiting, 1) - 1,
        )

    def table(self, memory: Averages) -> Array:
        mean = memory.weights
        return self.inner.values_of(mean) if isinstance(self.inner, LinearLearner) else mean
