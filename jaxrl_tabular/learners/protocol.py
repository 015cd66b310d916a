"""What a learner is. The built-in ones use nothing else."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.numerics import float_type
from jaxrl_tabular.sampler import Observation, Transition
from jaxrl_tabular.structs import Struct


class Task(Struct):
    """What a learner knows of the MDP before its first step."""

    legal: Array  # [S, A]
    discount: Array
    time_limit: Array | None

    @property
    def num_states(self) -> int:
        return self.legal.shape[0]

    @property
    def num_actions(self) -> int:
        return self.legal.shape[1]

    def q_table(self, value: Any = 0.0) -> Array:
        """An [S, A] table of floats that holds `value`, and -inf for illegal actions."""
        return jnp.where(self.legal, jnp.asarray(value, float_type()), -jnp.inf)


class Target(Struct):
    """The table that a learner should reach, which its errors are measured against."""

    name: ClassVar[str]


class OptimalQ(Target):
    """Q*."""

    name: ClassVar[str] = "optimal Q"


class EpsilonGreedyQ(Target):
    """Q of the best policy that takes a uniformly random legal action with chance `epsilon`."""

    name: ClassVar[str] = "best epsilon-greedy Q"
    epsilon: Any


class PolicyValues(Target):
    """V of `policy`, which is [S] actions or [S, A] probabilities."""

    name: ClassVar[str] = "V of the policy"
    policy: Any


class Learner(Struct, ABC):
    """A learning rule. Its fields are hyperparameters; all that it learns is in its memory.

    The memory is any pytree of arrays whose shapes and types never change: a table, or tables,
    traces, counts and buffers. The methods are pure JAX functions with no batch axis.
    """

    needs_next_action: ClassVar[bool] = False
    """If set, the next action is chosen before `update`, shown to it, and then executed."""

    @abstractmethod
    def init(self, task: Task, key: Array) -> Any:
        """The memory before the first step."""

    @abstractmethod
    def act(self, memory: Any, observation: Observation, key: Array) -> Array:
        """A legal action."""

    @abstractmethod
    def update(self, memory: Any, transition: Transition, key: Array) -> Any:
        """The memory after one more transition."""

    def table(self, memory: Any) -> Array:
        """The estimate in the memory: Q as [S, A], or V as [S] for a `PolicyValues` target."""
        return memory

    def target(self) -> Target:
        return OptimalQ()
