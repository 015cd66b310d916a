"""Dyna-Q+."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.core.wide_product import high_word
from jaxrl_tabular.learners.dyna_q import DynaQ, SampleModel
from jaxrl_tabular.learners.parts.estimates import read, write
from jaxrl_tabular.learners.parts.exploration import pick
from jaxrl_tabular.learners.parts.tabular import Memory
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task


class AgeingModel(Struct):
    outcomes: SampleModel
    now: Array  # uint32 steps, which wrap around
    last_tried: Array  # [S * A]
    is_visited: Array  # [S]
    visited: Array  # The first `count` are the states, in the order of first visits.
    count: Array


class DynaQPlus(DynaQ):
    """Dyna-Q for a world that changes (Sutton, 1990).

    A planned reward gains `bonus` * sqrt(t), where the pair was last tried t steps ago.
    Planning draws a visited state and then any legal action. One that was never tried is taken to
    stay where it is and pay 0.
    """

    bonus: Any = 1e-3
    exploration_fields = ("bonus",)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["bonus"] = checks.not_negative("bonus", self.bonus)

    def first_extra(self, task: Task, table: Array) -> AgeingModel:
        return AgeingModel(
            outcomes=SampleModel.empty(task),
            now=jnp.uint32(0),
            last_tried=jnp.zeros(table.size, jnp.uint32),
            is_visited=jnp.zeros(task.num_states, bool),
            visited=jnp.zeros(task.num_states + 1, jnp.uint32),
            count=jnp.uint32(0),
        )

    def recorded(self, model: AgeingModel, transition: Transition) -> AgeingModel:
        pair, state = self.entry(transition), transition.state.astype(jnp.uint32)
        return AgeingModel(
            outcomes=model.outcomes.record(pair, transition),
            now=model.now + 1,
            last_tried=write(model.last_tried, pair, model.now + 1),
            is_visited=write(model.is_visited, state, True),
            visited=write(model.visited, model.count, state),
            count=model.count + ~read(model.is_visited, state),
        )

    def imagined(self, memory: Memory, model: AgeingModel, word: Array) -> tuple[Array, ...]:
        # Each choice leaves the rest of the word to the next.
        state, word = read(model.visited, high_word(word, model.count)), word * model.count
        legal = self.estimate(memory, state) != -jnp.inf
        pair = state * len(legal) + pick(legal, word).astype(jnp.uint32)
        row, word = read(model.outcomes.row_of, pair), word * legal.sum(dtype=jnp.uint32)
        _, reward, discount, reached = model.outcomes.outcome(jnp.maximum(row, 1) - 1, word)
        age = (model.now - read(model.last_tried, pair)).astype(reward.dtype)
        return (
            pair,
            jnp.where(row > 0, reward, 0) + self.bonus * jnp.sqrt(age),
            jnp.where(row > 0, discount, model.outcomes.discount),
            jnp.where(row > 0, reached, state),
        )
