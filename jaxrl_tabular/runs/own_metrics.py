"""Metrics that users write."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.players import Players, Targets
from jaxrl_tabular.learners.traced import Methods
from jaxrl_tabular.model.game import Game
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import with_shape
from jaxrl_tabular.runs.interaction import RunState
from jaxrl_tabular.runs.selection import OwnMetrics
from jaxrl_tabular.runs.tables import named_tables, table_of


class Snapshot(Struct):
    """One run at one log point. In a game, the next three after `mdp` are indexed by player."""

    mdp: MDP
    learner: Any
    memory: Any
    table: Any  # As in the result; a tuple if a game's players have tables of several kinds
    step: Array  # A float
    state: Array  # In which the next action is taken


def _snapshot(mdp: MDP, learner: Any, memory: Any, table: Any, step: Any, state: Any) -> Snapshot:
    if isinstance(mdp, Game):
        targets = tuple(
            with_shape(target, own.shape, (mdp.num_states, count))
            for target, own, count in zip(
                learner.target().players, table, mdp.action_counts, strict=True
            )
        )
        stacks = [*named_tables(Targets(players=targets), table).values()]
        learner, table = learner.learners, stacks[0] if len(stacks) == 1 else table
    return Snapshot(mdp=mdp, learner=learner, memory=memory, table=table, step=step, state=state)


def traced_metrics(
    metrics: OwnMetrics, mdp: MDP, learner: Any, methods: Sequence[Methods], source: Any
) -> Program:
    """For `own_scores`. A metric that returns None does not apply."""

    def scores(*parts: Any) -> dict[str, Array]:
        snapshot, found = _snapshot(*parts), {}
        for name, function in metrics:
            try:
                if (value := function(snapshot)) is not None:
                    found[name] = jnp.asarray(value)
            except Exception as error:
                error.add_note(
                    f"in the metric {name!r}, a JAX function from a Snapshot to an array"
                )
                raise
        return found

    memory, table = zip(*((x.init.result, x.table.result) for x in methods), strict=True)
    if not isinstance(learner, Players):
        memory, table = memory[0], table[0]
    step, state = (jax.ShapeDtypeStruct((), dtype) for dtype in (float_type(), jnp.int32))
    return Program(scores, mdp, learner, memory, table, step, state, source=source)


def own_scores(metrics: Program, mdp: MDP, learner: Any, run: RunState) -> dict[str, Array]:
    available = mdp.legal_by_player if isinstance(mdp, Game) else mdp.available
    table, _ = table_of(available, learner, run)
    return metrics(mdp, learner, run.memory, table, run.steps.to_float(), run.state)
