"""What the learners share that plan in a learned model before each episode.

A small MDP's memory is `(evidence, Q)`. A large one's is `(evidence, plan)`, where the plan has
the best actions only in the states that each step can reach, and Q is computed when it is read.
"""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import float_type, lookup, stored
from jaxrl_tabular.core.randomness import key_from_words
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.parts.evidence import FEW_STATES, Evidence, ModelBased, Visit
from jaxrl_tabular.learners.parts.exploration import best_actions
from jaxrl_tabular.learners.parts.horizon import WithinHorizon
from jaxrl_tabular.learners.parts.induction import Backup, Windows, every_step, one_step
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.task import Task


class Plan(Struct):
    """The episode's visits wait here, so that the evidence and `words` decide the whole of Q."""

    best: Array  # [H, S, A] flags, of which none is set outside the windows
    windows: Windows
    words: Array  # [2] uint32, the key of this episode's model
    visits: Visit  # [H]
    length: Array  # uint32, the number of those


Memory = tuple[Evidence, Any]


class Replanning(WithinHorizon, ModelBased):
    @abstractmethod
    def backup(self, evidence: Evidence, key: Array) -> Backup:
        """That of the model to be greedy in."""

    def reach(self, evidence: Evidence, state: Array) -> tuple[Array, Array]:
        """The first state whose value the backup of this one reads, and one past the last."""
        states = jnp.uint32(evidence.task.num_states)
        if evidence.successors is None:
            return jnp.uint32(0), states
        successors = lookup(evidence.successors, state)
        is_seen = (lookup(evidence.arrivals, state) > 0) & (successors < states)
        return jnp.where(is_seen, successors, states).min(), jnp.where(
            is_seen, successors + 1, 0
        ).max()

    def reads_every_state(self, evidence: Evidence, visited: Array, has_grown: Array) -> Array:
        """Whether backups depend on states out of reach, once these states have been visited."""
        return jnp.bool_(False)

    def is_indifferent(self, evidence: Evidence, state: Array) -> Array:
        """Whether the legal actions are known to tie, so that the state needs no plan."""
        return jnp.bool_(False)

    def plan(self, evidence: Evidence, key: Array) -> Array:
        """[H, S, A] values to be greedy for."""
        return every_step(evidence.task, self.backup(evidence, key), self.horizon)

    def init(self, task: Task, key: Array) -> Memory:
        evidence = self.no_evidence(task)
        if task.num_states <= FEW_STATES:
            return evidence, self.plan(evidence, key)
        whole = jnp.zeros(self.horizon, jnp.uint32)
        return evidence, Plan(
            best=jnp.zeros((self.horizon, *task.legal.shape), bool),
            windows=Windows.empty(self.horizon, task.num_states),
            words=_words(key),
            visits=Visit(pair=whole, successor=whole, reward=whole.astype(float_type())),
            length=jnp.uint32(0),
        )

    def table(self, memory: Memory) -> Array:
        evidence, plan = memory
        return self.plan(evidence, key_from_words(*plan.words)) if isinstance(plan, Plan) else plan

    def _symptom(self, memory: Memory) -> Array:
        evidence, plan = memory
        return evidence.rewards.values[None] if isinstance(plan, Plan) else plan

    def _planned(self, memory: Memory, time: Array, state: Array) -> Array:
        """The best actions, or none if the plan lacks this state."""
        evidence, plan = memory
        tied = self.is_indifferent(evidence, state) & lookup(evidence.task.legal, state)
        return lookup(plan.best, time, state) | tied

    def greedy_actions(self, memory: Memory, observation: Observation) -> Array:
        if not isinstance(memory[1], Plan):
            return super().greedy_actions(memory, observation)
        (evidence, plan), time, state = (
            lax.stop_gradient(memory),
            observation.time,
            observation.state,
        )

        def from_scratch(_: Any) -> tuple[Array, Array]:
            backup = self.backup(evidence, key_from_words(*plan.words))
            q = one_step(evidence.task, backup, self.horizon - time)
            return jnp.bool_(False), best_actions(lookup(q, state))

        # A loop of at most one turn, since `vmap` would take a branch that no run needs.
        planned = self._planned(memory, time, state)
        return lax.while_loop(lambda x: x[0], from_scratch, (~planned.any(), planned))[1]

    def update(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        (evidence, plan), task = memory, memory[0].task
        visit = Visit.of(transition, task)
        if not isinstance(plan, Plan):
            evidence, _ = evidence.after(visit)
            q = lax.cond(transition.done, lambda: self.plan(evidence, key), lambda: plan)
            return evidence, q

        is_planned = self._planned(memory, transition.time, transition.state).any()
        visits = jax.tree.map(lambda x, new: stored(x, new, plan.length), plan.visits, visit)
        plan = plan.replace(visits=visits, length=plan.length + 1)
        is_over = transition.done | (plan.length == self.horizon)

        def replanned(evidence: Evidence, plan: Plan) -> Memory:
            evidence, has_grown = _with_visits(evidence.replace(task=task), plan, is_over)
            plan = plan.replace(
                words=jnp.where(is_over, _words(key), plan.words),
                length=jnp.where(is_over, 0, plan.length),
            )
            known = lax.stop_gradient(evidence)
            windows = self._windows(known, plan, transition, has_grown, is_planned)
            backup = self.backup(known, key_from_words(*plan.words))
            best = windows.best_actions(known.task, backup, plan.best)
            return evidence.replace(task=None), plan.replace(windows=windows, best=best)

        changing = evidence.replace(task=None), plan
        evidence, plan = lax.cond(is_over | ~is_planned, replanned, lambda *same: same, *changing)
        return evidence.replace(task=task), plan

    def _windows(
        self, evidence: Evidence, plan: Plan, step: Transition, has_grown: Array, is_planned: Array
    ) -> Windows:
        """With the episode's start, this step's state, and all that backups there depend on."""
        states, state = jnp.uint32(evidence.task.num_states), step.state.astype(jnp.uint32)
        visited = plan.visits.pair // evidence.task.num_actions

        def widened(windows: Windows) -> Windows:
            windows = windows.including(0, visited[0], visited[0] + 1)
            windows = windows.including(step.time, state, state + 1)
            return windows.closed(lambda state: self.reach(evidence, state))

        windows = lax.cond(has_grown | ~is_planned, widened, lambda same: same, plan.windows)
        is_whole = self.reads_every_state(evidence, visited, has_grown | ~is_planned)
        return Windows(
            first=jnp.where(is_whole, 0, windows.first),
            end=jnp.where(is_whole, states, windows.end),
        )


def _words(key: Array) -> Array:
    return jax.random.bits(key, (2,), jnp.uint32)


def _with_visits(evidence: Evidence, plan: Plan, is_over: Array) -> tuple[Evidence, Array]:
    """With whether any pair has led somewhere new."""

    def count(number: Array, carry: tuple[Evidence, Array]) -> tuple[Evidence, Array]:
        visit = jax.tree.map(lambda x: lookup(x, number), plan.visits)
        counted, is_new = carry[0].replace(task=evidence.task).after(visit)
        return counted.replace(task=None), carry[1] | is_new

    first, length = (
        (evidence.replace(task=None), jnp.bool_(False)),
        jnp.where(is_over, plan.length, 0),
    )
    counted, has_grown = lax.fori_loop(jnp.uint32(0), length, count, first)
    return counted.replace(task=evidence.task), has_grown
