"""Monte Carlo prediction and control."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.structs import static
from jaxrl_tabular.learners.parts.backlog import Backlog, Pending, Stretch
from jaxrl_tabular.learners.parts.episode import Episode, Episodic, Overflow
from jaxrl_tabular.learners.parts.estimates import Estimates
from jaxrl_tabular.learners.parts.exploration import pick_evenly
from jaxrl_tabular.learners.parts.likelihood import log_evenly
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.tabular import Changes, Memory, OnPolicy, Prediction, TableLearner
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


class _MonteCarlo(Episodic, TableLearner):
    first_visit: bool = static(default=True)
    exploring_starts: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("first_visit", "exploring_starts"):
            vars(self)[name] = checks.flag(name, getattr(self, name))
        self._check_buffer_size()

    def first_extra(self, task: Task, table: Array) -> Episode:
        before = _notes(Estimates.of(table.ravel()[0], self.step_size, task))
        notes = len(before) if self.first_visit else 0
        is_weighted = getattr(self, "behaviour", None) is not None
        return self._first_episode(task, notes + 1 if is_weighted else notes, table)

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

        def finish(memory: Memory, overflow: Overflow | None) -> tuple[Memory, Overflow | None]:
            unseen = lax.cond(
                transition.terminated,
                lambda: Return(value=jnp.zeros_like(transition.reward)),
                lambda: self.next_value(memory, transition),
            )
            held = episode
            if overflow is not None:
                add = functools.partial(self._added, memory)
                held, (backlog,) = episode.spilled(overflow, transition.done, add, bool(ratios))
                memory = backlog.each(self._settled, memory, unseen, transition.done)
                overflow = overflow.replace(backlogs=(backlog.emptied(transition.done),))
            if ratios:
                first = memory, jnp.ones_like(ratios[0])
                return held.backward(weighted_visit, first, unseen)[0], overflow
            return held.backward(visit, memory, unseen), overflow

        changing = memory.replace(extra=None), episode.overflow
        memory, overflow = lax.cond(due, finish, lambda *same: same, *changing)
        return memory.replace(extra=episode.emptied(due).replace(overflow=overflow))

    def _added(
        self, memory: Memory, backlogs: tuple[Backlog], stretch: Stretch, entry: Array, *_: Array
    ) -> tuple[Backlog]:
        (backlog,) = backlogs
        if self.first_visit:
            return (backlog.added_alone(entry, stretch),)
        fading = memory.estimates.fading(entry, self.step_size, memory.clock, backlog.visits(entry))
        return (backlog.added(entry, stretch, 1, fading),)

    def _settled(self, memory: Memory, pending: Pending) -> Memory:
        """Steps toward each of several returns come to as many steps toward their weighted mean."""
        mean = Return(value=pending.total / pending.weight)
        if self.first_visit:
            return self.moved(memory, pending.entry, mean)
        estimates = memory.estimates.repeatedly_toward(
            pending.entry, mean, pending.visits, self.step_size, memory.clock
        )
        return memory.replace(estimates=estimates)

    def _changes(self, memory: Memory, transition: Transition, key: Array) -> Changes:
        return Changes(everything=memory.extra.length == 0)


class MonteCarloPrediction(_MonteCarlo, Prediction):
    """When an episode ends, V of each of its states moves toward the return that followed.

    Only the first visit counts, unless `first_visit` is false. `step_size=Harmonic()` gives sample
    averages. An episode that a time limit cuts is not complete: its returns are finished with the
    estimate of the state reached. An episode may be longer than `buffer_size`.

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

    def log_probabilities(self, memory: Memory, observation: Observation) -> Array:
        usual = super().log_probabilities(memory, observation)
        if not self.exploring_starts:
            return usual
        return jnp.where(observation.time == 0, log_evenly(observation.legal, usual.dtype), usual)
