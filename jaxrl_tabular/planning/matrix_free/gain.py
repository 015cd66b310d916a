"""The best reward per step."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.chains.expectations import Unlisted, backed_up, scales_under
from jaxrl_tabular.chains.rows import SLACK
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.goal import LENIENT, STRICT, Goal
from jaxrl_tabular.planning.matrix_free.infeasible import lost_states, without_choice
from jaxrl_tabular.planning.matrix_free.rounds import Aim, Iterate, Rule, first_iterate
from jaxrl_tabular.planning.matrix_free.total_reward import converged, least_scale, local, model_of
from jaxrl_tabular.planning.matrix_free.watching import Watch


@without_debugging()
def best_gain(mdp: MDP, goal: Goal, patience: int, watch: Watch | None) -> dict[str, Any]:
    """The fields of an `AverageSolution`, and the `advantage`. `patience` is as in `Aim`."""
    number, rule = float_type().type, Rule(average=True)
    model = model_of(mdp, watch, goal.tolerance).replace(
        discount=number(1), discount_error=number(0), lost=lost_states(mdp, rule)
    )
    aim = Aim(
        bonus=np.zeros(mdp.num_states, number),  # type: ignore[arg-type]
        absolute=goal.tolerance / 4,
        relative=number(0),
        sweeps=np.int32(-1),  # type: ignore[arg-type]
        limit=np.int32(min(goal.limit, 2**31 - 2)),  # type: ignore[arg-type]
        patience=np.int32(patience),  # type: ignore[arg-type]
    )
    first = first_iterate(model, rule, np.zeros((mdp.num_states, 2), number))
    return local(_gain(model, mdp.legal, goal, converged(model, rule, aim, first, watch)), model)


@cached_jit
def _gain(model: Unlisted, legal: Array, goal: Goal, found: Iterate) -> dict[str, Array]:
    """For any bias, the gain is between the least and the largest advantage (Odoni, 1969)."""
    last, survey, bias = found.last, model.storage.survey, found.values[:, 0]
    assert survey
    advantage: Any = last.advantage
    if advantage is None:
        advantage = backed_up(model, found.values, kept=("advantage",)).advantage
    gain = last.held.min() / 2 + last.held.max() / 2
    bound = SLACK * jnp.maximum(last.upper.max() - gain, gain - last.lower.min())
    paid = scales_under(model, last.policy, jnp.zeros_like(bias)).min()
    scale = jnp.maximum(jnp.maximum(jnp.abs(gain), paid), least_scale(model, Rule(), 1))
    is_met = goal.is_met(bound, scale, jnp.where(found.finished, LENIENT, STRICT))

    valid = survey.valid & ~survey.can_terminate
    lost = jnp.zeros(len(legal), bool) if model.lost is None else model.lost
    fallback = without_choice(model.storage.available(legal))[0]

    def shown(numbers: Array, is_lost: Array) -> Array:
        return jnp.where(valid, jnp.where(is_lost, -np.inf, numbers), np.nan)

    return {
        "gain": shown(gain, lost.all()),
        "bias": shown(bias, lost),
        "q": shown(bias[:, None] + (advantage - gain), lost[:, None]),
        "policy": jnp.where(lost, fallback, last.policy),
        "error_bound": jnp.where(valid, jnp.where(lost.all(), 0, bound), np.inf),
        "bias_error_bound": jnp.full_like(gain, np.inf),
        "converged": valid & (is_met | lost.all()),
        "iterations": found.rounds - 1,
        "advantage": shown(advantage - last.held[:, None], lost[:, None]),
    }
