"""What the built-in metrics are computed from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core.numerics import Counter, float_type
from jaxrl_tabular.metrics.greedy_value import Layout, greedy_choice, greedy_value, start_value
from jaxrl_tabular.metrics.planned import evaluated
from jaxrl_tabular.metrics.projection import Projection
from jaxrl_tabular.metrics.references import Reference, available_entries
from jaxrl_tabular.metrics.table_errors import table_errors
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.targets import OptimalPolicy, Target, with_shape
from jaxrl_tabular.planning.asking import goal_of
from jaxrl_tabular.planning.operators import Backup


def shown_table(table: Array, available: Array, target: Target) -> tuple[Array, Array]:
    """A learner's table, with illegal actions ruled out; and whether it has diverged."""
    if with_shape(target, table.shape, available.shape).table_name == "table":
        is_lost = jnp.isnan(table) | (table == jnp.inf)  # In its own layout, -inf may be illegal.
        return table, (is_lost & available_entries(available, table.shape)).any()
    if table.ndim == 1:
        return table, ~jnp.isfinite(table).all()
    available = jnp.broadcast_to(available, table.shape)
    ruled_out = 0 if isinstance(target, OptimalPolicy) else -jnp.inf
    return jnp.where(available, table, ruled_out), (available & ~jnp.isfinite(table)).any()


class Totals(NamedTuple):
    """A metric may read those that its entry needs. The others may be None."""

    steps: Array
    reward: Array
    regret: Array
    episodes: Counter
    episode_return: Array  # Of the latest episode, or NaN before one has ended
    episode_length: Array


class Errors(NamedTuple):
    largest: Array
    rms: Array


class Evaluation(NamedTuple):
    start_value: Array
    guess: Array  # [S] values, from which the next log point's evaluation starts


@dataclass(frozen=True)
class ScoredRun:
    """One run at one log point. What is costly is computed once, and only if a metric reads it."""

    mdp: MDP
    available: Array
    target: Target
    reference: Reference  # Only for the metrics that need planning
    layout: Layout | None  # If the model is stored, and policies are valued
    read_table: Callable[[], Array]
    totals: Totals
    strayed: Array  # Whether the run has taken an illegal action
    guess: Array

    @functools.cached_property
    def table(self) -> Array:
        """The learner's own, in which an illegal action may have any value."""
        return self.read_table().astype(float_type())

    @property
    def projection(self) -> Projection:
        assert self.reference.projection
        return self.reference.projection

    @functools.cached_property
    def errors(self) -> Errors:
        tables = jnp.atleast_1d(self.table, self.reference.table, self.reference.counted)
        return Errors(*table_errors(self.target.criterion.average, *tables))

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        """Of the greedy policy, or of the given one in prediction."""
        mdp, table, reference, guess = self.mdp, self.table, self.reference, self.guess
        if reference.policy_value is not None:
            return Evaluation(reference.policy_value, guess)
        if table.ndim == 1:
            return Evaluation(start_value(mdp, reference.table), guess)
        average, horizon = self.target.criterion.average, self.target.criterion.horizon
        if average or (mdp.storage.is_listed and not horizon):
            tolerance = jnp.where(self.strayed, jnp.nan, reference.tolerance)
            assert self.layout
            model, words = (mdp, self.available, self.layout.is_shared), self.layout.words
            return Evaluation(*greedy_value(average, *model, table, guess, tolerance, words))
        shown, failed = shown_table(table, self.available, self.target)
        if horizon:
            value = _value_within_horizon(mdp, shown)
        else:
            found = evaluated(mdp, goal_of(), greedy_choice(mdp, table))
            value, failed = start_value(mdp, found.answer.values), failed | ~found.converged
        return Evaluation(jnp.where(failed | self.strayed, jnp.nan, value), guess)


def _value_within_horizon(mdp: MDP, table: Array) -> Array:
    backup = Backup.of(mdp)

    def step_back(values: Array, q: Array) -> tuple[Array, None]:
        return (greedy_choice(mdp, q) * backup.q(values)).sum(axis=1), None

    return start_value(mdp, lax.scan(step_back, jnp.zeros_like(mdp.start), table, reverse=True)[0])
