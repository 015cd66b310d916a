"""What the one-step temporal-difference learners share."""

from typing import Any

from jax import Array

from jaxrl_tabular import checks
from jaxrl_tabular.learners.exploration import EpsilonGreedy, Exploration
from jaxrl_tabular.learners.protocol import Learner, Task
from jaxrl_tabular.sampler import Observation, Transition


def td_update(estimate: Array, next_value: Array, transition: Transition, step_size: Any) -> Array:
    error = transition.reward + transition.discount * next_value - estimate
    return estimate + step_size * error


class TableControl(Learner):
    """A learner whose memory is one Q table, from zero, and which acts on it."""

    step_size: Any = 0.1
    exploration: Exploration = EpsilonGreedy()

    def __post_init__(self) -> None:
        vars(self)["step_size"] = checks.fraction("step_size", self.step_size)
        if not isinstance(self.exploration, Exploration):
            raise TypeError(
                f"exploration must be a rule such as EpsilonGreedy(epsilon=0.1), "
                f"not {self.exploration!r}"
            )

    def init(self, task: Task, key: Array) -> Array:
        return task.q_table()

    def act(self, memory: Array, observation: Observation, key: Array) -> Array:
        return self.exploration.select(memory[observation.state], key)
