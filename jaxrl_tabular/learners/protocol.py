"""What a learner is. The built-in ones use nothing else."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.learners.targets import OptimalQ, Target
from jaxrl_tabular.learners.task import Task
from jaxrl_tabular.sampler import Observation, Transition
from jaxrl_tabular.structs import Struct


class Learner(Struct, ABC):
    """A learning rule. Its fields are hyperparameters; all that it learns is in its memory.

    The memory is any pytree of arrays whose shapes and types never change: a table, or tables,
    traces, counts and buffers. The methods are pure JAX functions with no batch axis.
    """

    needs_next_action: ClassVar[bool] = False
    """If set, the next action is chosen before `update`, shown to it, and then executed."""

    exploring_starts = False
    """If set, each episode starts in a uniformly random state."""

    ignores_final_state: ClassVar[bool] = False
    """If set, an episode that terminates may show the next one's start as its next state.

    That saves reading a row of the table at every step. A subclass does not inherit the promise.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.ignores_final_state = vars(cls).get("ignores_final_state", False)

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
        """The estimate in the memory, in the form that the target asks for: by default Q."""
        return memory

    def target(self) -> Target:
        return OptimalQ()

    def check(self, task: Task) -> None:
        """Raise if the fields do not suit the task. Either may be traced."""


class SynchronousLearner(Learner):
    """A learner with a generative model. A step gives it one outcome of every state and action.

    Each field of its transitions has [S, A] in front. An illegal action terminates and pays 0.
    """

    def act(self, memory: Any, observation: Observation, key: Array) -> Array:
        return jnp.argmax(observation.legal)
