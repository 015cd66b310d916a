"""What the policy that is greedy for a Q table earns from the start, with ties shared evenly.

Where it is cheap, several runs are valued at once, by an elimination whose pattern all policies
share, or else by backups. If those crawl, the run's own chain is solved, on the states that it
reaches. The model and the run alone decide which, so no run's score depends on the others.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxrl_tabular.chains.rows import table_of
from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.metrics.greedy_chains import Runs, is_cheap_to_share, score
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.estimate import checked_goal
from jaxrl_tabular.planning.operators import greedy_policy
from jaxrl_tabular.planning.optimise import evaluated

_MOST_TOGETHER = 256
_ARRAYS = "shares", "q", "guess", "tolerance", "value", "values"


def greedy_choice(mdp: MDP, q: Array) -> Array:
    """[S, A] probabilities"""
    return greedy_policy(jnp.where(mdp.available, q, -jnp.inf), share_ties=True)


def start_value(mdp: MDP, values: Array) -> Array:
    return (mdp.start * jnp.where((mdp.start == 0) & jnp.isinf(values), 0, values)).sum()


def suits_sharing(mdp: MDP) -> Any:
    """For `greedy_value`. It is found once, since an ordering that fails takes time too."""
    return np.True_ & (run(is_cheap_to_share, table_of(mdp), mdp.start)[0] == 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def greedy_value(
    average: bool, mdp: MDP, shares: Array, q: Array, guess: Array, tolerance: Array
) -> tuple[Array, Array]:
    """The start value or the gain, within `tolerance`; and [S] values to `guess` next time.

    A tolerance of NaN gives NaN at once. At discount 1 the optimum must be known to be below +inf,
    which proves that every loop either pays nothing or loses.
    """
    runs = (jnp.asarray(x, guess.dtype)[None] for x in (shares, q, guess, tolerance))
    value, values = _of_runs(average)(mdp, *runs)
    return value[0], values[0]


@functools.cache
def _of_runs(average: bool) -> Any:
    """It takes arrays with an axis of runs in front. Under `vmap`, one model's runs join it."""

    def together(mdp: MDP, *runs: Array) -> tuple[Array, Array]:
        if (count := len(runs[0])) > _MOST_TOGETHER:  # In parts, which threads can share
            spare = -count % _MOST_TOGETHER
            padded = (
                jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1), constant_values=np.nan)
                for x in runs
            )
            parts = (x.reshape(-1, _MOST_TOGETHER, *x.shape[1:]) for x in padded)
            found = jax.vmap(functools.partial(together, mdp))(*parts)
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], found)
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (runs[3], runs[2]))
        status, (value, values) = run(
            score,
            table_of(mdp),
            average,
            mdp.start,
            Runs(count=count, **dict(zip(_ARRAYS, (*runs, *types), strict=True))),
        )
        return jnp.where(status == 1, value, jnp.nan), values

    function = custom_vmap(together)

    @function.def_vmap
    def joined(size: int, batched: Any, mdp: MDP, *runs: Array) -> Any:
        if any(jax.tree.leaves(batched[0])):
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
            return jax.vmap(together, axes)(mdp, *runs), (True, True)
        whole = (
            x if mapped else jnp.broadcast_to(x, (size, *x.shape))
            for x, mapped in zip(runs, batched[1:], strict=True)
        )
        found = function(mdp, *(x.reshape(-1, *x.shape[2:]) for x in whole))
        return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), found), (True, True)

    return function


@greedy_value.defjvp
def _differentiate(average: bool, primals: Any, tangents: Any) -> Any:
    def earned(mdp: MDP) -> Array:
        policy = greedy_choice(mdp, jax.lax.stop_gradient(primals[2]))
        return start_value(mdp, evaluated(mdp, checked_goal(mdp, None), policy).values)

    value, values = greedy_value(average, *primals)
    change = jnp.zeros_like(value) if average else jax.jvp(earned, primals[:1], tangents[:1])[1]
    return (value, values), (change, jnp.zeros_like(values))
