"""Maxmin Q-learning."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import static
from jaxrl_tabular.core.wide_product import high_word
from jaxrl_tabular.learners.parts.tabular import Memory, OffPolicy
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task


class MaxminQLearning(OffPolicy):
    """Several tables, of which a die picks one to update (Lan et al., 2020). Q is their minimum.

    Q_i(s, a) += step_size * (r + discount * max_b Q(s', b) - Q_i(s, a))
    """

    estimators: int = static(default=2)
    ignores_final_state = True

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["estimators"] = checks.whole_number(
            "estimators", self.estimators, least=1, most=2**10
        )

    def first_table(self, task: Task) -> Array:
        return jnp.stack([super().first_table(task)] * self.estimators, axis=1)

    def estimate(self, memory: Memory, *index: Array) -> Array:
        return super().estimate(memory, *index).min(axis=-2)

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        chosen = high_word(jax.random.bits(key, dtype=jnp.uint32), jnp.uint32(self.estimators))
        row = self.estimators * transition.state + chosen.astype(jnp.int32)
        target = self.one_step_target(memory, transition)
        return self.moved(memory, self.entry(transition.replace(state=row)), target)
