"""TD(0) prediction."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular import checks
from jaxrl_tabular.alias import Categorical
from jaxrl_tabular.learners.one_step import td_update
from jaxrl_tabular.learners.protocol import Learner, PolicyValues, Target, Task
from jaxrl_tabular.numerics import float_type
from jaxrl_tabular.policies import action_probabilities, checked_policy
from jaxrl_tabular.sampler import Observation, Transition
from jaxrl_tabular.structs import Struct


class TDMemory(Struct):
    values: Array  # [S]
    behaviour: Categorical  # [S], over the actions


class TD(Learner):
    """TD(0) (Sutton, 1988) for `policy`, which is [S] actions or [S, A] probabilities.

    V(s) += step_size * (r + discount * V(s') - V(s))
    """

    policy: Any
    step_size: Any = 0.1

    def __post_init__(self) -> None:
        vars(self)["policy"] = checked_policy(self.policy)
        vars(self)["step_size"] = checks.fraction("step_size", self.step_size)

    def init(self, task: Task, key: Array) -> TDMemory:
        return TDMemory(
            values=jnp.zeros(task.num_states, float_type()),
            behaviour=Categorical.of(action_probabilities(self.policy, task.num_actions)),
        )

    def act(self, memory: TDMemory, observation: Observation, key: Array) -> Array:
        return memory.behaviour.sample(key, observation.state)

    def update(self, memory: TDMemory, transition: Transition, key: Array) -> TDMemory:
        values, state = memory.values, transition.state
        moved = td_update(values[state], values[transition.next_state], transition, self.step_size)
        return memory.replace(values=values.at[state].set(moved))

    def table(self, memory: TDMemory) -> Array:
        return memory.values

    def target(self) -> Target:
        return PolicyValues(policy=self.policy)
