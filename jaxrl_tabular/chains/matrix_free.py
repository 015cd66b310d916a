"""Solves a chain's equations from nothing but their product with a vector, on any device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.chains.expectations import Unlisted, under, weighted
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct

Product = Callable[[Array], Array]
_ROUNDINGS = 16  # Of its terms: the residual that a derivative's equations may be left with
_TRUSTED, _STEPS_FOR_A_ROUND, _MOST_ROUNDS = 1e-3, 200, 50


class _Krylov(Struct):
    x: Array
    residual: Array
    direction: Array
    best: Array  # The `x` so far whose largest residual is least
    least: Array
    steps: Array


def accelerated(product: Product, b: Array, allowed: Array, budget: Array) -> tuple[Array, Array]:
    """An x for which `product(x)` comes within `allowed` of b, in about `budget` products at most.

    Also gives the largest residual over what is allowed. It is BiCGSTAB (van der Vorst, 1992), with
    each state in units of its own `allowed`, so that no large one drowns the others.
    """
    misfit = jnp.abs(b / allowed).max()
    unit = allowed * jnp.maximum(misfit, 1)
    # Any vector serves that is not orthogonal to what matters, so take one without a pattern.
    shadow = (jnp.arange(len(b), dtype=jnp.uint32) * jnp.uint32(2654435761) >> 16) / 2.0**16 + 0.1

    def half_step(turn: Array, last: Any) -> Any:
        """The two products of a step are turns of one loop, so that only one is compiled."""
        state, along = last
        given = jnp.where(turn == 0, state.direction, state.residual)
        image = product(unit * given) / unit
        top = jnp.where(turn == 0, shadow, image)
        length = (top * state.residual).sum() / (top * image).sum()
        residual = state.residual - length * image
        beta = (shadow * residual).sum() / (shadow * along).sum() / length
        direction = residual + beta * (state.direction - length * along)
        x, size = state.x + length * given, jnp.abs(residual).max()
        state = _Krylov(
            x=x,
            residual=residual,
            direction=jnp.where(turn == 0, state.direction, direction),
            best=jnp.where(size < state.least, x, state.best),
            least=jnp.where(size < state.least, size, state.least),
            steps=state.steps + 1,
        )
        return state, image

    def goes_on(last: Any) -> Array:
        state = last[0]
        return (state.least * misfit > 1) & (state.steps < budget) & jnp.isfinite(state.x.sum())

    zeros, first = jnp.zeros_like(b), b / unit
    state = _Krylov(
        x=zeros,
        residual=first,
        direction=first,
        best=zeros,
        least=jnp.ones((), b.dtype),
        steps=jnp.int32(0),
    )
    state = lax.while_loop(
        goes_on, lambda last: half_step(last[0].steps % 2, last), (state, first)
    )[0]
    return unit * state.best, state.least * misfit


def swept(product: Product, b: Array, x: Array, count: Array, share: Any = 1) -> Array:
    """Plain backups, each taken by this `share`. They are slow, but cannot break down."""
    return lax.fori_loop(0, count, lambda _, x: x + share * (b - product(x)), x)


def solved(model: Unlisted, used: Array, weights: Array, given: Array, transpose: bool) -> Array:
    """Solves the system of `equations.solution`, or its transpose. NaN if that is not trusted."""
    storage, states = model.storage.onward(used), len(weights)
    by_state, by_pair = given[:states], jnp.where(used, given[states:].reshape(weights.shape), 0)
    untouched = jnp.where(used, 0, given[states:].reshape(weights.shape))
    is_certain, actions = ((weights > 0).sum(axis=1) <= 1).all(), weights.argmax(axis=1)
    acts = (weights > 0).any(axis=1)

    def pulled(per_pair: Array, actions: Array | None = None) -> Array:
        ahead = jax.vjp(lambda x: storage.ahead(x, actions), by_state)[1]
        return model.discount * ahead(per_pair)[0]

    def onward(x: Array) -> Array:
        if transpose:
            few, many = (
                lambda: pulled(jnp.where(acts, x, 0)[:, None], actions),
                lambda: pulled(weights * x[:, None]),
            )
        else:
            few, many = (
                lambda: jnp.where(acts, under(model, actions.astype(jnp.int32), x), 0),
                lambda: under(model, weights, x),
            )
        return lax.cond(is_certain, few, many)

    if transpose:
        x = _refined(onward, by_state + pulled(by_pair) - by_pair.sum(axis=1), model.discount)
        return jnp.append(x, untouched + by_pair + weights * x[:, None])
    x = _refined(onward, by_state + weighted(weights, by_pair), model.discount)
    change = model.discount * storage.ahead(x) - x[:, None]
    return jnp.append(x, untouched + jnp.where(used, by_pair + change, 0))


def _refined(onward: Product, b: Array, discount: Array) -> Array:
    share = _ROUNDINGS * unit_roundoff(b)

    def product(x: Array) -> Array:
        return x - onward(x)

    def improved(last: Any) -> Any:
        x, _, rounds = last
        size = jnp.abs(b) + jnp.abs(x) + onward(jnp.abs(x))
        # Where the answer is 0 or nearly, a share of it would ask for too much.
        allowed = share * (size + share * size.max()) + 2**20 * jnp.finfo(b.dtype).tiny
        residual = b - product(x)
        misfit = jnp.abs(residual / allowed).max()
        aim = jnp.maximum(allowed / 2, (rounds < 2) * 1e-4 * jnp.abs(residual).max())
        change, left = accelerated(product, residual, aim, _STEPS_FOR_A_ROUND * (misfit > 1))
        sweeps = _STEPS_FOR_A_ROUND // 4 * ((left > 1) & (misfit > 1))
        return x + swept(product, residual, change, sweeps), misfit, rounds + 1

    first = jnp.zeros_like(b), jnp.asarray(jnp.inf, b.dtype), jnp.int32(0)
    x, misfit, _ = lax.while_loop(lambda x: (x[1] > 1) & (x[2] < _MOST_ROUNDS), improved, first)
    return jnp.where((misfit <= 1) & (share <= _TRUSTED * (1 - discount)), x, jnp.nan)
