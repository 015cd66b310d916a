"""Monte Carlo prediction and control."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular import checks
from jaxrl_tabular.learners.episode import Episode
from jaxrl_tabular.learners.exploration import pick_evenly
from jaxrl_tabular.learners.tabular import Memory, OnPolicy, Prediction, TableLearner
from jaxrl_tabular.learners.task import Task
from jaxrl_tabular.sampler import Observation, Transition
from jaxrl_tabular.structs import static


class _MonteCarlo(TableLearner):
    first_visit: bool = static(default=True)
    exploring_starts: bool = static(default=False)
    buffer_size: int = static(default=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("first_visit", "exploring_starts"):
            vars(self)[name] = checks.flag(name, getattr(self, name))
        size = checks.whole_number("buffer_size", self.buffer_size, least=1, most=2**31 - 1)
        vars(self)["buffer_size"] = size

    def first_extra(self, task: Task, table: Array) -> Any:
        """The episode; for first visits also its number, and the last one that saw each entry."""
        marks = (jnp.uint32(1), jnp.zeros(table.size, jnp.uint32)) if self.first_visit else None
        return Episode.empty(self.buffer_size, task.discount), marks

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        (episode, marks), entry = memory.extra, self.entry(transition)
        repeated = False if marks is None else marks[1][entry] == marks[0]
        episode, due = episode.extended(transition, 2 * entry + repeated)
        if marks is not None:
            marks = marks[0] + due, marks[1].at[entry].set(marks[0])

        def visit(memory: Memory, total: Array, note: Array) -> Memory:
            return self.moved(memory, note >> 1, total, note & 1 == 0)

        def finish(memory: Memory) -> Memory:
            unseen = lax.cond(
                transition.terminated,
                lambda: jnp.zeros_like(transition.reward),
                lambda: transition.discount * self.next_value(memory, transition),
            )
            return episode.backward(visit, memory, unseen)

        memory = lax.cond(due, finish, lambda same: same, memory.replace(extra=None))
        return memory.replace(extra=(episode.emptied(due), marks))


class MonteCarloPrediction(_MonteCarlo, Prediction):
    """When an episode ends, V of each of its states moves toward the return that followed.

    Only the first visit counts, unless `first_visit` is false. `step_size=Harmonic()` gives sample
    averages. An episode that a time limit or a full buffer cuts is not complete: its returns are
    finished with the estimate of the state reached.
    """


class MonteCarloControl(_MonteCarlo, OnPolicy):
    """On-policy control, which learns Q as `MonteCarloPrediction` learns V.

    With `exploring_starts`, an episode's first state and action are uniformly random.
    """

    needs_next_action: ClassVar[bool] = False

    def act(self, memory: Memory, observation: Observation, key: Array) -> Array:
        usual = super().act(memory, observation, key)
        if not self.exploring_starts:
            return usual
        return jnp.where(observation.time == 0, pick_evenly(observation.legal, key), usual)
