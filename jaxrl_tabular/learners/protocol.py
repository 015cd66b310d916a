"""What a learner is. The built-in ones use nothing else."""

import functools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.parts.likelihood import NoProbabilities, is_overridden_after
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.targets import NO_TABLE, NoTarget, OptimalQ, Target
from jaxrl_tabular.model.task import Task

FORWARD_THE_FLAGS = "a learner that wraps it should subclass jt.Wrapper, which forwards its flags"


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

    is_synchronous: ClassVar[bool] = False
    """Set by `SynchronousLearner`."""

    exploration_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that steer exploration by way of the table, as a bonus in the target does.

    `train` refuses a derivative by them, as it does by those that `act` reads.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.ignores_final_state = vars(cls).get("ignores_final_state", False)
        if is_overridden_after(cls, "act", "log_probabilities"):  # They would be another act's.
            cls.log_probabilities = Learner.log_probabilities  # type: ignore[method-assign]

    if not TYPE_CHECKING:  # Or a type checker would accept any attribute.

        def __getattribute__(self, name: str) -> Any:
            """Any learner may call another's `update`, so the check goes with the method.

            The class keeps the user's own function, which `%autoreload` edits in place.
            """
            found = object.__getattribute__(self, name)
            return functools.partial(_checked_update, self, found) if name == "update" else found

    @abstractmethod
    def init(self, task: Task, key: Array) -> Any:
        """The memory before the first step."""

    @abstractmethod
    def act(self, memory: Any, observation: Observation, key: Array) -> Array:
        """A legal action."""

    @abstractmethod
    def update(self, memory: Any, transition: Transition, key: Array) -> Any:
        """The memory after one more transition."""

    def log_probabilities(self, memory: Any, observation: Observation) -> Array:
        """The logs of the [A] chances of `act`, from which `replay` gives a likelihood.

        It is optional. A subclass that overrides `act` does not inherit it.
        """
        raise NoProbabilities(
            f"{type(self).__name__} does not define log_probabilities(memory, observation) "
            "beside its act"
        )

    def table(self, memory: Any) -> Array:
        """The estimate in the memory, in the form that the target asks for: by default Q."""
        return memory

    def target(self) -> Target | None:
        """What the table estimates. With None it is not scored, and may have any shape."""
        return OptimalQ()

    def check(self, task: Task) -> None:
        """Raise if the fields do not suit the task. Either may be traced."""

    def _symptom(self, memory: Any) -> Array:
        """A table that is finite just if `table` is, for a learner that can give one sooner."""
        return table_in(self, memory)

    def _fitted(self, task: Task | None) -> Self:
        """The same learner, with no memory that this task cannot use. None stands for any task."""
        return self


def target_of(learner: Any) -> Target:
    return NoTarget() if (target := learner.target()) is None else target


def table_in(learner: Learner, memory: Any) -> Any:
    """A learner with no target need have no table, and one that it has may hold integers."""
    table = learner.table(memory)
    if learner.target() is not None:
        return table
    if not isinstance(table, Array) or not jnp.issubdtype(table.dtype, jnp.number):
        return jnp.zeros(NO_TABLE)
    return table if jnp.issubdtype(table.dtype, jnp.floating) else table.astype(float)


def _checked_update(learner: Learner, update: Any, *arguments: Any, **keywords: Any) -> Any:
    name = type(learner).__name__
    for transition in (x for x in (*arguments, *keywords.values()) if isinstance(x, Transition)):
        if learner.needs_next_action and transition.next_action is None:
            raise TypeError(f"{name} needs the next action, and got none; {FORWARD_THE_FLAGS}")
        if learner.is_synchronous and jnp.ndim(transition.state) == 0:
            raise TypeError(
                f"{name} needs an outcome of every pair, and got one; {FORWARD_THE_FLAGS}"
            )
    return update(*arguments, **keywords)


class SynchronousLearner(Learner):
    """A learner with a generative model. A step gives it one outcome of every state and action.

    Each field of its transitions has [S, A] in front. An illegal action terminates and pays 0.
    """

    is_synchronous: ClassVar[bool] = True

    def act(self, memory: Any, observation: Observation, key: Array) -> Array:
        return jnp.argmax(observation.legal)
