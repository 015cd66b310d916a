"""Whether a step changes a greedy action. Only the rows that it may have changed are read."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.compiler.arrays import FEW
from jaxrl_tabular.compiler.rules.flow import parts_ways
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.jaxprs import equations
from jaxrl_tabular.core.numerics import larger, lookup
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.engines.changes.places import EVERYWHERE, Changes, Places, union
from jaxrl_tabular.engines.changes.spread import spread
from jaxrl_tabular.engines.changes.writes import with_changes
from jaxrl_tabular.learners.parts.exploration import best_value
from jaxrl_tabular.learners.players import each_player
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.interaction import Agent, RunState, World

_MOST_UNROLLED_ROWS = 2


class Ranking(NamedTuple):
    """A player's table, with an axis of actions last."""

    table: Array
    legal: Array | None  # None if no illegal action can rank first
    action: Array  # The one that the player takes next

    def greedy(self) -> Array:
        return _first_best(_masked(self.table, self.legal))

    def greedy_at(self, row: list[Array]) -> Array:
        legal = None if self.legal is None else lookup(self.legal, row[-1])
        return _first_best(_masked(lookup(self.table, *row), legal))


def rankings(world: World, agent: Agent, run: RunState, has_illegal: bool = True) -> list[Ranking]:
    """A player that learns state values has none."""
    legal = world.sampler.players or world.sampler.legal
    found = []
    for learner, memory, own, action in each_player(agent.learner, run.memory, legal, run.action):
        if (table := learner.table(memory)).shape[-2:] == own.shape:
            found.append(Ranking(table, own if has_illegal else None, action))
    return found


def _masked(rows: Array, legal: Array | None) -> Array:
    return rows if legal is None else jnp.where(jnp.broadcast_to(legal, rows.shape), rows, -jnp.inf)


def _first_best(rows: Array) -> Array:
    if rows.ndim > 1 or len(rows) > FEW:  # As below, a NaN ranks last.
        return jnp.argmax(jnp.where(jnp.isnan(rows), -jnp.inf, rows), axis=-1).astype(jnp.int32)
    best, first = jnp.array(-jnp.inf, rows.dtype), jnp.int32(0)
    for action, value in enumerate(rows):
        best, first = larger(value, best), jnp.where(value > best, np.int32(action), first)
    return first


class Rivals(Struct):
    """The best values before and after one entry in its row, which tell whether it is greedy.

    Most learners read a row to choose an action, and at the next step change only that entry. So a
    kernel finds these from a row that it has loaded anyway, and needs no other.
    """

    state: Array  # -1 for none
    action: Array
    before: Array
    after: Array

    @classmethod
    def none(cls, table: Array) -> Self:
        zero = jnp.zeros((), table.dtype)
        return cls(state=jnp.int32(-1), action=jnp.int32(0), before=zero, after=zero)

    @classmethod
    def of(cls, ranking: Ranking, state: Array) -> Self:
        """`state` is the very index by which the step reads, so the compiler merges the loads."""

        def row_of(table: Array) -> Array:
            return lax.dynamic_index_in_dim(table, state, 0, False, allow_negative_indices=False)

        table, legal, action = ranking
        row = _masked(row_of(table), None if legal is None else row_of(legal))
        actions = jnp.arange(len(row), dtype=jnp.int32)
        return cls(
            state=state.astype(jnp.int32),
            action=action,
            before=best_value(jnp.where(actions < action, row, -jnp.inf)),
            after=best_value(jnp.where(actions > action, row, -jnp.inf)),
        )

    def are_of(self, state: Array, action: Array) -> Array:
        return (self.state == state.astype(jnp.int32)) & (self.action == action.astype(jnp.int32))

    def lose_to(self, value: Array) -> Array:
        return (value > self.before) & (value >= self.after)


class Watch(Struct):
    """What is known of each ranking between steps. A step needs only one of the two."""

    greedy: list[Array]
    rivals: list[Rivals]
    has_illegal: bool = static()
    is_fused: bool = static()  # Only a kernel can read a table as it was without copying it.

    @classmethod
    def of(
        cls, world: World, agent: Agent, run: RunState, has_illegal: bool, is_fused: bool
    ) -> Self:
        parts = world, agent, run.replace(memory=jax.tree.map(lax.stop_gradient, run.memory))
        found = rounded_as_written(rankings, *parts)(*parts)
        return cls(
            greedy=[x.greedy() for x in found],
            rivals=[Rivals.none(x.table) for x in found],
            has_illegal=has_illegal,
            is_fused=is_fused,
        )

    def step(self, world: World, agent: Agent, run: RunState) -> tuple[RunState, Self, Array]:
        """`interaction.step`; the watch after it; and whether a greedy action has changed."""
        step = _followed_step(world, agent, run)
        before, after = (
            rankings(world, agent, jax.tree.map(lax.stop_gradient, x), self.has_illegal)
            for x in (run, step.run)
        )
        greedy, rivals, flags = list(self.greedy), list(self.rivals), []
        for i, (old, new, changes) in enumerate(zip(before, after, step.changes, strict=True)):
            rows = _of_rows(changes, new.table.ndim)
            if not (self.is_fused and step.is_straight and _are_few(rows)):
                greedy[i], changed = _brought_up_to_date(greedy[i], new, rows)
            elif entry := _only_entry(changes, new.table):
                changed = _changed_by_entry(old, new, entry, rivals[i])
                state = step.run.state if step.last_rows[i] is None else step.last_rows[i]
                rivals[i] = Rivals.of(new, state)
            else:
                changed = _changed_in_rows(old, new, rows)
            flags.append(changed)
        return step.run, self.replace(greedy=greedy, rivals=rivals), jnp.stack(flags).any()


class _Followed(NamedTuple):
    run: RunState
    changes: list[Changes]  # To each ranking
    last_rows: list[Array | None]  # For each, an index by which the step has read a row
    is_straight: bool  # Whether it has no loop


def _followed_step(world: World, agent: Agent, run: RunState) -> _Followed:
    if checks.is_eager():  # The step may then branch on its numbers, and cannot be traced.
        count = len(rankings(world, agent, run))
        after = interaction.step((world, agent), run)
        return _Followed(after, [EVERYWHERE] * count, [None] * count, is_straight=False)

    def step(memory: Any) -> tuple[Any, RunState]:
        after = interaction.step((world, agent), run.replace(memory=memory))
        return after.memory, after.replace(memory=None)

    def tables(memory: Any) -> list[Array]:
        return [x.table for x in rankings(world, agent, run.replace(memory=memory))]

    leaves = jax.tree.leaves(run.memory)
    jaxpr, form = jax.make_jaxpr(step, return_shape=True)(run.memory)
    reading = jax.make_jaxpr(tables)(run.memory)
    sources = _sources_of_outputs(reading)
    outputs, written, reads = with_changes(jaxpr, leaves, {i: i for own in sources for i in own})
    memory, after = jax.tree.unflatten(jax.tree.structure(form), outputs)
    has_loop = parts_ways(jaxpr) or any(x.primitive.name == "scan" for x in equations(jaxpr))
    return _Followed(
        run=after.replace(memory=memory),
        changes=spread(reading, [written.get(i, Changes()) for i in range(len(leaves))]),
        last_rows=[next((reads[i] for i in own if i in reads), None) for own in sources],
        is_straight=not has_loop,
    )


def _sources_of_outputs(jaxpr: Any) -> list[list[int]]:
    """The numbers of the arguments that each depends on."""
    numbers = range(len(jaxpr.in_avals))
    reach = [spread(jaxpr, [EVERYWHERE if j == i else Changes() for j in numbers]) for i in numbers]
    return [[i for i in numbers if reach[i][k].is_total] for k in range(len(jaxpr.out_avals))]


def _of_rows(changes: Changes, rank: int) -> Changes:
    """In the table without its axis of actions. Each place is one row, and is named once."""
    rows = union([changes.along(range(rank - 1))])
    is_vague = any(x is None for places in rows.places for x in places.coordinates)
    return EVERYWHERE if is_vague else rows


def _are_few(rows: Changes) -> bool:
    if rows.is_total or rows.flag is not None or any(x.count is not None for x in rows.places):
        return False
    return sum(x.length for x in rows.places) <= _MOST_UNROLLED_ROWS


def _only_entry(changes: Changes, table: Array) -> Places | None:
    if table.ndim != 2 or table.shape[1] > FEW or len(changes.places) != 1:
        return None
    (places,) = changes.places
    return places if places.length == 1 and len(places.at(0)) == 2 else None


def _changed_by_entry(old: Ranking, new: Ranking, entry: Places, rivals: Rivals) -> Array:
    state, action = entry.at(0)
    was_greedy, is_greedy = (rivals.lose_to(entry.read(x.table)) for x in (old, new))
    return lax.cond(
        rivals.are_of(state, action),
        lambda: was_greedy != is_greedy,
        lambda: old.greedy_at([state]) != new.greedy_at([state]),
    )


def _changed_in_rows(old: Ranking, new: Ranking, rows: Changes) -> Array:
    """A kernel has not stored the step's writes yet, so one load gives both versions of a row."""
    changed = jnp.bool_(False)
    for row in (places.at(i) for places in rows.places for i in range(places.length)):
        changed |= old.greedy_at(row) != new.greedy_at(row)
    return changed


def _brought_up_to_date(greedy: Array, ranking: Ranking, rows: Changes) -> tuple[Array, Array]:
    """The greedy actions, from those before these changes; and whether any differs."""

    def every_row(greedy: Array, changed: Array) -> tuple[Array, Array]:
        new = ranking.greedy()
        return new, changed | (new != greedy).any()

    def one_row(places: Places, number: Any, known: tuple[Array, Array]) -> tuple[Array, Array]:
        (greedy, changed), row = known, places.at(number)
        differs = (new := ranking.greedy_at(row)) != lookup(greedy, *row)
        # A kernel skips a store that is out of range in every lane.
        place = jnp.where(differs, row[0], np.uint32(len(greedy))), *row[1:]
        return greedy.at[place].set(new, mode="drop"), changed | differs

    known = greedy, jnp.bool_(False)
    if rows.is_total:
        return every_row(*known)
    for places in rows.places:
        if places.count is None and places.length <= _MOST_UNROLLED_ROWS:
            for number in range(places.length):
                known = one_row(places, number, known)
        else:
            count = places.length if places.count is None else places.count.astype(jnp.int32)
            known = lax.fori_loop(0, count, functools.partial(one_row, places), known)
    return known if rows.flag is None else lax.cond(rows.flag, every_row, lambda *x: x, *known)
