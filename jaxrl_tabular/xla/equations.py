"""Solves a policy's equations, or their transpose: for ever, and over a horizon."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.xla.choices import normalised, weighted
from jaxrl_tabular.xla.linear import accelerated, eliminated, swept
from jaxrl_tabular.xla.listed import Listed
from jaxrl_tabular.xla.model import Model, Product

_MOST_ELIMINATED = 512  # States
_ROUNDINGS = 16  # Of its terms: the residual that iteration may leave
_TRUSTED = {np.dtype(np.float32): 1e-3, np.dtype(np.float64): 1e-6}  # By the arithmetic's floats
_FIRST_BUDGET, _MOST_PRODUCTS, _MOST_ROUNDS = 200, 2**15, 50


def policy_equations(
    model: Model, weights: Array, given: Array, transpose: bool
) -> tuple[Array, Array]:
    """A status, and the unknowns of `planning.equations` for these right-hand sides."""
    model = model.replace(valid=model.valid & (model.discount <= 1))
    weights, given = usable_weights(model, weights), given.astype(model.discount.dtype)
    if isinstance(model, Listed):  # Nothing that is asked for flows into a loop that never ends.
        weights = jnp.where(model.trapped(weights, model.discount == 1)[:, None], 0, weights)
    by_state, all_pairs = given[: model.states], given[model.states :].reshape(weights.shape)
    by_pair = jnp.where(model.available, all_pairs, 0)
    if transpose:
        pushed = model.discount * model.pushing(by_pair)(jnp.ones_like(by_state))
        x, solved = chain_solution(model, weights, by_state + pushed - by_pair.sum(axis=1), True)
        pairs = all_pairs + weights * x[:, None]
    else:
        x, solved = chain_solution(model, weights, by_state + weighted(weights, by_pair), False)
        change = model.discount * model.ahead(x) - x[:, None]
        pairs = all_pairs + jnp.where(model.available, change, 0)
    return model.status(solved), jnp.append(x, pairs)


def usable_weights(model: Model, weights: Array) -> Array:
    """Each row sums to 1, or to 0 and stops."""
    return normalised(jnp.where(model.available, weights, 0).astype(model.discount.dtype))


def chain_solution(model: Model, weights: Array, b: Array, transpose: bool) -> tuple[Array, Array]:
    """Values for the rewards `b`, or visits from that source; and whether they can be trusted."""
    if chain := model.chain(weights, _MOST_ELIMINATED):
        leak = 1 - model.discount + model.discount * chain[1]
        return eliminated(model.discount * chain[0], leak, b, transpose)
    return _by_iteration(model, _onward(model, weights, transpose), b)


def _onward(model: Model, weights: Array, transpose: bool) -> Product:
    """A policy that is certain needs the work of one action only."""
    step, acts = model.pushing if transpose else model.following, (weights > 0).any(axis=1)
    certain, mixed = step(weights.argmax(axis=1).astype(jnp.int32)), step(weights)

    def by_actions(x: Array) -> Array:
        return certain(jnp.where(acts, x, 0)) if transpose else jnp.where(acts, certain(x), 0)

    is_certain = ((weights > 0).sum(axis=1) <= 1).all()
    return lambda x: model.discount * lax.cond(is_certain, by_actions, mixed, x)


class _Refinement(Struct):
    x: Array
    size: Array  # Of each equation's terms
    excess: Array  # The largest residual, over what its state is allowed
    rounds: Array
    budget: Array


class _Solves(Struct):
    answer: _Refinement
    errors: _Refinement  # What the rounding of each equation adds up to
    count: Array


def _by_iteration(model: Model, onward: Product, b: Array) -> tuple[Array, Array]:
    """A residual counts once for each step to come. Near discount 1, a second solve counts them."""
    share, trusted = _ROUNDINGS * unit_roundoff(b), _TRUSTED[b.dtype]
    is_short = share <= trusted * (1 - model.discount)

    def solve(last: _Solves) -> _Solves:
        found = _refined(
            onward, jnp.where(last.count == 0, b, last.answer.size), share, model.valid
        )
        answer = lax.cond(last.count == 0, lambda: found, lambda: last.answer)
        return _Solves(answer=answer, errors=found, count=last.count + 1)

    def goes_on(last: _Solves) -> Array:
        return (last.count == 0) | (last.count == 1) & (last.answer.excess <= 1) & ~is_short

    first = _Solves(answer=_unrefined(b), errors=_unrefined(b), count=jnp.int32(0))
    solves = lax.while_loop(goes_on, solve, first)
    found, errors = solves.answer, solves.errors
    is_contained = (errors.excess <= 1) & (share * errors.x.max() <= trusted * found.size.max())
    return found.x, (found.excess <= 1) & (is_short | is_contained)


def _unrefined(b: Array) -> _Refinement:
    zeros, infinity = jnp.zeros_like(b), jnp.asarray(np.inf, b.dtype)
    budget = jnp.int32(_FIRST_BUDGET)
    return _Refinement(x=zeros, size=zeros, excess=infinity, rounds=jnp.int32(0), budget=budget)


def _refined(onward: Product, b: Array, share: float, valid: Array) -> _Refinement:
    def product(x: Array) -> Array:
        return x - onward(x)

    def improved(last: _Refinement) -> _Refinement:
        x = last.x
        size, residual = abs(b) + abs(x) + onward(abs(x)), b - product(x)
        # Where the answer is 0 or nearly, a share of it would ask for too much.
        allowed = share * (size + share * size.max()) + 2**20 * np.finfo(b.dtype).tiny
        excess = abs(residual / allowed).max()
        aim = jnp.maximum(allowed / 2, jnp.where(last.rounds < 2, 1e-4 * abs(residual).max(), 0))
        change, left = accelerated(product, residual, aim, jnp.where(excess > 1, last.budget, 0))
        fell_short = (left > 1) & (excess > 1)
        x += swept(product, residual, change, jnp.where(fell_short, last.budget // 2, 0))
        budget = jnp.where(fell_short, jnp.minimum(2 * last.budget, most), last.budget)
        return _Refinement(x=x, size=size, excess=excess, rounds=last.rounds + 1, budget=budget)

    def goes_on(last: _Refinement) -> Array:
        return valid & (last.excess > 1) & (last.rounds < _MOST_ROUNDS)

    most = max(min(2**26 // len(b), _MOST_PRODUCTS), _FIRST_BUDGET)
    return lax.while_loop(goes_on, improved, _unrefined(b))


def stage_equations(
    model: Model, weights: Array, given: Array, transpose: bool
) -> tuple[Array, Array]:
    """A status, and [H + 1, S]: values from the last step back, or visits from the first on."""
    given, steps = given.astype(model.discount.dtype), jnp.arange(len(weights), dtype=jnp.int32)

    def step(last: Array, row: Any) -> tuple[Array, Array]:
        own = model.at_step(row[0])
        onward = own.pushing if transpose else own.following
        total = row[2] + own.discount * onward(usable_weights(own, row[1]))(last)
        return total, total

    scan = functools.partial(lax.scan, step, reverse=not transpose)
    if transpose:
        found = jnp.vstack([given[0], scan(given[0], (steps, weights, given[1:]))[1]])
    else:
        found = jnp.vstack([scan(given[-1], (steps, weights, given[:-1]))[1], given[-1]])
    return model.replace(valid=model.valid.all()).status(True), found
