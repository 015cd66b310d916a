"""Whether a step changes a greedy action. Only the rows that it may have changed are read."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.compiler.arrays import FEW
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import larger, lookup
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.engines.changes.places import EVERYWHERE, Changes, Places, union
from jaxrl_tabular.engines.changes.spread import spread
from jaxrl_tabular.engines.changes.writes import with_changes
from jaxrl_tabular.learners.players import each_player
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.interaction import Agent, RunState, World

_MOST_UNROLLED_ROWS = 2


class Ranking(NamedTuple):
    """A player's table, with an axis of actions last."""

    table: Array
    legal: Array | None  # None if no illegal action can rank first

    def greedy(self) -> Array:
        return _first_best(_masked(self.table, self.legal))

    def greedy_at(self, row: list[Array]) -> Array:
        legal = None if self.legal is None else lookup(self.legal, row[-1])
        return _first_best(_masked(lookup(self.table, *row), legal))


def rankings(world: World, agent: Agent, run: RunState, has_illegal: bool = True) -> list[Ranking]:
    """A player that learns state values has none."""
    legal = world.sampler.players or world.sampler.legal
    found = []
    for learner, memory, own in each_player(agent.learner, run.memory, legal):
        if (table := learner.table(memory)).shape[-2:] == own.shape:
            found.append(Ranking(table, own if has_illegal else None))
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


class Leaders(Struct):
    """The two best values of one row, which tell whether a change of one entry matters.

    Most learners read a row to choose an action, and at the next step change one entry of it. So a
    kernel finds these from a row that it has loaded anyway, and needs no other.
    """

    state: Array  # -1 for none
    best: Array
    runner_up: Array

    @classmethod
    def none(cls, table: Array) -> Self:
        zero = jnp.zeros((), table.dtype)
        return cls(state=jnp.int32(-1), best=zero, runner_up=zero)

    @classmethod
    def of(cls, ranking: Ranking, state: Array) -> Self:
        """`state` is the very index by which the step reads, so the compiler merges the loads."""

        def row_of(table: Array) -> Array:
            return lax.dynamic_index_in_dim(table, state, 0, False, allow_negative_indices=False)

        row = _masked(
            row_of(ranking.table), None if ranking.legal is None else row_of(ranking.legal)
        )
        best, runner_up = _two_best([*row])
        runner_up = jnp.full_like(best, -jnp.inf) if runner_up is None else runner_up
        return cls(state=state.astype(jnp.int32), best=best, runner_up=runner_up)


def _two_best(values: list[Array]) -> tuple[Array, Array | None]:
    """By a tournament, in which the compiler finds the learner's own maximum again."""
    if not (half := len(values) // 2):
        return values[0], None
    (x, behind_x), (y, behind_y) = _two_best(values[:half]), _two_best(values[half:])
    others = [lax.select(x < y, x, y), *(z for z in (behind_x, behind_y) if z is not None)]
    return larger(x, y), functools.reduce(larger, others)


class GreedyActions(Struct):
    """What is known of each ranking between steps. A step needs only one of the two."""

    greedy: list[Array]
    leaders: list[Leaders]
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
            leaders=[Leaders.none(x.table) for x in found],
            has_illegal=has_illegal,
            is_fused=is_fused,
        )

    def step(self, world: World, agent: Agent, run: RunState) -> tuple[RunState, Self, Array]:
        """`interaction.step`; the watch after it; and whether a greedy action has changed."""
        after, effects = _step_with_effects(world, agent, run)

        def ranked(run: RunState) -> list[Ranking]:
            return rankings(world, agent, jax.tree.map(lax.stop_gradient, run), self.has_illegal)

        olds, news = ranked(run), ranked(after)
        greedy, leaders, flags = list(self.greedy), list(self.leaders), []
        for i, (old, new, effect) in enumerate(zip(olds, news, effects, strict=True)):
            rows = _of_rows(effect.changes, new.table.ndim)
            if effect.in_loop or not (self.is_fused and _are_few(rows)):
                whole = functools.partial(lambda i: ranked(after)[i], i)
                greedy[i], changed = _brought_up_to_date(greedy[i], new, whole, rows)
            elif entry := _only_entry(effect.changes, new.table):
                changed = _changed_by_entry(old, new, entry, leaders[i])
                leaders[i] = Leaders.of(
                    new, after.state if effect.last_row is None else effect.last_row
                )
            else:
                changed = _changed_in_rows(old, new, rows)
            flags.append(changed)
        return after, self.replace(greedy=greedy, leaders=leaders), jnp.stack(flags).any()


class _Effect(NamedTuple):
    """What a step does to one ranking."""

    changes: Changes = EVERYWHERE
    last_row: Array | None = None  # An index by which it has read a row
    in_loop: bool = True  # Whether a loop takes the table, and so needs its writes stored


def _step_with_effects(world: World, agent: Agent, run: RunState) -> tuple[RunState, list[_Effect]]:
    if checks.is_eager():  # The step may then branch on its numbers, and cannot be traced.
        return interaction.step((world, agent), run), [_Effect()] * len(rankings(world, agent, run))

    def step(memory: Any) -> tuple[Any, RunState]:
        after = interaction.step((world, agent), run.replace(memory=memory))
        return after.memory, after.replace(memory=None)

    def tables(memory: Any) -> list[Array]:
        return [x.table for x in rankings(world, agent, run.replace(memory=memory))]

    leaves = jax.tree.leaves(run.memory)
    jaxpr, form = jax.make_jaxpr(step, return_shape=True)(run.memory)
    reading = jax.make_jaxpr(tables)(run.memory)
    sources = _sources_of_outputs(reading)
    outputs, written, uses = with_changes(jaxpr, leaves, {i: i for own in sources for i in own})
    memory, after = jax.tree.unflatten(jax.tree.structure(form), outputs)
    changes = spread(reading, [written.get(i, Changes()) for i in range(len(leaves))])
    effects = [
        _Effect(
            changes=of_table,
            last_row=next((uses.last_rows[i] for i in own if i in uses.last_rows), None),
            in_loop=not uses.in_loops.isdisjoint(own),
        )
        for of_table, own in zip(changes, sources, strict=True)
    ]
    return after.replace(memory=memory), effects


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


def _changed_by_entry(old: Ranking, new: Ranking, entry: Places, leaders: Leaders) -> Array:
    """The row is read only if the leaders are another's, or if a tie leaves the answer open."""
    state, before, after = entry.at(0)[0], entry.read(old.table), entry.read(new.table)
    best_other = jnp.where(before == leaders.best, leaders.runner_up, leaders.best)
    is_clear = (before == after) | ((before != best_other) & (after != best_other))
    if new.legal is not None:  # The leaders are among the legal actions.
        is_clear &= lookup(new.legal, *entry.at(0))
    return lax.cond(
        is_clear & (state.astype(jnp.int32) == leaders.state),
        lambda: (before > best_other) != (after > best_other),
        lambda: old.greedy_at([state]) != new.greedy_at([state]),
    )


def _changed_in_rows(old: Ranking, new: Ranking, rows: Changes) -> Array:
    """A kernel has not stored the step's writes yet, so one load gives both versions of a row."""
    changed = jnp.bool_(False)
    for row in (places.at(i) for places in rows.places for i in range(places.length)):
        changed |= old.greedy_at(row) != new.greedy_at(row)
    return changed


def _brought_up_to_date(
    greedy: Array, ranking: Ranking, anew: Callable[[], Ranking], rows: Changes
) -> tuple[Array, Array]:
    """The greedy actions, from those before these changes; and whether any differs.

    A table may take a whole plan to compute, so the branch that reads all of it makes it `anew`.
    """

    def every_row(greedy: Array, changed: Array) -> tuple[Array, Array]:
        new = anew().greedy()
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
