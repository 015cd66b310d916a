"""A finite horizon's equations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.chains.policies import Policy, policy_of, read_choice
from jaxrl_tabular.chains.rows import Rows, Table, read, read_model, table_of
from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.compiler.routines import Floats, Record, copied, filled, floats, spend
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.steps import varies

_OUTCOMES_AT_ONCE = 2**22
INVALID, VALID, REACHES_DEAD_END = range(3)


class Steps(Record):
    """As `run` takes it. The rows of a stack are those of one step after another."""

    horizon: int
    states: int  # Of one step
    varies: bool
    discounts: Floats  # For each step, if the model varies
    discount_errors: Floats

    def enter(self, rows: Rows, step: int) -> int:
        """Gives `rows` this step's discount, and the number of its first state there."""
        rows.discount = self.discounts[step * self.varies]
        rows.rounding.discount = self.discount_errors[step * self.varies] * (rows.discount != 1)
        return step * self.varies * self.states


def table_and_steps(mdp: MDP, horizon: int) -> tuple[Table, Steps]:
    discounts, rounded = (checks.numeric_array("it", x) for x in (mdp.discount, mdp.rounded))
    table, states = table_of(mdp), mdp.num_states
    if varies(mdp):
        # One that is out of range must show.
        xp = namespace(discounts)
        discount = xp.where(((discounts >= 0) & (discounts < np.inf)).all(), discounts[0], np.nan)
        table = replace(
            table,
            states=horizon * states,
            discount=discount.astype(discounts.dtype),
            rounded=rounded.max(axis=0),
        )
    each = {"discounts": discounts.reshape(-1), "discount_errors": rounded[..., 2].reshape(-1)}
    return table, Steps(horizon=horizon, states=states, varies=varies(mdp), **each)


def for_each_step(mdp: MDP, function: Callable[[MDP, Array], Array], values: Array) -> Array:
    """Many steps go at once. In reverse mode, adding their shares in turn would lose digits."""
    if varies(mdp):
        return jax.vmap(function)(mdp, values)
    count = max(_OUTCOMES_AT_ONCE // math.prod(mdp.storage.shape), 1)
    return lax.map(partial(function, mdp), values, batch_size=count)


def discounted_ahead(mdp: MDP, values: Array) -> Array:
    return mdp.discount * mdp.storage.onward(mdp.available).ahead(values)


def stage_solution(mdp: MDP, weights: Array, bonus: Array) -> Array:
    """[H + 1, S]: each step's bonus, plus the discounted next values under its `weights`."""

    def sides(values: Array) -> Array:
        onward = (weights * for_each_step(mdp, discounted_ahead, values[1:])).sum(axis=2)
        return values - jnp.pad(onward, ((0, 1), (0, 0)))

    def solved(transpose: bool, _: Any, given: Array) -> Array:
        if not mdp.storage.is_listed:
            return _step_by_step(mdp, weights, given, transpose)
        like, model = (
            jax.ShapeDtypeStruct(given.shape, given.dtype),
            table_and_steps(mdp, len(weights)),
        )
        status, (answer,) = run(_add_up, *model, weights, transpose, given, like)
        return jnp.where(status == 1, answer, math.nan)

    return lax.custom_linear_solve(sides, bonus, partial(solved, False), partial(solved, True))


def _step_by_step(mdp: MDP, weights: Array, given: Array, transpose: bool) -> Array:
    """`_add_up` as array code, for a model that has no lists."""

    def step(last: Array, row: Any) -> tuple[Array, Array]:
        onward, pulled = jax.vjp(lambda x: (row[0] * discounted_ahead(mdp, x)).sum(axis=1), last)
        total = row[1] + (pulled(last)[0] if transpose else onward)
        return total, total

    if transpose:
        return jnp.vstack([given[0], lax.scan(step, given[0], (weights, given[1:]))[1]])
    return jnp.vstack(
        [lax.scan(step, given[-1], (weights, given[:-1]), reverse=True)[1], given[-1]]
    )


def stage_visits(
    mdp: MDP, start: Any, policy: Any, per_step: bool, horizon: int
) -> tuple[Any, Any]:
    """A status, and the [H, S, A] discounted visits."""
    like = jax.ShapeDtypeStruct((horizon, *mdp.legal.shape[-2:]), float_type())
    status, (visits,) = run(
        _visit, *table_and_steps(mdp, horizon), policy_of(policy), per_step, start, like
    )
    if checks.is_traced(mdp, start, policy):
        weights = action_probabilities(policy, mdp.num_actions)
        visits = _differentiable(
            mdp.unnamed(), start, jnp.broadcast_to(weights, like.shape), visits
        )
    return status, visits


@jax.custom_jvp
def _differentiable(mdp: MDP, start: Array, weights: Array, visits: Array) -> Array:
    return visits


@_differentiable.defjvp
def _differentiate(primals: Any, tangents: Any) -> Any:
    def plainly(mdp: MDP, start: Array, weights: Array) -> Array:
        source = jnp.pad(start[None], ((0, len(weights)), (0, 0)))
        available = jax.vmap(lambda x: x.available)(mdp) if varies(mdp) else mdp.available[None]
        weights = jnp.where(available, weights, 0)
        (states,) = jax.linear_transpose(partial(stage_solution, mdp, weights), source)(source)
        return states[:-1, :, None] * weights

    return _differentiable(*primals), jax.jvp(plainly, primals[:3], tangents[:3])[1]


def inverse_totals(rows: Rows) -> Floats:
    inverse = floats(rows.states * rows.actions)
    for pair in range(rows.states * rows.actions):
        total = rows.total(pair)
        inverse[pair] = 1 / total if total > 0 else 0.0
    return inverse


def _add_up(
    table: Table, steps: Steps, weights: Floats, transpose: bool, given: Floats, answer: Floats
) -> int:
    """Values from the last step back, or visits from the first on."""
    rows, states, actions, size = read(table), steps.states, table.actions, table.states + 1
    last, sums = filled(floats(size), size, 0.0), filled(floats(size), size, 0.0)
    inverse = inverse_totals(rows)
    for turn in range(steps.horizon + 1):
        step = turn if transpose else steps.horizon - turn
        copied(sums, states, given[step * states :])
        acting = min(max(step - transpose, 0), steps.horizon - 1)
        first, taken = steps.enter(rows, acting) * actions, weights[acting * states * actions :]
        for state in range(states if turn > 0 else 0):
            for own in range(state * actions, (state + 1) * actions):
                if taken[own] > 0 and rows.reward[first + own] > -math.inf:
                    share = taken[own] * rows.discount * inverse[first + own]
                    if transpose:
                        rows.push(first + own, share * last[state], sums)
                    else:
                        sums[state] += share * rows.weighted_sum(first + own, last)
        copied(answer[step * states :], states, sums)
        last, sums = sums, last
        spend(rows.work * states // rows.states)
    return 0 + rows.valid


def _visit(
    table: Table, steps: Steps, policy: Policy, per_step: bool, start: Floats, visits: Floats
) -> int:
    rows, states, actions = read_model(table), steps.states, table.actions
    size = table.states + 1
    now, later = filled(floats(size), size, 0.0), filled(floats(size), size, 0.0)
    copied(now, states, start)
    weights, valid, inverse = floats(actions), rows.valid, inverse_totals(rows)
    is_stranded = False
    for step in range(steps.horizon):
        first = steps.enter(rows, step)
        filled(later, states, 0.0)
        for state in range(states):
            row = step * states + state
            is_stranded = is_stranded or (now[state] > 0 and rows.dead_end[first + state])
            valid = (
                read_choice(rows, first + state, policy, row if per_step else state, weights)
                and valid
            )
            for action in range(actions):
                visits[row * actions + action] = share = now[state] * weights[action]
                if share > 0:
                    pair = (first + state) * actions + action
                    rows.push(pair, share * rows.discount * inverse[pair], later)
        now, later = later, now
        spend(rows.work * states // rows.states)
    if not valid:
        return INVALID
    return REACHES_DEAD_END if is_stranded else VALID
