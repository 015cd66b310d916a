"""Errors of a linear value function, weighted by where the behaviour spends its time."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import on_device
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.behaviour import require_coverage
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.model.policies import action_probabilities, checked_features, checked_policy
from jaxrl_tabular.model.targets import LinearValues
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.planning.distributions import stationary_distribution

# Of a feature that the others explain to within so many roundings, nothing is left.
_ROUNDINGS = 16


class Projection(Struct):
    shares: Array  # [S]
    basis: Array  # [S, d]: orthonormal under `shares`, and multiplied by them
    policy: Array  # [S, A]

    @classmethod
    def of(cls, mdp: MDP, target: LinearValues) -> Self:
        shares = stationary_distribution(mdp, target.acting)
        policy = action_probabilities(checked_policy(target.policy, mdp), mdp.num_actions)
        root, basis = _weighted_basis(shares, target.features)
        return cls(shares=shares, basis=(root * basis).astype(float_type()), policy=policy)

    def _errors(self, table: Array, values: Array) -> Array:
        return jnp.where(jnp.isfinite(values) | (self.shares > 0), table - values, 0)

    def value_error(self, table: Array, values: Array) -> Array:
        return _norm(jnp.sqrt(self.shares) * self._errors(table, values))

    def bellman_error(self, mdp: MDP, table: Array, values: Array) -> Array:
        """Projected. That of a table is that of its difference from the exact `values`."""
        error = self._errors(table, values)
        ahead = mdp.storage.onward(mdp.available & (self.policy > 0)).ahead(error)
        residual = error - mdp.discount * (self.policy * ahead).sum(axis=1)
        return _norm((self.basis * residual[:, None]).sum(axis=0))


def _norm(vector: Array) -> Array:
    """Scaled, since a diverging run's squares would overflow long before it does."""
    largest = lax.stop_gradient(jnp.abs(vector).max())
    scale = jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)
    return scale * jnp.sqrt(((vector / scale) ** 2).sum())


def _weighted_basis(shares: Any, features: Any) -> tuple[Any, Any]:
    """The roots of the shares, as a column; and an orthonormal basis of the features times those.

    It is Gram and Schmidt's method, done twice. A feature that adds nothing gives a column of 0.
    """
    if not checks.is_traced(shares, features):
        shares, features = np.asarray(shares, float), np.asarray(features, float)
    xp, count = namespace(shares, features), features.shape[1]
    features = xp.asarray(features)
    root, least = xp.sqrt(shares)[:, None], _ROUNDINGS * np.finfo(float_type()).eps

    def extended(number: Any, basis: Any) -> Any:
        rest = column = root[:, 0] * features[:, number]
        for _ in range(2):
            rest = rest - basis @ (rest @ basis)
        is_new = rest @ rest > least**2 * (column @ column)
        unit = xp.where(is_new, rest, 0) / xp.sqrt(xp.where(is_new, rest @ rest, 1))
        if xp is jnp:
            return basis.at[:, number].set(unit)
        basis[:, number] = unit
        return basis

    basis = xp.zeros(features.shape, root.dtype)
    if xp is jnp:
        return root, lax.fori_loop(0, count, extended, basis)
    for number in range(count):
        extended(number, basis)
    return root, basis


def td_fixed_point(
    mdp: MDP, policy: Any, features: Any, *, behaviour: Any = None, trace_decay: float = 0.0
) -> Array:
    """[d]: the weights at which linear TD(lambda)'s expected update is 0. It cannot be traced.

    States count by the stationary distribution of `behaviour`, or else of `policy`. Where features
    depend on one another, it gives the shortest such weights.

    Raises:
        ValueError: If no single value function is such a point.
    """
    from scipy import sparse
    from scipy.sparse.linalg import splu

    require_one_mdp(mdp)
    if checks.is_traced(mdp, policy, features, behaviour, trace_decay):
        raise TypeError("td_fixed_point needs plain numbers, so call it outside jit, vmap and grad")
    states, decay = mdp.num_states, checks.fraction("trace_decay (lambda)", trace_decay)
    features, policy = checked_features(features, states).astype(float), checked_policy(policy, mdp)
    require_coverage(policy, None if behaviour is None else checked_policy(behaviour), Task.of(mdp))
    weights = np.asarray(action_probabilities(policy, mdp.num_actions), float)
    root, basis = _weighted_basis(
        stationary_distribution(mdp, policy if behaviour is None else behaviour), features
    )
    basis = basis[:, basis.any(axis=0)]

    state, action, reached, chance, reward, ends = mdp.storage.listed().entries(
        np.asarray(mdp.available) & (weights > 0)
    )
    chance = chance * weights[state, action]
    onward = sparse.csc_array(
        (float(mdp.discount) * np.where(ends, 0, chance), (state, reached)), (states, states)
    )
    # With the weights in terms of the basis, the equations are square, and regular if any answer
    # is.
    to_weights = np.linalg.pinv(basis.T @ (root * features))
    values, rewards = features @ to_weights, np.bincount(state, chance * reward, states)
    try:
        traced = splu(sparse.eye_array(states, format="csc") - decay * onward).solve
        left = (root * basis).T
        found = np.linalg.solve(left @ traced(values - onward @ values), left @ traced(rewards))
    except (RuntimeError, np.linalg.LinAlgError):
        raise ValueError(
            "TD has no single fixed point here, since its equations are singular"
        ) from None
    return on_device((to_weights @ found).astype(float_type()))
