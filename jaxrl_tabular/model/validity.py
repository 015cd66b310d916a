"""Traced numbers cannot raise an error, so a model that they make invalid gives NaN instead."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.steps import legal_next, over_steps


def is_valid(mdp: MDP) -> Array:
    """What validation asks of a concrete model."""
    return _is_valid(lax.stop_gradient(mdp.unnamed()), mdp.legal)


def is_valid_stack(stack: MDP) -> Array:
    """Of a model that varies in time, in which each step goes on in the next one's states."""
    return over_steps(_is_valid, lax.stop_gradient(stack), legal_next(stack)).all()


@jax.jit
def _is_valid(mdp: MDP, later: Array) -> Array:
    valid = mdp.storage.is_valid(mdp.available, ~later.any(axis=1)) & is_valid_start(mdp)
    valid &= (mdp.discount >= 0) & (mdp.discount < jnp.inf)
    if mdp.time_limit is not None:
        valid &= mdp.time_limit >= 1
    if mdp.reward_std is not None:
        valid &= ((mdp.reward_std >= 0) & (mdp.reward_std < jnp.inf)).all()
    return valid


def is_valid_start(mdp: MDP) -> Any:
    if not checks.is_traced(mdp.start, mdp.legal):
        return True
    start, terminal = mdp.start, ~mdp.legal.any(axis=1)
    is_distribution = (start >= 0).all() & sums_to_one(start.sum(), len(start))
    return is_distribution & ~(terminal & (start > 0)).any()


def spoiled_unless(valid: Array, mdp: MDP) -> MDP:
    """A discount of NaN marks the model: every step then pays NaN, and no planner converges."""
    discount = mdp.discount * jnp.where(valid, 1, jnp.nan)
    return mdp._changed(discount=discount, start=jnp.where(valid, mdp.start, 1 / mdp.num_states))
