"""What the learners for a finite horizon share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import static
from jaxrl_tabular.learners.parts.exploration import best_actions, pick_evenly
from jaxrl_tabular.learners.parts.likelihood import log_evenly
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.sampler import Observation
from jaxrl_tabular.model.targets import HorizonPolicy, Target
from jaxrl_tabular.model.task import Task


def require_reward_range(learner: Learner, task: Task) -> None:
    if task.is_known and not np.isfinite(task.reward_range).all():
        raise ValueError(
            f"{type(learner).__name__} must know the range of the rewards, and so needs a model"
        )


class WithinHorizon(Learner):
    """Its episodes last `horizon` steps, unless they terminate sooner."""

    horizon: int = static()

    def __post_init__(self) -> None:
        vars(self)["horizon"] = checks.whole_number(
            "horizon", self.horizon, least=1, most=2**31 - 1
        )

    def check(self, task: Task) -> None:
        require_reward_range(self, task)

    def greedy_actions(self, memory: Any, observation: Observation) -> Array:
        return best_actions(self.table(memory)[observation.time, observation.state])

    def act(self, memory: Any, observation: Observation, key: Array) -> Array:
        word = jax.random.bits(key, dtype=jnp.uint32)
        return pick_evenly(self.greedy_actions(memory, observation), word)

    def log_probabilities(self, memory: Any, observation: Observation) -> Array:
        return log_evenly(self.greedy_actions(memory, observation), float_type())

    def target(self) -> Target:
        return HorizonPolicy(horizon=self.horizon)
