"""What becomes of an answer if the set makes no sense for some pair."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.core.compiling import cached_jit


@cached_jit
def unless_unsound(status: Array, found: Estimate) -> tuple[Array, Estimate]:
    """Such a pair's Q is NaN. It is the culprit, given as its state and action.

    Over a horizon it is the last step's first, from which the others have spread.
    """
    is_unsound, (states, actions) = jnp.isnan(found.q), found.q.shape[-2:]
    is_invalid = is_unsound.any()
    first = is_unsound.reshape(-1, states * actions)[::-1].argmax().astype(jnp.int32)
    pair = jnp.stack([first // actions % states, first % actions])
    culprits = jnp.where(status == Status.INVALID, -1, pair)  # The model or the rule is at fault.
    numbers = ("values", "q", "advantage", "probabilities")
    shown = {
        name: jnp.where(is_invalid, np.nan if name in numbers else np.inf, x)
        for name in (*numbers, "error_bound", "state_bounds")
        if (x := getattr(found, name)) is not None
    }
    status = jnp.where(is_invalid, Status.INVALID, status).astype(jnp.int32)
    return status, dataclasses.replace(found, culprits=culprits, **shown)
