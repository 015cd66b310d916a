"""Q-learning from a generative model."""

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.schedules import counts_used
from jaxrl_tabular.learners.parts.tabular import Changes, Memory, TableLearner
from jaxrl_tabular.learners.protocol import SynchronousLearner
from jaxrl_tabular.model.sampler import Transition


class SynchronousQLearning(SynchronousLearner, TableLearner):
    """At each step, every legal pair gets Q-learning's update from the same old table."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if "episodes" in counts_used(self.step_size):
            raise ValueError("synchronous learning has no episodes; let step_size run over steps")
        if "visits" in counts_used(self.step_size):  # Each step visits every pair.
            vars(self)["step_size"] = self.step_size.replace(over="steps")

    def next_value(self, memory: Memory, transition: Transition) -> Return:
        return Return(value=memory.estimates.values.max(axis=1)[transition.next_state])

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        target = self.one_step_target(memory, transition)
        return self.moved(memory, None, target, where=memory.estimates.values != -jnp.inf)

    def _changes(self, memory: Memory, transition: Transition, key: Array) -> Changes:
        return Changes(everything=True)
