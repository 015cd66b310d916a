"""What the players of a game earn under their greedy policies, and could earn by deviating."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.engines.operations import chosen, has_tangent, of_chosen, zero_tangents
from jaxrl_tabular.metrics.greedy_value import start_value
from jaxrl_tabular.metrics.planned import evaluated
from jaxrl_tabular.metrics.references import optimum
from jaxrl_tabular.metrics.scores import Evaluation, Totals
from jaxrl_tabular.model.game import Game, faced_by
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.targets import Criterion
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.planning.asking import goal_of
from jaxrl_tabular.planning.operators import Backup, greedy_policy


@dataclass(frozen=True)
class ScoredGame:
    """Like a `ScoredRun`, with an entry for each player."""

    game: Game
    criteria: tuple[Criterion, ...]
    tables: Sequence[Array]  # As results show them
    given: Sequence[Any]  # The policy of each player that has one, and otherwise None
    totals: Totals
    failed: Array  # Whether the run has diverged, or is not to be scored
    guess: Array

    @functools.cached_property
    def _policies(self) -> list[Array]:
        """[S, Ai] probabilities, or [H, S, Ai]"""
        return [
            _greedy(table) if policy is None else action_probabilities(policy, count)
            for table, policy, count in zip(
                self.tables, self.given, self.game.action_counts, strict=True
            )
        ]

    def _values(self, *, deviating: bool) -> Array:
        return _start_values(self.criteria, deviating, self.game, self._policies, self.failed)

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self._values(deviating=False), self.guess)

    @property
    def best_response_gap(self) -> Array:
        best, own = self._values(deviating=True), self.evaluation.start_value
        return jnp.where(best <= own, 0, best - own)


def require_finite_values(task: Task, criterion: Criterion) -> None:
    if task.is_known and criterion == Criterion() and task.discount == 1 and not task.can_terminate:
        raise ValueError(
            "policy_value and best_response_gap are infinite at discount 1 in a game that cannot "
            "terminate, since they refer to it without its time limit; lower the discount, or "
            'record only "reward" and "episodes"'
        )


def _greedy(table: Array) -> Array:
    rows = table.reshape(-1, table.shape[-1]).astype(float_type())
    return greedy_policy(rows, share_ties=True).reshape(table.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _start_values(
    criteria: tuple[Criterion, ...], deviating: bool, game: Game, policies: Any, failed: Array
) -> Array:
    """Runs are taken one by one, since most have no ties, and their MDPs are then far smaller."""
    planned = functools.partial(_planned, criteria, deviating)

    @sequential_vmap
    def of_run(game: Game, policies: list[Array], failed: Array) -> Array:
        def scored() -> Array:
            if any(criterion.horizon for criterion in criteria):
                return planned(game, policies)
            is_pure = jnp.stack([(x.max(axis=1) == 1).all() for x in policies]).all()
            actions = [greedy_policy(x) for x in policies]
            return lax.cond(
                is_pure, lambda: planned(game, actions), lambda: planned(game, policies)
            )

        return lax.cond(failed, lambda: jnp.full(len(criteria), jnp.nan, float_type()), scored)

    return of_run(game, policies, failed)


def _differentiate(criteria: Any, deviating: bool, primals: Any, tangents: Any) -> Any:
    (leaves, structure), changes = jax.tree.flatten(primals[:2]), jax.tree.leaves(tangents[:2])
    values, varied = _start_values(criteria, deviating, *primals), has_tangent(changes)
    if not any(varied):
        return values, zero_tangents(values)
    some = of_chosen(
        lambda x: _planned(criteria, deviating, *structure.unflatten(x)), leaves, varied
    )
    return values, jax.jvp(some, [chosen(leaves, varied)], [chosen(changes, varied)])[1]


_start_values.defjvp(_differentiate, symbolic_zeros=True)


def _planned(criteria: Sequence[Criterion], deviating: bool, game: Game, policies: Any) -> Array:
    """[N]: each one's value, or that of its best response."""
    horizon = next((x.horizon for x in criteria if x.horizon), None)
    values = []
    for player, criterion in enumerate(criteria):
        kept = [None if deviating and i == player else x for i, x in enumerate(policies)]
        if horizon:
            values.append(_within_horizon(player, game, kept, horizon))
            continue
        mdp = faced_by(player, game, kept)
        if deviating or criterion.average:
            best = optimum(mdp, criterion)
            found, converged = best.values, best.converged
        else:
            own = evaluated(mdp, goal_of(), np.zeros(mdp.num_states, np.int32))
            found, converged = own.answer.values, own.converged
        value = start_value(mdp, found) if found.ndim else found
        values.append(jnp.where(converged, value, jnp.nan))
    return jnp.stack(values)


def _within_horizon(player: int, game: Game, policies: list[Any], horizon: int) -> Array:
    def step_back(values: Array, step: Array) -> tuple[Array, None]:
        now = [x[step] if x is not None and x.ndim == 3 else x for x in policies]
        mdp = faced_by(player, game, now)
        q = jnp.where(mdp.legal, Backup.of(mdp).q(values), -jnp.inf)
        return jnp.where(mdp.legal.any(axis=1), q.max(axis=1), 0), None

    last = jnp.zeros_like(game.start)
    return start_value(game, lax.scan(step_back, last, jnp.arange(horizon), reverse=True)[0])
