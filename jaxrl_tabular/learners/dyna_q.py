"""Dyna-Q."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular import checks
from jaxrl_tabular.learners.tabular import Memory, OffPolicy
from jaxrl_tabular.learners.task import Task
from jaxrl_tabular.numerics import disguise, float_type, one_more, reveal
from jaxrl_tabular.sampler import Transition
from jaxrl_tabular.structs import Struct, static
from jaxrl_tabular.wide_product import high_word


class SampleModel(Struct):
    """The outcomes seen so far, with a row for each pair in the order of first visits."""

    rows: Array  # [] uint32, in use
    row_of: Array  # [S * A] uint32, counting from 1; 0 for a pair not yet seen
    pairs: Array  # [S * A] uint32
    outcomes: Array  # [S * A, K, 2]: the destination and the reward
    seen: Array | None  # [S * A, K] uint32: the visits that gave outcome k or an earlier one
    discount: Array

    @classmethod
    def empty(cls, task: Task) -> Self:
        shape = task.legal.size, task.max_outcomes
        return cls(
            rows=jnp.uint32(0),
            row_of=jnp.zeros(shape[0], jnp.uint32),
            pairs=jnp.zeros(shape[0], jnp.uint32),
            outcomes=jnp.zeros((*shape, 2), float_type()),
            seen=jnp.zeros(shape, jnp.uint32) if task.max_outcomes > 1 else None,
            discount=task.discount,
        )

    def record(self, pair: Array, transition: Transition) -> Self:
        new = self.row_of[pair] == 0
        row = jnp.where(new, self.rows, self.row_of[pair] - 1)
        reward, seen, slot = transition.reward, self.seen, jnp.uint32(0)
        destination = disguise(2 * transition.next_state + transition.terminated, reward)
        if seen is not None:
            known, slots = self.outcomes[row], jnp.arange(seen.shape[1], dtype=jnp.uint32)
            fits = (known[:, 0] == 0) | ((known[:, 0] == destination) & (known[:, 1] == reward))
            slot = jnp.where(fits, slots, slots[-1]).min()
            counts = seen[row]
            seen = seen.at[row].set(jnp.where(slots >= slot, one_more(counts), counts))
        return self.replace(
            rows=self.rows + new,
            row_of=self.row_of.at[pair].set(row + 1),
            pairs=self.pairs.at[row].set(pair),
            outcomes=self.outcomes.at[row, slot].set(jnp.stack([destination, reward])),
            seen=seen,
        )

    def sample(self, word: Array) -> tuple[Array, Array, Array, Array]:
        """A pair, and its reward, discount and next state."""
        row, slot = high_word(word, self.rows), jnp.uint32(0)
        if self.seen is not None:
            counts = self.seen[row]  # What choosing the row left of the word chooses the outcome.
            slot = (counts <= high_word(word * self.rows, counts[-1])).sum(dtype=jnp.uint32)
        destination, reward = self.outcomes[row, slot]
        destination = reveal(destination)
        discount = jnp.where(destination & 1 == 1, 0, self.discount)
        return self.pairs[row], reward, discount, (destination >> 1).astype(jnp.uint32)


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

    def first_extra(self, task: Task, table: Array) -> SampleModel:
        return SampleModel.empty(task)

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        model = memory.extra.record(self.entry(transition), transition)

        def plan(memory: Memory, word: Array) -> tuple[Memory, None]:
            pair, reward, discount, state = model.sample(word)
            target = reward + discount * self.estimate(memory, state).max()
            return self.moved(memory, pair, target), None

        memory = super().learn(memory.replace(extra=None), transition, key)
        if self.planning_steps:
            words = jax.random.bits(key, (self.planning_steps,), jnp.uint32)
            memory = lax.scan(plan, memory, words)[0]
        return memory.replace(extra=model)
