"""The counts that schedules run over."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.numerics import Counter, float_type, one_more, pairwise_sum
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.parts.schedules import counts_used, is_schedule
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task


class Clock(Struct):
    """The steps, episodes and visits so far. Those that nothing needs are None."""

    steps: Counter | None
    episodes: Counter | None
    visits: Array | None  # [S, A] uint32

    @classmethod
    def start(cls, task: Task, *settings: Any, visits: bool = False) -> Self:
        """A clock for the schedules in `settings`. It counts visits only if asked to."""
        used = counts_used(settings)
        return cls(
            steps=Counter.zero() if "steps" in used else None,
            episodes=Counter.zero() if "episodes" in used else None,
            visits=jnp.zeros(task.legal.shape, jnp.uint32) if visits else None,
        )

    def tick(self, transition: Transition) -> Self:
        pair, visits = (transition.state, transition.action), self.visits
        return self.replace(
            steps=self.steps and self.steps.add(1),
            episodes=self.episodes and self.episodes.add(transition.done),
            visits=None if visits is None else visits.at[pair].set(one_more(visits[pair])),
        )

    def read(self, number: Any, visits: Callable[[], Array] | None = None) -> Any:
        """A constant, or its schedule's value now. `visits` gives that count, if it is needed."""
        if not is_schedule(number):
            return number
        if number.over != "visits":
            return number(getattr(self, number.over).to_float())
        if visits is None:
            raise ValueError("this number belongs to no state, so it cannot run over visits")
        return number(visits())

    def visits_to_actions(self, state: Array) -> Array:
        """[A] floats."""
        if self.visits is None:
            raise ValueError("this clock counts no visits; start it with visits=True")
        return self.visits[state].astype(float_type())

    def visits_to(self, state: Array) -> Array:
        return pairwise_sum(self.visits_to_actions(state))
