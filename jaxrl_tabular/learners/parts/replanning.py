"""What the learners share that plan in a learned model before each episode."""

from abc import abstractmethod
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, one_more
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.learners.parts.clock import Clock
from jaxrl_tabular.learners.parts.estimates import Estimates, pair_entry
from jaxrl_tabular.learners.parts.exploration import best_actions, pick_evenly
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.schedules import Harmonic
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.targets import HorizonPolicy, Target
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


class Replanning(Learner):
    """Its episodes last `horizon` steps, unless they terminate sooner."""

    horizon: int = static()

    def __post_init__(self) -> None:
        vars(self)["horizon"] = checks.whole_number(
            "horizon", self.horizon, least=1, most=2**31 - 1
        )

    def check(self, task: Task) -> None:
        if task.is_known and not np.isfinite(task.reward_range).all():
            raise ValueError(
                f"{type(self).__name__} must know the range of the rewards, and so needs a model"
            )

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

    def act(self, memory: tuple[Evidence, Array], observation: Observation, key: Array) -> Array:
        q = memory[1][observation.time, observation.state]
        return pick_evenly(best_actions(q), jax.random.bits(key, dtype=jnp.uint32))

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

    def target(self) -> Target:
        return HorizonPolicy(horizon=self.horizon)
