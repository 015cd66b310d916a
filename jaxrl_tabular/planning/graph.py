"""Questions that depend only on which outcomes are possible."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.planning.outcomes import Outcomes


def until_stable(update: Callable[[Any], Any], start: Any) -> Any:
    def step(carry: Any) -> Any:
        new = update(carry[0])
        same = jax.tree.map(jnp.array_equal, new, carry[0])
        return new, ~jnp.stack(jax.tree.leaves(same)).all()

    return lax.while_loop(lambda carry: carry[1], step, (start, jnp.bool_(True)))[0]


def can_reach(model: Outcomes, allowed: Array, goal: Array, *, or_end: bool = False) -> Array:
    """[S, ...]: where the [A, S, ...] actions `allowed` give some chance of reaching `goal`."""
    return until_stable(lambda near: near | (allowed & model.risks(near, or_end)).any(axis=0), goal)


def steer(model: Outcomes, allowed: Array, goal: Array, policy: Array) -> Array:
    """`policy`, changed outside `goal` to the actions likeliest to near it or an end."""

    def widen(carry: Any) -> Any:
        near, policy = carry
        chance = jnp.where(allowed, model.expect(model.successors(near, at_end=True)), 0)
        joins = ~near & (chance > 0).any(axis=0)
        return near | joins, jnp.where(joins, model.greedy(chance), policy)

    return until_stable(widen, (goal, policy))[1]


def can_surely_reach(model: Outcomes, goal: Array) -> Array:
    """[S]: where some policy reaches `goal` or an end with probability 1."""
    return until_stable(
        lambda region: can_reach(model, model.legal & ~model.risks(~region), goal, or_end=True),
        jnp.ones_like(goal),
    )


def largest_ahead(model: Outcomes, allowed: Array, marks: Array) -> Array:
    """[S]: the largest mark among the states that the actions `allowed` can lead to."""
    edges, own = allowed[None] & (model.probability > 0), marks[None, None]
    return until_stable(
        lambda top: jnp.maximum(
            top, jnp.where(edges, model.successors(top, own), own).max(axis=(0, 1))
        ),
        marks,
    )


def largest_behind(model: Outcomes, allowed: Array, marks: Array) -> Array:
    """[S]: the largest mark among the states that can lead here. No mark is below 0."""
    edges = allowed[None] & (model.probability > 0)
    return until_stable(
        lambda top: top.at[model.next_state].max(jnp.where(edges, top[None, None], 0), mode="drop"),
        marks,
    )


def end_components(model: Outcomes, allowed: Array) -> tuple[Array, Array]:
    """The largest sets of states in which the actions `allowed` can circle for ever.

    Gives the [A, S] actions that stay in their set, and for each state the last state of its set.
    """
    states, possible = jnp.arange(allowed.shape[1], dtype=jnp.int32), model.probability > 0

    def prune(carry: Any) -> Any:
        inner = until_stable(lambda kept: kept & ~model.risks(~kept.any(axis=0), True), carry[0])
        # Two states reach each other only if the same states lie ahead of them, and behind.
        ahead, behind = largest_ahead(model, inner, states), largest_behind(model, inner, states)
        parts = sum(model.successors(mark) != mark[None, None] for mark in (ahead, behind))
        return inner & ~(possible & (parts > 0)).any(axis=0), ahead

    return until_stable(prune, (allowed, states))
