"""The values of the policy that is greedy for a Q table, for many runs at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.planning.bellman import Bellman
from jaxrl_tabular.planning.gradients import differentiable
from jaxrl_tabular.planning.many_policies import evaluate_many


def greedy_values(mdp: MDP, q: Array, guess: Array, tolerance: Array) -> Array:
    """[S] values within `tolerance`, with ties shared evenly. A good `guess` saves time."""
    optimal = Bellman.of(mdp)
    q = jnp.where(optimal.legal, q.T, -jnp.inf)
    best = optimal.legal & ~(q < q.max(axis=0, keepdims=True))
    policy = best / best.sum(axis=0, keepdims=True, dtype=guess.dtype)
    values = _evaluate(*lax.stop_gradient((optimal, policy, guess, tolerance)))
    return differentiable(optimal.replace(policy=policy), values)


def _evaluate_one(model: Bellman, policy: Array, guess: Array, tolerance: Array) -> Array:
    return evaluate_many(model, policy[..., None], guess[..., None], tolerance[None])[..., 0]


_evaluate = custom_vmap(_evaluate_one)


@_evaluate.def_vmap
def _evaluate_batch(size: int, batched: Any, model: Bellman, *per_run: Array) -> tuple[Array, bool]:
    """Runs that share their model go last, where `vmap` would put them first."""
    if any(jax.tree.leaves(batched[0])):
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        return jax.vmap(_evaluate_one, axes)(model, *per_run), True
    runs_last = (
        jnp.moveaxis(array if mapped else jnp.broadcast_to(array, (size, *array.shape)), 0, -1)
        for array, mapped in zip(per_run, batched[1:], strict=True)
    )
    return evaluate_many(model, *runs_last).T, True
