"""Scores a batch of tables on a CPU, evaluating only the states that each greedy policy reaches.

It is scalar code in float64, which the compiler turns into one kernel. It gives up at about the
cost of solving for all states and runs at once, as `greedy_value` does.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.launch import kernel
from jaxrl_tabular.core.numerics import lookup, stored
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.metrics.reachable.walk import walk_from_start
from jaxrl_tabular.metrics.reachable.workspace import GreedyChain, Workspace
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.metrics.scores import shown_table, table_errors
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import Target

_LEAST_BUDGET, _BUDGET_PER_OUTCOME, _SPARE_EDGES = 2**17, 16, 2**17
_NAMES = "policy_value", "value_error", "rms_error"


class Tables(Struct):
    """Each array has an axis of runs in front, of length 1 if they share it."""

    mdp: MDP
    available: Array
    reference: Reference
    target: Target  # With no leaves
    table: Array
    strayed: Array  # Whether the run took an illegal action


class _Found(Struct):
    done: Any
    gave_up: Any
    scores: Any  # [runs, 3]
    guesses: Any
    space: Workspace


def _workspace_types(mdp: MDP) -> Workspace:
    states = mdp.num_states
    return Workspace.types(states + 1, states + np.prod(mdp.next_state.shape[-3:]) + _SPARE_EDGES)


def new_workspace(mdp: MDP) -> Workspace:
    return kernel.wide_zeros(_workspace_types(mdp))


def reachable_scores(
    tables: Tables, count: Array, guesses: Array, space: Workspace
) -> tuple[dict[str, Array], Array, Workspace, Array]:
    """Of the first `count` runs: their metrics and next guesses, and whether it gave up on none."""
    found = _Found(
        done=jnp.int32(0),
        gave_up=jnp.bool_(False),
        scores=jnp.zeros((len(guesses), len(_NAMES)), guesses.dtype),
        guesses=guesses,
        space=space,
    )
    types = found.replace(space=_workspace_types(tables.mdp))
    one_lane = replace(cpu.host_processor(), width=1)
    found = kernel.repeat(_next_run, tables, found, count, one_lane, wide=types)
    scores = dict(zip(_NAMES, found.scores.T, strict=True))
    return scores, jnp.where(found.gave_up, guesses, found.guesses), found.space, ~found.gave_up


def _next_run(tables: Tables, found: _Found) -> _Found:
    run, states, target = found.done, tables.mdp.num_states, tables.target
    available, reference, table, strayed, guess = jax.tree.map(
        lambda rows: lookup(rows, run),
        (tables.available, tables.reference, tables.table, tables.strayed, found.guesses),
    )
    q, diverged = shown_table(table, available, target)
    errors = table_errors(q, reference, target) if target.has_error else (0, 0)
    q = jnp.where(available, q, -jnp.inf)
    chain = GreedyChain(mdp=tables.mdp, run=run, q=q, tolerance=reference.tolerance)
    guess = jnp.where(jnp.abs(guess) < 1e6 * chain.tolerance, guess, 0)  # Else its rounding counts.
    guess = jnp.pad(guess.astype(jnp.float64), (0, len(found.space.value) - states))

    budget = _LEAST_BUDGET + _BUDGET_PER_OUTCOME * tables.mdp.next_state[0].size
    skipped = diverged | strayed | found.gave_up
    space = walk_from_start(chain, found.space.replace(value=guess), budget, skipped)
    value = jnp.where(skipped, jnp.nan, space.value[states])

    return _Found(
        done=found.done + 1,
        gave_up=found.gave_up | (jnp.isnan(value) & ~skipped),
        scores=stored(found.scores, jnp.array([value, *errors]), run),
        guesses=stored(found.guesses, space.value[:states], run),
        space=space,
    )
