"""Double Q-learning."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.learners.parts.exploration import best_actions, evenly
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.tabular import Memory, OffPolicy
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task


class DoubleQLearning(OffPolicy):
    """Two tables, of which a coin picks one to update (van Hasselt, 2010). Q is their mean.

        Q1(s, a) += step_size * (r + discount * Q2(s', argmax_b Q1(s', b)) - Q1(s, a))

    Where actions tie in Q1, their values in Q2 are averaged.
    """

    ignores_final_state = True

    def first_table(self, task: Task) -> Array:
        return jnp.stack([super().first_table(task)] * 2, axis=1)

    def estimate(self, memory: Memory, *index: Array) -> Array:
        both = super().estimate(memory, *index)
        return (both[..., 0, :] + both[..., 1, :]) / 2

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        second = jax.random.bits(key, dtype=jnp.uint32) >> 31 == 1
        both = super().estimate(memory, transition.next_state)
        own, other = jnp.where(second, both[1], both[0]), jnp.where(second, both[0], both[1])
        following = Return.expected(evenly(best_actions(own), own.dtype), other)
        entry = self.entry(transition.replace(state=2 * transition.state + second))
        return self.moved(memory, entry, following.after(transition.reward, transition.discount))
