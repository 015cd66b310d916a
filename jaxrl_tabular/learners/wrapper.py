"""A base for learners that are built around another."""

import copy
from typing import Any, Self

from jax import Array

from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.targets import Target
from jaxrl_tabular.model.task import Task


class Wrapper(Learner):
    """Does just what `inner` does, with its flags, target and checks. Override what should differ.

    If your memory holds more than the inner learner's, override `init`, `update` and
    `inner_memory`. `ignores_final_state` is not forwarded, since a wrapper may read that state.
    """

    inner: Learner

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Learner):
            raise TypeError(f"inner must be a learner such as QLearning(), not {self.inner!r:.60}")

    @property
    def needs_next_action(self) -> bool:  # type: ignore[override]
        return self.inner.needs_next_action

    @property
    def exploring_starts(self) -> bool:  # type: ignore[override]
        return self.inner.exploring_starts

    @property
    def is_synchronous(self) -> bool:  # type: ignore[override]
        return self.inner.is_synchronous

    def inner_memory(self, memory: Any) -> Any:
        """The inner learner's part of the memory: by default all of it."""
        return memory

    def init(self, task: Task, key: Array) -> Any:
        return self.inner.init(task, key)

    def act(self, memory: Any, observation: Observation, key: Array) -> Array:
        return self.inner.act(self.inner_memory(memory), observation, key)

    def log_probabilities(self, memory: Any, observation: Observation) -> Array:
        return self.inner.log_probabilities(self.inner_memory(memory), observation)

    def update(self, memory: Any, transition: Transition, key: Array) -> Any:
        return self.inner.update(memory, transition, key)

    def table(self, memory: Any) -> Array:
        return self.inner.table(self.inner_memory(memory))

    def target(self) -> Target | None:
        return self.inner.target()

    def check(self, task: Task) -> None:
        self.inner.check(task)

    def _fitted(self, task: Task | None) -> Self:
        fitted = copy.copy(self)
        vars(fitted)["inner"] = self.inner._fitted(task)
        return fitted
