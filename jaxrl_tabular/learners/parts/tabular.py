"""What the learners of one table share: prediction of V, and control with Q."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, lookup
from jaxrl_tabular.core.structs import Struct, optional
from jaxrl_tabular.learners.parts.clock import Clock
from jaxrl_tabular.learners.parts.estimates import Estimates, pair_entry
from jaxrl_tabular.learners.parts.exploration import EpsilonGreedy, Exploration, best_value
from jaxrl_tabular.learners.parts.likelihood import log_of_policy
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.schedules import scheduled
from jaxrl_tabular.learners.protocol import Learner, target_of
from jaxrl_tabular.model.alias import Categorical
from jaxrl_tabular.model.behaviour import acting, require_coverage, sampler
from jaxrl_tabular.model.policies import checked_policy
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.targets import PolicyValues, Target
from jaxrl_tabular.model.task import Task


class Memory(Struct):
    estimates: Estimates
    clock: Clock
    behaviour: Categorical | None  # [S], over the actions, if a given policy acts
    extra: Any  # The learner's own, such as traces or a model
    ratios: Array | None = None  # [S, A], of importance sampling

    def ratio(self, transition: Transition) -> Array | None:
        return (
            None
            if self.ratios is None
            else lookup(self.ratios, transition.state, transition.action)
        )


class Changes(NamedTuple):
    """What an update may have changed in the table, besides the entry of its own transition."""

    entries: Array | None = None  # Flat uint32 indices
    everything: bool | Array = False


class TableLearner(Learner):
    """Moves the entries of a table, which starts at `initial`, by `step_size` times an error."""

    step_size: Any = 0.1
    initial: Any = 0.0

    def __post_init__(self) -> None:
        vars(self)["step_size"] = scheduled(checks.fraction, "step_size", self.step_size)
        vars(self)["initial"] = checks.numeric_array("initial", self.initial).astype(float_type())

    def first_table(self, task: Task) -> Array:
        return task.q_table(self._initial_q())

    def _initial_q(self) -> Any:
        if not self.initial.shape:
            return self.initial
        # That is how a result shows a terminal state with no action.
        return jnp.where((self.initial == -np.inf).all(axis=1, keepdims=True), 0, self.initial)

    def check(self, task: Task) -> None:
        if isinstance(self.initial, np.ndarray) and not self.initial.ndim and self.initial == 0:
            return  # Quickly, since a sweep asks at every point.
        shape = tuple(target_of(self).table_axes(*task.legal.shape).values())
        if self.initial.shape not in ((), shape):
            raise ValueError(
                f"initial must be one number or a table of shape {shape}, not {self.initial.shape}"
            )
        if not checks.is_transformed(self.initial, task.legal):
            initial, used = np.asarray(self.initial), np.ones(shape, bool)
            if initial.ndim == 2:
                initial, used = np.asarray(self._initial_q()), np.asarray(task.legal)
            if (wrong := ~np.isfinite(initial) & used).any():
                place = list(checks.first_index(wrong)) if initial.shape else ""
                raise ValueError(f"initial{place} must be finite")

    def first_extra(self, task: Task, table: Array) -> Any:
        return None

    def init(self, task: Task, key: Array) -> Memory:
        table = self.first_table(task)
        return Memory(
            estimates=Estimates.of(table, self.step_size, task),
            clock=Clock.start(task, self),
            behaviour=None,
            extra=self.first_extra(task, table),
        )

    def update(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        return self.learn(memory, transition, key).replace(clock=memory.clock.tick(transition))

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        """`update` but for the clock. By default, one step of temporal difference."""
        entry, target = self.entry(transition), self.one_step_target(memory, transition)
        return self.moved(memory, entry, target, weight=memory.ratio(transition))

    def one_step_target(self, memory: Memory, transition: Transition) -> Return:
        return self.next_value(memory, transition).after(transition.reward, transition.discount)

    def moved(
        self,
        memory: Memory,
        entry: Array | None,
        target: Return,
        where: Any = None,
        weight: Any = None,
    ) -> Memory:
        estimates = memory.estimates.toward(
            entry, target, self.step_size, memory.clock, where, weight
        )
        return memory.replace(estimates=estimates)

    def entry(self, transition: Transition) -> Array:
        """The flat index of what the transition begins with."""
        return pair_entry(transition)

    def _changes(self, memory: Memory, transition: Transition, key: Array) -> Changes:
        """From the memory after an update, and that update's other arguments."""
        return Changes()

    def estimate(self, memory: Memory, *index: Array) -> Array:
        """Part of the table."""
        return lookup(memory.estimates.values, *index) if index else memory.estimates.values

    def table(self, memory: Memory) -> Array:
        return self.estimate(memory)

    @abstractmethod
    def next_value(self, memory: Memory, transition: Transition) -> Return:
        """What to bootstrap from."""


class OfGivenPolicy(TableLearner):
    """Learns about `policy`, which is [S] actions or [S, A] probabilities.

    That policy acts, unless a `behaviour` does.
    """

    policy: Any
    behaviour: Any = optional(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["policy"] = checked_policy(self.policy)
        if self.behaviour is not None:
            vars(self)["behaviour"] = checked_policy(self.behaviour)

    def check(self, task: Task) -> None:
        super().check(task)
        require_coverage(self.policy, self.behaviour, task)

    def init(self, task: Task, key: Array) -> Memory:
        behaviour, ratios = acting(self.policy, self.behaviour, task)
        return super().init(task, key).replace(behaviour=behaviour, ratios=ratios)

    def act(self, memory: Any, observation: Observation, key: Array) -> Array:
        return memory.behaviour.sample(key, observation.state.astype(jnp.uint32))

    def log_probabilities(self, memory: Memory, observation: Observation) -> Array:
        return log_of_policy(self.policy if self.behaviour is None else self.behaviour, observation)


class Prediction(OfGivenPolicy):
    """Learns V of `policy`: from a `behaviour`, by importance sampling."""

    def first_table(self, task: Task) -> Array:
        return jnp.full(task.num_states, self.initial, float_type())

    def entry(self, transition: Transition) -> Array:
        return transition.state.astype(jnp.uint32)

    def next_value(self, memory: Memory, transition: Transition) -> Return:
        return Return(value=self.estimate(memory, transition.next_state))

    def target(self) -> Target:
        return PolicyValues(policy=self.policy, behaviour=self.behaviour)


class Control(TableLearner):
    """Acts on Q through `exploration`."""

    exploration: Exploration = EpsilonGreedy()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.exploration, Exploration):
            raise TypeError(
                f"exploration must be a rule such as EpsilonGreedy(epsilon=0.1), "
                f"not {self.exploration!r}"
            )

    def init(self, task: Task, key: Array) -> Memory:
        clock = Clock.start(task, self, visits=self.exploration.needs_visits)
        return super().init(task, key).replace(clock=clock)

    def act(self, memory: Memory, observation: Observation, key: Array) -> Array:
        q = self.estimate(memory, observation.state)
        return self.exploration.at(memory.clock, observation.state).select(q, key)

    def log_probabilities(self, memory: Memory, observation: Observation) -> Array:
        q = self.estimate(memory, observation.state)
        return self.exploration.at(memory.clock, observation.state).log_probabilities(q)


class OffPolicy(Control):
    """Bootstraps from the best action. A `behaviour` policy acts in place of `exploration`."""

    behaviour: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.behaviour is not None:
            vars(self)["behaviour"] = checked_policy(self.behaviour)

    def check(self, task: Task) -> None:
        super().check(task)
        if self.behaviour is not None:
            task.checked_policy(self.behaviour)

    def init(self, task: Task, key: Array) -> Memory:
        given = None if self.behaviour is None else sampler(self.behaviour, task)
        return super().init(task, key).replace(behaviour=given)

    def act(self, memory: Memory, observation: Observation, key: Array) -> Array:
        if memory.behaviour is None:
            return super().act(memory, observation, key)
        return memory.behaviour.sample(key, observation.state.astype(jnp.uint32))

    def log_probabilities(self, memory: Memory, observation: Observation) -> Array:
        if self.behaviour is None:
            return super().log_probabilities(memory, observation)
        return log_of_policy(self.behaviour, observation)

    def next_value(self, memory: Memory, transition: Transition) -> Return:
        return Return(value=best_value(self.estimate(memory, transition.next_state)))


class OnPolicy(Control):
    """Bootstraps from the action that it takes next, or else from the mean over its choices."""

    needs_next_action: ClassVar[bool] = True

    def next_value(self, memory: Memory, transition: Transition) -> Return:
        state = transition.next_state
        q = self.estimate(memory, state)  # The row that choosing the action has loaded
        if self.needs_next_action:
            return Return(value=q[transition.next_action])
        return Return.expected(self.exploration.at(memory.clock, state).probabilities(q), q)

    def target(self) -> Target:
        return self.exploration.on_policy_target()
