"""Speedy Q-learning."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.learners.parts.schedules import Harmonic
from jaxrl_tabular.learners.parts.tabular import Memory
from jaxrl_tabular.learners.synchronous_q import SynchronousQLearning
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task


class SpeedyQLearning(SynchronousQLearning):
    """Synchronous Q-learning with momentum (Azar et al., 2011). T is the sampled backup, and P the
    table of the step before.

        Q += step_size * (T P - Q) + (1 - step_size) * (T Q - T P)
    """

    step_size: Any = Harmonic(over="steps")

    def first_extra(self, task: Task, table: Array) -> Array:
        return table.max(axis=1)

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        estimates, size = memory.estimates, memory.clock.read(self.step_size)
        values, legal = estimates.values.max(axis=1), estimates.values != -jnp.inf
        error = estimates.error(self.one_step_target(memory, transition), estimates.values, size)
        momentum = transition.discount * (values - memory.extra)[transition.next_state]
        change = size * jnp.where(legal, error, 0) + (1 - 2 * size) * momentum
        return memory.replace(estimates=estimates.shifted(None, change, size, legal), extra=values)
