"""Derivatives of a fixed point, by the implicit function theorem.

What a change does to one backup of the known values is paid as a reward in the policy's chain.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.chains.equations import solution
from jaxrl_tabular.chains.stages import discounted_ahead, for_each_step, stage_solution
from jaxrl_tabular.core import checks
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.planning.estimate import Estimate
from jaxrl_tabular.planning.operators import Backup


def of_policy(mdp: MDP, policy: Any, found: Estimate) -> Estimate:
    """The values of a policy, which stays as it is unless it is differentiated itself."""
    if not checks.is_traced(mdp, policy):
        return found
    values, q = _jitted_fixed(mdp.unnamed(), action_probabilities(policy, mdp.num_actions), found)
    return found.replace(values=values, q=q)


def of_soft_policy(mdp: MDP, temperature: Any, found: Estimate) -> Estimate:
    if not checks.is_traced(mdp, temperature):
        return found
    values, q, log_policy = _jitted_soft(mdp.unnamed(), temperature, found)
    return found.replace(values=values, q=q, advantage=log_policy)


@jax.custom_jvp
def _fixed(mdp: MDP, weights: Array, found: Estimate) -> tuple[Array, Array]:
    return found.values, found.q


@_fixed.defjvp
def _differentiate_fixed(primals: Any, tangents: Any) -> Any:
    mdp, weights, found = primals
    values, q = _fixed(*primals)  # Through itself, so that higher derivatives are right
    bonus = (tangents[1] * _finite(q)).sum(axis=1)
    change, change_of_q, _ = _propagated(mdp, tangents[0], weights, values, bonus, found, free=True)
    return (values, q), (change, change_of_q)


@jax.custom_jvp
def _soft(mdp: MDP, temperature: Array, found: Estimate) -> tuple[Array, Array, Array]:
    return found.values, found.q, found.advantage


@_soft.defjvp
def _differentiate_soft(primals: Any, tangents: Any) -> Any:
    mdp, temperature, found = primals
    values, q, log_policy = _soft(*primals)
    weights, logs = jnp.exp(log_policy), _finite(log_policy)
    bonus = -tangents[1] * (weights * logs).sum(axis=1)
    change, change_of_q, advantage = _propagated(
        mdp, tangents[0], weights, values, bonus, found, free=False
    )
    change_of_logs = jnp.where(q == -jnp.inf, 0, advantage - tangents[1] * logs) / temperature
    return (values, q, log_policy), (change, change_of_q, change_of_logs)


@jax.custom_jvp
def of_stages(
    mdp: MDP, weights: Array, final: Array, values: Array, q: Array, converged: Array
) -> tuple[Array, Array]:
    """[H + 1, S] values and [H, S, A] Q of a policy for each step."""
    return values, q


@of_stages.defjvp
def _differentiate_stages(primals: Any, tangents: Any) -> Any:
    mdp, weights, *_, converged = primals
    values, q = of_stages(*primals)
    bonus = (tangents[1] * _finite(q)).sum(axis=2)
    return (values, q), _by_stages(
        mdp, tangents[0], weights, values, q, bonus, tangents[2], converged
    )


@jax.custom_jvp
def of_soft_stages(
    mdp: MDP, temperature: Any, final: Array, values: Array, q: Array, logs: Array, converged: Array
) -> tuple[Array, Array, Array]:
    """With the log of the policy."""
    return values, q, logs


@of_soft_stages.defjvp
def _differentiate_soft_stages(primals: Any, tangents: Any) -> Any:
    mdp, temperature, *_, converged = primals
    values, q, log_policy = of_soft_stages(*primals)
    weights, logs = jnp.where(q == -jnp.inf, 0, jnp.exp(log_policy)), _finite(log_policy)
    bonus = -tangents[1] * (weights * logs).sum(axis=2)
    change, change_of_q = _by_stages(
        mdp, tangents[0], weights, values, q, bonus, tangents[2], converged
    )
    advantage = change_of_q - change[:-1, :, None] - tangents[1] * logs
    return (values, q, log_policy), (
        change,
        change_of_q,
        jnp.where(q == -jnp.inf, 0, advantage) / temperature,
    )


def _by_stages(
    mdp: MDP,
    moved: MDP,
    weights: Array,
    values: Array,
    q: Array,
    bonus: Array,
    final: Array,
    converged: Array,
) -> tuple[Array, Array]:
    """The changes of V and Q. `final` is that of the final values."""

    def backed_up(mdp: MDP) -> Array:
        return for_each_step(mdp, lambda one, later: Backup.of(one).q(later), _finite(values[1:]))

    direct, poison = jax.jvp(backed_up, (mdp,), (moved,))[1], jnp.where(converged, 1, jnp.nan)
    lost = values == -jnp.inf
    weights = jnp.where(lost[:-1, :, None] | (q == -jnp.inf), 0, weights)
    sides = jnp.where(lost, 0, jnp.vstack([bonus + (weights * direct).sum(axis=2), final]))
    change = poison * stage_solution(mdp, weights, poison * sides)
    onward = for_each_step(mdp, discounted_ahead, change[1:])
    return change, jnp.where(q == -jnp.inf, 0, direct + onward)


_jitted_fixed, _jitted_soft = jax.jit(_fixed), jax.jit(_soft)


def _finite(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def _propagated(
    mdp: MDP,
    moved: MDP,
    weights: Array,
    values: Array,
    bonus: Array,
    found: Estimate,
    *,
    free: bool,
) -> tuple[Array, Array, Array]:
    """The changes of V, Q and the advantages. They are NaN if the answer was not trusted."""
    direct = jax.jvp(lambda mdp: Backup.of(mdp).q(_finite(values)), (mdp,), (moved,))[1]
    backup, counts = Backup.of(mdp), ~found.endless
    weights = jnp.where(counts[:, None] & backup.available, weights, 0)
    # On both sides, so that it shows in forward and in reverse mode
    poison = jnp.where(found.converged, 1, jnp.nan)
    sides = poison * jnp.where(counts, bonus, 0), poison * direct
    change, advantage = (poison * x for x in solution(mdp, weights, *sides, free=free))
    change_of_q = direct + mdp.discount * backup.storage.ahead(change)
    return change, jnp.where(found.q == -jnp.inf, 0, change_of_q), advantage
