"""n-step TD and SARSA."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.learners.parts.tabular import Changes, Memory, OnPolicy, Prediction, TableLearner
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task


class Window(Struct):
    """A ring of the steps that wait for their update."""

    entries: Array  # [n] uint32
    returns: Array  # [n], the discounted rewards since
    weights: Array  # [n], the discount since
    oldest: Array
    waiting: Array
    ratios: Array | None = None  # [n], the product of importance ratios since


class _NStep(TableLearner):
    n: int = static(default=4)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["n"] = checks.whole_number("n", self.n, least=1, most=2**24)

    def first_extra(self, task: Task, table: Array) -> Window:
        zeros, none = jnp.zeros(self.n, table.dtype), jnp.uint32(0)
        entries = jnp.zeros(self.n, jnp.uint32)
        return Window(entries=entries, returns=zeros, weights=zeros, oldest=none, waiting=none)

    def _wrapped(self, slot: Array) -> Array:
        return jnp.where(slot >= self.n, slot - self.n, slot)

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        window, following = memory.extra, self.next_value(memory, transition)
        slot, waiting = self._wrapped(window.oldest + window.waiting), window.waiting + 1
        newest = jnp.arange(self.n, dtype=jnp.uint32) == slot
        weights = jnp.where(newest, 1, window.weights)
        returns = jnp.where(newest, 0, window.returns) + weights * transition.reward
        weights *= transition.discount
        entries, ratios = window.entries.at[slot].set(self.entry(transition)), window.ratios
        if (ratio := memory.ratio(transition)) is not None:
            ratios = jnp.where(newest, 1, ratios) * ratio

        def settle(carry: Any, due: Any = None) -> Any:
            memory, oldest, waiting = carry
            target = following.after(returns[oldest], weights[oldest])
            ratio = None if ratios is None else ratios[oldest]
            memory = self.moved(memory, entries[oldest], target, due, ratio)
            step = jnp.asarray(True if due is None else due, jnp.uint32)
            return memory, self._wrapped(oldest + step), waiting - step

        # One update is due at most steps. The rest are due only when the episode ends.
        carry = settle((memory, window.oldest, waiting), transition.done | (waiting == self.n))
        memory, oldest, waiting = lax.while_loop(
            lambda carry: transition.done & (carry[2] > 0), settle, carry
        )
        window = Window(
            entries=entries,
            returns=returns,
            weights=weights,
            oldest=oldest,
            waiting=waiting,
            ratios=ratios,
        )
        return memory.replace(extra=window)

    def _changes(self, memory: Memory, transition: Transition, key: Array) -> Changes:
        return Changes(entries=memory.extra.entries)


class NStepTD(_NStep, Prediction):
    """V(s) moves toward the next `n` rewards and the V that follows them.

    From a `behaviour`, the step is multiplied by the importance ratios of those `n` actions.
    """

    def first_extra(self, task: Task, table: Array) -> Window:
        window = super().first_extra(task, table)
        return window if self.behaviour is None else window.replace(ratios=window.weights)


class NStepSarsa(_NStep, OnPolicy):
    """Q(s, a) moves toward the next `n` rewards and the Q of the pair that follows them."""
