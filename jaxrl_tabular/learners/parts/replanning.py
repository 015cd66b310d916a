"""What the learners share that plan in a learned model before each episode."""

from abc import abstractmethod
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import float_type, one_more
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.parts.clock import Clock
from jaxrl_tabular.learners.parts.estimates import Estimates, pair_entry
from jaxrl_tabular.learners.parts.horizon import WithinHorizon
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.schedules import Harmonic
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task

_AVERAGE = Harmonic()


class Evidence(Struct):
    """What has been seen, pooled over the steps of an episode."""

    task: Task
    arrivals: Array  # [S, A, S + 1] uint32, where state S is the end
    rewards: Estimates  # [S, A] means, and their counts

    @property
    def visits(self) -> Array:
        return jnp.asarray(self.rewards.updates, float_type())


class Replanning(WithinHorizon):
    @abstractmethod
    def plan(self, evidence: Evidence, key: Array) -> Array:
        """[H, S, A] values to be greedy for."""

    def induct(self, task: Task, backup: Callable[[Array], Array]) -> Array:
        """`backup` gives Q from the [S + 1] discounted values ahead."""

        def step_back(values: Array, _: None) -> tuple[Array, Array]:
            q = task.q_table(backup(task.discount * jnp.pad(values, (0, 1))))
            return q.max(axis=1), q

        last = jnp.zeros(task.num_states, float_type())
        return lax.scan(step_back, last, length=self.horizon, reverse=True)[1]

    def init(self, task: Task, key: Array) -> tuple[Evidence, Array]:
        evidence = Evidence(
            task=task,
            arrivals=jnp.zeros((*task.legal.shape, task.num_states + 1), jnp.uint32),
            rewards=Estimates.of(jnp.zeros(task.legal.shape, float_type()), _AVERAGE, task),
        )
        return evidence, self.plan(evidence, key)

    def update(
        self, memory: tuple[Evidence, Array], transition: Transition, key: Array
    ) -> tuple[Evidence, Array]:
        (evidence, q), state, action = memory, transition.state, transition.action
        task, arrivals = evidence.task, evidence.arrivals
        arrival = (
            state,
            action,
            jnp.where(transition.terminated, len(arrivals), transition.next_state),
        )
        entry, reward = pair_entry(transition), Return(value=transition.reward)
        evidence = evidence.replace(
            arrivals=arrivals.at[arrival].set(one_more(arrivals[arrival])),
            rewards=evidence.rewards.toward(entry, reward, _AVERAGE, Clock.start(task)),
        )
        return evidence, lax.cond(transition.done, lambda: self.plan(evidence, key), lambda: q)

    def table(self, memory: tuple[Evidence, Array]) -> Array:
        return memory[1]
