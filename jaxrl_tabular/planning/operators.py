"""The pieces beneath the solvers. All are jitted and differentiable."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP, require_one_mdp
from jaxrl_tabular.model.policies import action_probabilities, checked_policy
from jaxrl_tabular.model.storage import Storage
from jaxrl_tabular.xla.backups import back_up_in_place


class Backup(Struct):
    """The Bellman backup as array code. Build it with `of`, under jit."""

    storage: Storage  # Of the outcomes that go on
    reward: Array  # [S, A] means
    available: Array
    discount: Array

    @staticmethod
    def of(mdp: MDP) -> "Backup":
        available = mdp.available
        storage, reward = mdp.storage.onward(available), mdp.storage.mean_reward(available)
        return Backup(storage=storage, reward=reward, available=available, discount=mdp.discount)

    def q(self, values: Array) -> Array:
        """From finite values. It is 0 where an action is not available."""
        return self.reward + self.discount * self.storage.ahead(values)


def action_values(mdp: MDP, values: Any) -> Array:
    """Q(s, a) = E[r + discount * V(s')] from [S] values, with -inf for illegal actions."""
    require_one_mdp(mdp)
    return _action_values(mdp.unnamed(), checks.vector("values", values, mdp.num_states))


@cached_jit
def _action_values(mdp: MDP, values: Array) -> Array:
    backup, lost = Backup.of(mdp), values == -jnp.inf
    risky = backup.storage.risks(lost) & (mdp.discount > 0)
    return jnp.where(backup.available & ~risky, backup.q(jnp.where(lost, 0, values)), -jnp.inf)


def state_values(q: Any, policy: Any = None) -> Array:
    """V from [S, A] Q: the largest entry of each row, or the mean under `policy`.

    An action that the policy never takes does not count, even if it is worth -inf.
    """
    q = _table(q)
    if policy is None:
        return q.max(axis=1)
    policy = checked_policy(policy, legal=np.ones(q.shape, bool))
    weights = action_probabilities(jnp.asarray(policy), q.shape[1])
    return (weights * jnp.where((weights == 0) & jnp.isinf(q), 0, q)).sum(axis=1)


def bellman_backup(mdp: MDP, values: Any, policy: Any = None) -> Array:
    """One backup of [S] values: for the best action, or under `policy`."""
    require_one_mdp(mdp)
    policy = None if policy is None else checked_policy(policy, mdp)
    return _backed_up(mdp.unnamed(), checks.vector("values", values, mdp.num_states), policy)


@cached_jit
def _backed_up(mdp: MDP, values: Array, policy: Array | None) -> Array:
    backed_up = state_values(_action_values(mdp, values), policy)
    without_choice = jnp.where(mdp.legal.any(axis=1), -jnp.inf, 0)
    return jnp.where(mdp.available.any(axis=1), backed_up, without_choice)


def greedy_policy(q: Any, *, share_ties: bool = False) -> Array:
    """The first best action of each row of Q, or [S, A] probabilities that share ties evenly.

    At discount 1 a greedy policy may never end; a solver's own `policy` earns its values.
    """
    q = _table(q)
    if not share_ties:
        return jnp.argmax(q, axis=1).astype(jnp.int32)
    best = ~(q < q.max(axis=1, keepdims=True))
    return best / best.sum(axis=1, keepdims=True, dtype=q.dtype)


def _table(q: Any) -> Array:
    if (q := checks.numeric_array("q", q)).ndim != 2:
        raise ValueError(f"q must have shape [states, actions], not {q.shape}")
    return jnp.asarray(q, float_type())


def iterates_of(mdp: MDP, initial: Any, count: int, order: Any, policy: Any) -> Array:
    """[count, S, A]: Q after each pass of the textbook's algorithm, in place if it has an order."""
    require_memory(16 * count * mdp.legal.size, f"keeping {count:,} iterates")
    return _iterates(mdp.unnamed(), initial, count, order, policy)


@functools.partial(cached_jit, static=(2,))
def _iterates(mdp: MDP, initial: Any, count: int, order: Any, policy: Any) -> Array:
    def one_pass(values: Array, _: None) -> tuple[Array, Array]:
        if order is None:
            return bellman_backup(mdp, values, policy), action_values(mdp, values)
        backup, terminal = Backup.of(mdp), ~mdp.legal.any(axis=1, keepdims=True)
        moves = backup.storage.listed().weighted(jnp.full(mdp.legal.shape, mdp.discount))
        reward = jnp.where(backup.available | terminal, backup.reward, -jnp.inf)
        values, q = back_up_in_place(moves, reward, values, order)
        return values, jnp.where(backup.available, q, -jnp.inf)

    return lax.scan(one_pass, initial, length=count)[1]
