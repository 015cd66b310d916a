"""Scores a batch of runs on a CPU, evaluating only the states that each greedy policy reaches.

The search is scalar code in float64, which the fused engine's compiler turns into one native call.
It gives up at about the cost of solving for all states and runs at once, as `greedy_value` does.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.compiler.launch.routine import Routine
from jaxrl_tabular.core import machine
from jaxrl_tabular.core.numerics import lookup, stored
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.metrics.reachable.walk import walk_from_start
from jaxrl_tabular.metrics.reachable.workspace import GreedyChain, Workspace
from jaxrl_tabular.metrics.references import Reference
from jaxrl_tabular.metrics.scores import shown_table, table_errors
from jaxrl_tabular.model.mdp import MDP

_LEAST_BUDGET, _BUDGET_PER_OUTCOME, _SPARE_EDGES = 2**17, 16, 2**17
_NAMES = "policy_value", "value_error", "rms_error"


class _Fixed(Struct):
    """Each array has an axis of runs in front, of length 1 if they share it."""

    mdp: MDP
    available: Array
    reference: Reference
    learner: Learner
    order: Array  # The runs to score
    x64: bool = static()  # The mode that the learner expects


class _Found(Struct):
    done: Any
    gave_up: Any
    scores: Any  # [runs, 3]
    guesses: Any
    space: Workspace


class Search:
    def __init__(
        self,
        mdp: MDP,
        available: Any,
        reference: Reference,
        learner: Learner,
        runs: np.ndarray,
    ) -> None:
        """`reference` and `learner` have a row for each run of the batch, and the model may."""
        model = jax.tree.map(np.asarray, (mdp, available))
        mdp, available = model if mdp.discount.ndim else jax.tree.map(lambda x: x[None], model)
        order: Any = np.resize(runs.astype(np.int32), len(reference.table))
        self._fixed = _Fixed(
            mdp=mdp,
            available=available,
            reference=reference,
            learner=learner,
            order=order,
            x64=jax.enable_x64.value,
        )
        self._count, states = len(runs), mdp.num_states
        self._space = Workspace.empty(states + 1, states + mdp.next_state[0].size + _SPARE_EDGES)

    def prepare(self, *like_those_scored: Any) -> None:
        """Begin to compile, if that is not done."""
        arguments = self._arguments(*like_those_scored)
        machine.in_background(lambda: Routine.of(_next_run, *arguments))

    def scores(self, memory: Any, strayed: Any, guess: Any) -> tuple[dict[str, Any], Any] | None:
        """The metrics of the tables and the next guesses, or None if it gives up on any run."""
        *_, found = arguments = self._arguments(memory, strayed, guess)
        if not (routine := Routine.of(_next_run, *arguments)):
            return None
        routine(*arguments, count=self._count)
        scores = dict(zip(_NAMES, found.scores.T, strict=True))
        return None if found.gave_up else (scores, found.guesses)

    def _arguments(self, memory: Any, strayed: Any, guess: Any) -> tuple[Any, Any, Any, _Found]:
        found = _Found(
            done=np.zeros((), np.int32),
            gave_up=np.zeros((), bool),
            scores=np.zeros((len(guess), len(_NAMES)), guess.dtype),
            guesses=np.array(guess),
            space=self._space,
        )
        return self._fixed, memory, strayed, found


def _next_run(fixed: _Fixed, memory: Any, strayed: Array, found: _Found) -> _Found:
    run, states = lookup(fixed.order, found.done), fixed.mdp.num_states
    available, reference, learner, memory, strayed, guess = jax.tree.map(
        lambda rows: lookup(rows, run),
        (fixed.available, fixed.reference, fixed.learner, memory, strayed, found.guesses),
    )
    with jax.enable_x64(fixed.x64):
        (q, diverged), target = shown_table(available, learner, memory), learner.target()
        errors = table_errors(q, reference, target) if target.has_error else (0, 0)
    q = jnp.where(available, q, -jnp.inf)
    chain = GreedyChain(mdp=fixed.mdp, run=run, q=q, tolerance=reference.tolerance)
    guess = jnp.where(jnp.abs(guess) < 1e6 * chain.tolerance, guess, 0)  # Else its rounding counts.
    guess = jnp.pad(guess.astype(jnp.float64), (0, len(found.space.value) - states))

    budget = _LEAST_BUDGET + _BUDGET_PER_OUTCOME * fixed.mdp.next_state[0].size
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
