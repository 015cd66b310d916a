"""What keeps a value from being finite: an infeasible state, or a traced input that is invalid."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.chains.expectations import Unlisted
from jaxrl_tabular.model.feasibility import dead_ends, endangered_states, infeasible_states
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities, is_valid_choice
from jaxrl_tabular.planning.matrix_free.rounds import Rule


def lost_states(mdp: MDP, rule: Rule) -> Array | None:
    """[S]: those that are worth -inf under the rule; or None if there is known to be none."""
    storage: Any = mdp.storage
    if storage.survey.dead_ends is None:
        return None
    given = storage, mdp.legal, mdp.available
    if rule.policy is None:
        lost = infeasible_states(*given)
    else:
        lost = endangered_states(*given, action_probabilities(rule.policy, mdp.num_actions) > 0)
    return jnp.where(rule.average | (mdp.discount > 0), lost, dead_ends(*given[1:]))


def without_choice(available: Array) -> tuple[Array, Array]:
    """For states where no action is better than another: [S] actions, and [S, A] uniform logs."""
    named = available | ~available.any(axis=1, keepdims=True)
    logs = jnp.where(named, -jnp.log(named.sum(axis=1, keepdims=True)), -np.inf)
    return named.argmax(axis=1).astype(jnp.int32), logs


def is_valid(model: Unlisted, available: Array, rule: Rule) -> Array:
    assert model.storage.survey
    valid = model.storage.survey.valid & (model.discount >= 0) & (model.discount < np.inf)
    if rule.temperature is not None:
        valid &= (rule.temperature > 0) & (rule.temperature < np.inf)
    if rule.policy is not None:
        weights = action_probabilities(rule.policy, model.storage.actions)
        valid &= is_valid_choice(weights, available).all()
    return valid
