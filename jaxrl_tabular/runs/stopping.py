"""Runs that stop by a rule. To the engines, one that has stopped is paused for good."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.greedy_actions import GreedyActions, rankings
from jaxrl_tabular.runs.interaction import Agent, RunState, Tally, World


@dataclass(frozen=True)
class StoppingRule:
    """What of `until` is compiled."""

    function: Program | None = None  # Without one, the rule is `StablePolicy`.
    has_illegal: bool = False  # Whether the tables may rank an action that cannot be taken


class Limits(NamedTuple):
    """The numbers that end a run early, and that need no compiling."""

    cap: Any  # The most steps in all, if episodes are counted
    patience: Any  # The steps of `StablePolicy`


class Stopping(Struct):
    """A run's part in its rule. The fields that default to None last only for one stretch."""

    has_stopped: Array
    quiet: Array | None  # For `StablePolicy`, the steps since a greedy action changed
    last_episode: tuple[Any, Array] | None  # Its reward and length, as a run may stop in the next
    goal: Array | None = None  # The low word of the step at which it pauses
    patience: Array | None = None
    watch: GreedyActions | None = None


def begun(world: World, agent: Agent, run: RunState, rule: StoppingRule | None) -> RunState:
    if rule is None:
        return run
    is_watched, tally = rule.function is None, run.tally
    if is_watched and not rankings(world, agent, run):
        raise TypeError(
            "StablePolicy needs a table that ranks actions, as Q does, and a learner of state "
            "values has none; give until= a function of a Snapshot"
        )
    stopping = Stopping(
        has_stopped=jnp.bool_(False),
        quiet=jnp.uint32(0) if is_watched else None,
        last_episode=(tally.reward, tally.length) if is_watched and tally else None,
    )
    return run.replace(stopping=stopping, paused=jnp.bool_(True))


def aimed(
    world: World,
    agent: Agent,
    run: RunState,
    count: Array,
    limits: Limits,
    rule: StoppingRule | None,
    is_fused: bool,
) -> tuple[RunState, Array]:
    """The run made ready for `count` more steps or episodes, and the most steps that may take."""
    run, steps = interaction.aimed(run, count, limits.cap)
    if rule is None:
        return run, steps
    stopping = run.stopping
    if run.tally is None:
        stopping = stopping.replace(goal=run.steps.low + count.astype(jnp.uint32))
    if rule.function is None:
        stopping = stopping.replace(
            patience=jnp.asarray(limits.patience, jnp.uint32),
            watch=GreedyActions.of(world, agent, run, rule.has_illegal, is_fused),
        )
    return _with(run, stopping), steps


def step(fixed: tuple[World, Agent], run: RunState) -> RunState:
    """`interaction.step`, for a run that has been `aimed`."""
    if (stopping := run.stopping) is None:
        return interaction.step(fixed, run)
    if stopping.watch is None:
        return _with(interaction.step(fixed, run), stopping)
    after, watch, changed = stopping.watch.step(*fixed, run.replace(stopping=None))
    quiet = jnp.where(changed, np.uint32(0), stopping.quiet + 1)
    stopping = stopping.replace(has_stopped=quiet >= stopping.patience, quiet=quiet, watch=watch)
    if run.tally and (tally := after.tally):
        ended, latest = tally.ended > run.tally.ended, (tally.reward, tally.length)
        stopping = stopping.replace(last_episode=_chosen(ended, latest, stopping.last_episode))
    return _with(after, stopping)


def _chosen(flag: Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(flag, x, y), first, second)


def _with(run: RunState, stopping: Stopping) -> RunState:
    is_there = run.tally.pauses(run.steps) if run.tally else run.steps.low == stopping.goal
    return run.replace(stopping=stopping, paused=is_there | stopping.has_stopped)


def at_rest(run: RunState) -> RunState:
    """After a stretch. The latest episode of a run that has stopped is its last whole one."""
    if (stopping := run.stopping) is None:
        return run
    tally: Tally | None = run.tally
    if tally and stopping.last_episode:
        latest = tally.reward, tally.length
        reward, length = _chosen(stopping.has_stopped, stopping.last_episode, latest)
        tally = tally.replace(reward=reward, length=length)
    return run.replace(tally=tally, stopping=stopping.replace(goal=None, patience=None, watch=None))


def stopped(run: RunState, where: Array | None) -> RunState:
    """After a function has been asked."""
    if where is None:
        return run
    stopping = run.stopping
    return run.replace(stopping=stopping.replace(has_stopped=stopping.has_stopped | where))


def is_capped(tally: Tally | None, stopping: Stopping | None) -> Any:
    """Whether a run has missed an episode for want of steps; None unless those are counted."""
    if tally is None:
        return None
    return tally.is_capped if stopping is None else tally.is_capped & ~stopping.has_stopped
