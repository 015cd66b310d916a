"""Dyna-Q."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import bitcast_to_float, bitcast_to_int, float_type, one_more
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.core.wide_product import high_word
from jaxrl_tabular.learners.parts.estimates import write
from jaxrl_tabular.learners.parts.exploration import best_value
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.tabular import Changes, Memory, OffPolicy
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task


class SampleModel(Struct):
    """The outcomes seen so far, with a row for each pair in the order of first visits.

    Planning is bound by its reads, so each outcome holds its pair too, in the same word if it fits.
    """

    rows: Array  # [] uint32, in use
    row_of: Array  # [S * A] uint32, counting from 1; 0 for a pair not yet seen
    outcomes: Array  # [S * A, K, 2 or 3]: the reward, the destination, and the pair
    seen: Array | None  # [S * A, K or 4] uint32: the visits that gave outcome k or an earlier one
    discount: Array
    destination_bits: int = static()
    averages: bool = static()  # Noisy rewards do not tell outcomes apart, so their mean is kept.

    @classmethod
    def empty(cls, task: Task) -> Self:
        if not task.max_outcomes:
            raise ValueError(
                "DynaQ must know a pair's most outcomes; give from_simulator max_outcomes"
            )
        pairs, slots, bits = task.legal.size, task.max_outcomes, task.num_states.bit_length() + 1
        return cls(
            rows=jnp.uint32(0),
            row_of=jnp.zeros(pairs, jnp.uint32),
            outcomes=jnp.zeros((pairs, slots, 2 if pairs << bits < 2**29 else 3), float_type()),
            seen=jnp.zeros((pairs, slots + (slots == 3)), jnp.uint32)
            if slots > 1 or task.has_noise
            else None,
            discount=task.discount,
            destination_bits=bits,
            averages=task.has_noise,
        )

    @property
    def _packed(self) -> bool:
        return self.outcomes.shape[2] == 2

    def record(self, pair: Array, transition: Transition) -> Self:
        new = self.row_of[pair] == 0
        row = jnp.where(new, self.rows, self.row_of[pair] - 1)
        reward, seen, slot = transition.reward, self.seen, jnp.uint32(0)
        destination = (2 * transition.next_state + transition.terminated).astype(jnp.uint32)
        words = (
            [pair << self.destination_bits | destination] if self._packed else [destination, pair]
        )
        outcome = jnp.stack([reward, *(bitcast_to_float(word, reward) for word in words)])
        if seen is not None:
            known, counts = self.outcomes[row], seen[row]
            fits = (known[:, 1] == 0) | (known == outcome[None])[:, self.averages * 1 :].all(axis=1)
            slots = jnp.arange(len(counts), dtype=jnp.uint32)
            slot = jnp.where(fits, slots[: len(fits)], len(fits) - 1).min()
            if self.averages:
                earlier = counts[slot] - jnp.where(slot > 0, counts[jnp.maximum(slot, 1) - 1], 0)
                old = known[slot, 0]
                outcome = outcome.at[0].set(old + (reward - old) / (earlier.astype(old.dtype) + 1))
            seen = seen.at[row].set(jnp.where(slots >= slot, one_more(counts), counts), mode="clip")
        return self.replace(
            rows=self.rows + new,
            row_of=write(self.row_of, pair, row + 1),
            outcomes=self.outcomes.at[row, slot].set(outcome, mode="clip"),
            seen=seen,
        )

    def sample(self, word: Array) -> tuple[Array, Array, Array, Array]:
        """A pair, and its reward, discount and next state."""
        # What choosing the row left of the word chooses the outcome.
        return self.outcome(high_word(word, self.rows), word * self.rows)

    def outcome(self, row: Array, word: Array) -> tuple[Array, Array, Array, Array]:
        slot = jnp.uint32(0)
        if self.seen is not None:
            counts = self.seen[row]
            slot = (counts <= high_word(word, counts[-1])).sum(dtype=jnp.uint32)
        reward, *words = self.outcomes[row, slot]
        first, last = (bitcast_to_int(words[i]).astype(jnp.uint32) for i in (0, -1))
        destination, bits = first & (1 << self.destination_bits) - 1, self.destination_bits
        discount = jnp.where(destination & 1 == 1, 0, self.discount)
        return last >> bits if self._packed else last, reward, discount, destination >> 1


class DynaQ(OffPolicy):
    """Q-learning, and `planning_steps` more updates from a learned model (Sutton, 1990).

    Each draws a pair evenly from those seen, and an outcome in proportion to how often that pair
    gave it. So it is right on stochastic MDPs, and the textbook's on deterministic ones.
    """

    planning_steps: int = static(default=5)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["planning_steps"] = checks.whole_number(
            "planning_steps", self.planning_steps, least=0, most=2**31 - 1
        )

    def first_extra(self, task: Task, table: Array) -> Any:
        return SampleModel.empty(task)

    def recorded(self, model: Any, transition: Transition) -> Any:
        return model.record(self.entry(transition), transition)

    def imagined(self, memory: Memory, model: Any, word: Array) -> tuple[Array, ...]:
        """As `SampleModel.sample`."""
        return model.sample(word)

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        model = self.recorded(memory.extra, transition)

        def plan(memory: Memory, word: Array) -> tuple[Memory, None]:
            pair, reward, discount, state = self.imagined(memory, model, word)
            following = Return(value=best_value(self.estimate(memory, state)))
            return self.moved(memory, pair, following.after(reward, discount)), None

        memory = super().learn(memory.replace(extra=None), transition, key)
        if self.planning_steps:
            memory = lax.scan(plan, memory, self._words(key))[0]
        return memory.replace(extra=model)

    def _words(self, key: Array) -> Array:
        return jax.random.bits(key, (self.planning_steps,), jnp.uint32)

    def _changes(self, memory: Memory, transition: Transition, key: Array) -> Changes:
        def planned(word: Array) -> Array:
            return self.imagined(memory, memory.extra, word)[0]

        if not self.planning_steps:
            return Changes()
        return Changes(entries=lax.map(planned, self._words(key)))
