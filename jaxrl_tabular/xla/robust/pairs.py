"""Nature's choice for one pair, and the backup that follows. Each is written once, in plain JAX."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.contract.goal import SLACK
from jaxrl_tabular.core.numerics import lookup, unit_roundoff
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.model.ambiguity.protocol import Bounded
from jaxrl_tabular.model.storage.protocol import Row, Storage

# Beside a sum over the outcomes: three in a change of value, its discounting, adding the reward,
# the product with the probability, and two divisions by a total.
_OTHER_ROUNDINGS = 8


class Outlook(Struct):
    """What nature knows of the next states."""

    table: Array  # [S, 2] as in `xla.model`, with -inf for a lost state; then perhaps their errors
    centres: Array  # [S, 2]: a pair's returns are measured from its own state's.
    discount: Array
    discount_error: Array
    target: Array | None  # The state that it likes best, if it can reach any


class Job(Struct):
    """For some pairs whose lists have at most `width` outcomes. Each function takes a place."""

    storage: Storage
    ambiguity: Bounded
    outlook: Outlook
    pairs: Array  # state * A + action
    width: int = static()
    roundoff: float = static()  # Of the inputs

    def pair(self, place: Array) -> tuple[Array, Array]:
        pair, actions = lookup(self.pairs, place), np.int32(self.storage.shape[1])
        return lax.div(pair, actions), lax.rem(pair, actions)


class _Choice(Struct):
    distribution: Array
    returns: Array  # Less the discounted centre, and 0 for a lost state
    errors: Array  # Of each return
    error: Array  # Of the choice
    is_risky: Array


def outcomes(job: Job, place: Array) -> Row:
    """In the arithmetic's floats, with tame numbers for padding. A target comes last.

    Its reward is the pair's, or NaN if that depends on the outcome.
    """
    row, floats = job.storage.row(*job.pair(place), job.width), job.outlook.table.dtype
    possible = row.probability > 0
    weights = jnp.where(possible, row.probability, 0).astype(floats)
    total = weights.sum()
    probability = weights * (1 / jnp.where(total > 0, total, 1))
    reward = jnp.where(possible & (row.reward > -np.inf), row.reward, 0).astype(floats)
    row = Row(row.next_state, probability, reward, row.terminated)
    if job.outlook.target is None:
        return row
    varies = jnp.where(possible, reward, np.inf).min() < jnp.where(possible, reward, -np.inf).max()
    paid = jnp.where(varies, np.nan, (probability * reward).sum())
    added = job.outlook.target, jnp.zeros_like(total), paid, np.False_
    return Row(*(jnp.append(column, x) for column, x in zip(row, added, strict=True)))


def _rounding(job: Job) -> tuple[float, float]:
    """As shares: of a sum over the outcomes, and of a probability."""
    arithmetic = (job.width + _OTHER_ROUNDINGS) * unit_roundoff(job.outlook.table)
    return arithmetic, 2 * SLACK * job.roundoff + arithmetic


def _choice(job: Job, place: Array, row: Row, reward: Array) -> _Choice:
    """Nature sees each return at the end of its error that it likes, so no other choice is better.

    It sees these rewards in place of the row's own.
    """
    outlook, (state, action), (arithmetic, rounding) = job.outlook, job.pair(place), _rounding(job)
    own = lookup(outlook.centres, state)
    reached = jnp.where(row.terminated[:, None], 0, lookup(outlook.table, row.next_state))
    is_lost = reached[:, 0] == -np.inf
    value = jnp.where(is_lost, own[0], reached[:, 0])
    change = (value - own[0]) + (reached[:, 1] - own[1])
    returns = reward + outlook.discount * change
    errors = (SLACK * job.roundoff + arithmetic) * abs(reward) + arithmetic * abs(change)
    errors += (SLACK * outlook.discount_error + arithmetic * arithmetic) * abs(value)
    if reached.shape[1] > 2:
        errors += (1 + arithmetic) * (outlook.discount + outlook.discount_error) * reached[:, 2]

    far = float(np.finfo(returns.dtype).max) / 4
    costs = jnp.where(is_lost, -far, returns)
    costs = (-costs if job.ambiguity.optimistic else costs) - lax.stop_gradient(errors)
    is_target = jnp.arange(len(costs), dtype=jnp.int32) == job.width
    costs = jnp.where((row.probability > 0) | is_target, costs, far)
    weights, error = job.ambiguity.bounded(row.probability, costs, state, action, rounding)
    total = weights.sum()
    return _Choice(
        distribution=weights * (1 / total),
        returns=returns,
        errors=errors,
        error=error,
        is_risky=(is_lost & (weights > 0)).any() & (total > 0),
    )


def distribution(job: Job, place: Array) -> Array:
    """Nature's, over the `outcomes`."""
    row = outcomes(job, place)
    return _choice(job, place, row, row.reward).distribution


def distribution_for(job: Job, place: Array, reward: Array) -> Array:
    """The same if nature saw these rewards."""
    return _choice(job, place, outcomes(job, place), reward).distribution


def advantage(job: Job, place: Array) -> tuple[Array, Array]:
    """With its noise. It is -inf if the pair risks a lost state, and NaN if the set is unsound."""
    row, (arithmetic, rounding) = outcomes(job, place), _rounding(job)
    choice, own = (
        _choice(job, place, row, row.reward),
        lookup(job.outlook.centres, job.pair(place)[0]),
    )
    mean, leak = (choice.distribution * choice.returns).sum(), (1 - job.outlook.discount) * own[0]
    terms = choice.errors + rounding * abs(choice.returns - mean)
    noise = (choice.distribution * terms).sum() + choice.error + arithmetic * abs(leak)
    noise = SLACK * noise + 4 * job.width * float(np.finfo(mean.dtype).tiny)
    is_risky = choice.is_risky & ~jnp.isnan(mean)
    return jnp.where(is_risky, -np.inf, mean - leak), jnp.where(is_risky, 0, noise)
