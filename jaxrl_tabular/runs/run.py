"""What one run leaves."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.targets import LinearValues, PolicyQ, Target


class Progress(Struct):
    """What a run needs to go on, besides its memory."""

    state: Any
    guess: Array
    seed: Array
    marks: Array  # [3] uint32 digests, or 0 for what was traced: see `resuming`
    may_stall: bool = static()


class Run(Struct):
    """A finished run. The tables that its learner does not have are None."""

    q: Array | None  # [S, A], or [H, S, A] for a finite horizon; -inf for illegal actions
    values: Array | None  # The prediction, or the largest Q of each state
    action_probability: Array | None  # [S, A]
    metrics: dict[str, Any]  # An array for each, with an entry for each of `log_steps`
    memory: Any  # The learner's own
    diverged: Array  # The table holds a NaN or an infinity, or an action was illegal.
    weights: Array | None = None  # [d], of a linear learner
    capped: Array | None = None  # With `episodes`, whether it ran out of steps
    _progress: Progress | None = None
    log_steps: tuple[int, ...] = static()  # Or episodes
    target: str = static()  # What the errors are measured against
    engine: str = static()

    @classmethod
    def of(cls, table: Array, target: Target, **fields: Any) -> Self:
        tables: dict[str, Any] = dict.fromkeys(("q", "values", "action_probability"))
        if isinstance(target, LinearValues):
            tables["weights"] = getattr(fields["memory"], "weights", None)
        if isinstance(target, PolicyQ):
            tables.update(q=table, values=_policy_values(table, target.policy))
        elif target.table_name in ("q", "horizon_q"):
            tables.update(q=table, values=_state_values(table))
        else:
            tables[target.table_name] = table
        return cls(**tables, target=target.name, **fields)


@cached_jit
def _state_values(q: Array) -> Array:
    """0 in a terminal state that has no action."""
    best = q.max(axis=-1)
    return jnp.where(best == -jnp.inf, 0, best)


@cached_jit
def _policy_values(q: Array, policy: Array) -> Array:
    return (action_probabilities(policy, q.shape[1]) * jnp.where(q == -jnp.inf, 0, q)).sum(axis=1)
