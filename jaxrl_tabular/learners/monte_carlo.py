"""Monte Carlo prediction and control."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import static
from jaxrl_tabular.learners.parts.episode import Episode
from jaxrl_tabular.learners.parts.estimates import Estimates
from jaxrl_tabular.learners.parts.exploration import pick_evenly
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.tabular import Memory, OnPolicy, Prediction, TableLearner
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.task import Task


def _notes(entry: Estimates) -> list[Array]:
    """As floats. A count takes two, which hold it exactly."""
    floats = [x for x in (entry.values, entry.lost) if x is not None]
    halves = () if entry.updates is None else (entry.updates >> 16, entry.updates & 0xFFFF)
    return [*floats, *(half.astype(entry.values.dtype) for half in halves)]


def _noted(notes: Sequence[Array], like: Estimates) -> Estimates:
    entry = like.replace(values=notes[0], lost=None if like.lost is None else notes[1])
    if like.updates is None:
        return entry
    return entry.replace(updates=notes[-2].astype(jnp.uint32) << 16 | notes[-1].astype(jnp.uint32))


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

    def first_extra(self, task: Task, table: Array) -> Episode:
        before = _notes(Estimates.of(table.ravel()[0], self.step_size, task)) * self.first_visit
        is_weighted = getattr(self, "behaviour", None) is not None
        return Episode.empty(self.buffer_size, task.discount, notes=len(before) + is_weighted)

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        entry = self.entry(transition)
        before = memory.estimates.at(entry, self.step_size)
        ratios = [] if (ratio := memory.ratio(transition)) is None else [ratio]
        episode, due = memory.extra.extended(
            transition, entry, *_notes(before) * self.first_visit, *ratios
        )

        def weighted_visit(carry: Any, total: Return, entry: Array, *notes: Array) -> Any:
            weight = carry[1] * notes[-1]
            return visit(
                carry[0], jax.tree.map(lambda x: weight * x, total), entry, *notes[:-1]
            ), weight

        def visit(memory: Memory, total: Return, entry: Array, *notes: Array) -> Memory:
            if not self.first_visit:
                return self.moved(memory, entry, total)
            # Each visit starts from the entry as it was, and the first visit writes last.
            after = _noted(notes, before).toward(None, total, self.step_size, memory.clock)
            return memory.replace(
                estimates=memory.estimates.with_entry(entry, after, self.step_size)
            )

        def finish(memory: Memory) -> Memory:
            unseen = lax.cond(
                transition.terminated,
                lambda: Return(value=jnp.zeros_like(transition.reward)),
                lambda: self.next_value(memory, transition),
            )
            if ratios:
                return episode.backward(weighted_visit, (memory, jnp.ones_like(ratios[0])), unseen)[
                    0
                ]
            return episode.backward(visit, memory, unseen)

        memory = lax.cond(due, finish, lambda same: same, memory.replace(extra=None))
        return memory.replace(extra=episode.emptied(due))


class MonteCarloPrediction(_MonteCarlo, Prediction):
    """When an episode ends, V of each of its states moves toward the return that followed.

    Only the first visit counts, unless `first_visit` is false. `step_size=Harmonic()` gives sample
    averages. An episode that a time limit or a full buffer cuts is not complete: its returns are
    finished with the estimate of the state reached.

    From a `behaviour`, a return is multiplied by the importance ratios of all its actions, which is
    ordinary importance sampling.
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
        first = pick_evenly(observation.legal, jax.random.bits(key, dtype=jnp.uint32))
        return jnp.where(observation.time == 0, first, usual)
