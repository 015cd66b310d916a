"""Whether a step changes a greedy action. Only the rows that it may have changed are read."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.compiler.rules.flow import parts_ways
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.jaxprs import equations
from jaxrl_tabular.core.numerics import larger, lookup
from jaxrl_tabular.core.rounding import rounded_as_written
from jaxrl_tabular.engines.changes.places import EVERYWHERE, Changes, Places, union
from jaxrl_tabular.engines.changes.spread import spread
from jaxrl_tabular.engines.changes.writes import with_changes
from jaxrl_tabular.learners.players import each_player
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.interaction import Agent, RunState, World

_MOST_UNROLLED_ACTIONS, _MOST_UNROLLED_ROWS = 32, 2


def ranks_actions(table: Any, legal: Any) -> bool:
    return table.shape[-2:] == legal.shape


def watched_tables(world: World, agent: Agent, memory: Any) -> list[tuple[Array, Array]]:
    """Each table that ranks a player's actions, beside those that are legal."""
    sampler = world.sampler
    players = each_player(agent.learner, memory, sampler.players or sampler.legal)
    tables = [(lax.stop_gradient(x.table(own)), legal) for x, own, legal in players]
    return [(table, legal) for table, legal in tables if ranks_actions(table, legal)]


def greedy_actions(world: World, agent: Agent, memory: Any) -> list[Array]:
    """Of every state, for each of the `watched_tables`."""
    tables = rounded_as_written(watched_tables, world, agent, memory)(world, agent, memory)
    return [_first_best(table, legal) for table, legal in tables]


def _first_best(rows: Array, legal: Array | None) -> Array:
    if legal is not None:
        rows = jnp.where(jnp.broadcast_to(legal, rows.shape), rows, -jnp.inf)
    if rows.shape[-1] > _MOST_UNROLLED_ACTIONS:
        return jnp.argmax(rows, axis=-1).astype(jnp.int32)
    best, first = rows[..., 0], jnp.zeros(rows.shape[:-1], jnp.int32)
    for action in range(1, rows.shape[-1]):
        value = rows[..., action]
        best, first = larger(value, best), jnp.where(value > best, np.int32(action), first)
    return first


def _best_at(table: Array, legal: Array | None, row: list[Array]) -> Array:
    return _first_best(lookup(table, *row), None if legal is None else lookup(legal, row[-1]))


def watched_step(
    world: World, agent: Agent, run: RunState, greedy: list[Array], has_illegal: bool
) -> tuple[RunState, list[Array], Array]:
    """The run after a step, its `greedy_actions` if it needs them, and whether any has changed."""
    after, changes, is_straight = _step_with_changes(world, agent, run)
    old, new = (watched_tables(world, agent, x.memory) for x in (run, after))
    changed, kept = jnp.bool_(False), []
    for (before, _), (table, legal), own, actions in zip(old, new, changes, greedy, strict=True):
        allowed, rows = legal if has_illegal else None, _of_rows(own, table.shape)
        if is_straight and _are_few(rows):
            # A kernel has not stored the step's writes yet, so one load gives both versions.
            for row in (row for places in rows.places for row in _unrolled(places)):
                changed |= _best_at(before, allowed, row) != _best_at(table, allowed, row)
        else:
            actions, changed = _brought_up_to_date(actions, changed, table, allowed, rows)
        kept.append(actions)
    return after, kept, changed


def _step_with_changes(
    world: World, agent: Agent, run: RunState
) -> tuple[RunState, list[Changes], bool]:
    """With the changes to each of the `watched_tables`, and whether the step has no loop."""
    if checks.is_eager():  # The step may then branch on its numbers, and cannot be traced.
        count = len(watched_tables(world, agent, run.memory))
        return interaction.step((world, agent), run), [EVERYWHERE] * count, False

    def step(memory: Any) -> tuple[Any, RunState]:
        after = interaction.step((world, agent), run.replace(memory=memory))
        return after.memory, after.replace(memory=None)

    def tables(memory: Any) -> list[Array]:
        return [table for table, _ in watched_tables(world, agent, memory)]

    leaves = jax.tree.leaves(run.memory)
    jaxpr, form = jax.make_jaxpr(step, return_shape=True)(run.memory)
    reading = jax.make_jaxpr(tables)(run.memory)
    read = {i: i for i in range(len(leaves)) if _is_read(reading, i)}
    outputs, written = with_changes(jaxpr, leaves, read)
    memory, after = jax.tree.unflatten(jax.tree.structure(form), outputs)
    changes = spread(reading, [written.get(i, Changes()) for i in range(len(leaves))])
    has_loop = parts_ways(jaxpr) or any(x.primitive.name == "scan" for x in equations(jaxpr))
    return after.replace(memory=memory), changes, not has_loop


def _is_read(jaxpr: Any, argument: int) -> bool:
    changes = [EVERYWHERE if i == argument else Changes() for i in range(len(jaxpr.in_avals))]
    return union(spread(jaxpr, changes)).is_total


def _of_rows(changes: Changes, shape: tuple[int, ...]) -> Changes:
    """In the table without its axis of actions. Each place is one row, and is named once."""
    rows = union([Changes(), changes.along(range(len(shape) - 1))])
    is_vague = any(x is None for places in rows.places for x in places.coordinates)
    return EVERYWHERE if is_vague else rows


def _are_few(rows: Changes) -> bool:
    if rows.is_total or rows.flag is not None or any(x.count is not None for x in rows.places):
        return False
    return sum(x.length for x in rows.places) <= _MOST_UNROLLED_ROWS


def _row(places: Places, number: Any) -> list[Array]:
    return [x[number] for x in places.coordinates if x is not None]


def _unrolled(places: Places) -> list[list[Array]]:
    return [_row(places, number) for number in range(places.length)]


def _brought_up_to_date(
    actions: Array, changed: Array, table: Array, legal: Array | None, rows: Changes
) -> tuple[Array, Array]:
    """The greedy actions of the table, from those before; and whether any has `changed` by now."""

    def every_row(actions: Array, changed: Array) -> tuple[Array, Array]:
        new = _first_best(table, legal)
        return new, changed | (new != actions).any()

    def one_row(places: Places, number: Any, known: tuple[Array, Array]) -> tuple[Array, Array]:
        (actions, changed), row = known, _row(places, number)
        differs = (new := _best_at(table, legal, row)) != lookup(actions, *row)
        # A kernel skips a store that is out of range in every lane.
        place = jnp.where(differs, row[0], np.uint32(len(actions))), *row[1:]
        return actions.at[place].set(new, mode="drop"), changed | differs

    if rows.is_total:
        return every_row(actions, changed)
    known = actions, changed
    for places in rows.places:
        if places.count is None and places.length <= _MOST_UNROLLED_ROWS:
            for number in range(places.length):
                known = one_row(places, number, known)
        else:
            count = places.length if places.count is None else places.count.astype(jnp.int32)
            known = lax.fori_loop(0, count, functools.partial(one_row, places), known)
    return known if rows.flag is None else lax.cond(rows.flag, every_row, lambda *x: x, *known)
