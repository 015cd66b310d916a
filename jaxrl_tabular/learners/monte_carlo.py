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
        """The episode, and for each entry how often it occurs there."""
        visits = jnp.zeros(table.size, jnp.uint32) if self.first_visit else None
        return Episode.empty(self.buffer_size, jnp.uint32(0), task.discount), visits

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        episode, visits = memory.extra
        episode, due = episode.extended(self.entry(transition), transition)

        def count(position: Array, visits: Array) -> Array:
            return visits.at[episode.notes[position]].add(1)

        def visit(carry: Any, entry: Array, total: Array) -> Any:
            memory, visits = carry
            if visits is None:
                return self.moved(memory, entry, total), None
            earlier = visits[entry] - 1
            return self.moved(memory, entry, total, earlier == 0), visits.at[entry].set(earlier)

        def finish(memory: Memory, visits: Array | None) -> Any:
            if visits is not None:
                visits = lax.fori_loop(jnp.uint32(0), episode.length, count, visits)
            following = self.next_value(memory, transition)
            return episode.backward(visit, (memory, visits), transition, following)

        memory, visits = lax.cond(
            due, finish, lambda *same: same, memory.replace(extra=None), visits
        )
        return memory.replace(extra=(episode.emptied(due), visits))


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
