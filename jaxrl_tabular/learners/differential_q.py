"""Q-learning for average reward."""

from typing import Any

from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import RunningSum
from jaxrl_tabular.learners.parts.estimates import read
from jaxrl_tabular.learners.parts.tabular import Memory, OffPolicy
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.targets import AverageRewardQ, Target
from jaxrl_tabular.model.task import Task


class DifferentialQLearning(OffPolicy):
    """Differential Q-learning (Wan, Naik and Sutton, 2021). The MDP's discount plays no part.

    error = r - gain + max_b Q(s', b) - Q(s, a)
    Q(s, a) += step_size * error
    gain += gain_rate * step_size * error
    """

    gain_rate: Any = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["gain_rate"] = checks.positive("gain_rate", self.gain_rate)

    def init(self, task: Task, key: Array) -> Memory:
        return super().init(task.replace(discount=1), key)

    def first_extra(self, task: Task, table: Array) -> RunningSum:
        return RunningSum.zero()

    def gain(self, memory: Memory) -> Array:
        """The estimate of the best reward per step."""
        return memory.extra.total

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        entry = self.entry(transition)
        target = self.next_value(memory, transition).after(transition.reward - self.gain(memory), 1)
        estimates, size = memory.estimates.counted(entry, self.step_size, memory.clock)
        change = size * estimates.error(target, read(estimates.values, entry), size)
        return memory.replace(
            estimates=estimates.shifted(entry, change, size),
            extra=memory.extra.add(self.gain_rate * change),
        )

    def target(self) -> Target:
        return AverageRewardQ()
