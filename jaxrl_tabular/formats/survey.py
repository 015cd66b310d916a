"""One pass over the outcomes of a function, which checks them and finds the legal actions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.numerics import float_type, kahan_sum
from jaxrl_tabular.core.row_sums import sums_to_one
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.engines.mapping import for_each
from jaxrl_tabular.model.storage.computed import Computed, Survey


class _Seen(Struct):
    """Over the events of a pair, or over the legal actions of a state."""

    lowest: Array  # Reward
    highest: Array
    least: Array  # Magnitude above 0
    ends: Array
    faulty: Array


def _nothing() -> _Seen:
    infinity, no = jnp.asarray(np.inf, float_type()), jnp.bool_(False)
    return _Seen(lowest=infinity, highest=-infinity, least=infinity, ends=no, faulty=no)


def _together(seen: _Seen) -> _Seen:
    extremes: dict[str, Any] = {"lowest": jnp.min, "highest": jnp.max, "least": jnp.min}
    return _Seen(**{name: extremes.get(name, jnp.any)(x) for name, x in vars(seen).items()})


def _is_faulty(probability: Any, successor: Any, reward: Any) -> Any:
    return ~(probability >= 0) | (probability > 0) & ((successor < 0) | ~(reward < np.inf))


def _pair(storage: Computed, state: Array, action: Array) -> tuple[Array, _Seen]:
    """Whether it is legal, and what its outcomes show if so."""

    def add(sums: Any, probability: Array, successor: Array, reward: Array, ends: Array) -> Any:
        (seen, mass, may_pay), possible, size = sums, probability > 0, jnp.abs(reward)
        seen = _Seen(
            lowest=jnp.where(possible & (reward < seen.lowest), reward, seen.lowest),
            highest=jnp.where(possible & (reward > seen.highest), reward, seen.highest),
            least=jnp.where(possible & (size > 0) & (size < seen.least), size, seen.least),
            ends=seen.ends | possible & ends,
            faulty=seen.faulty | _is_faulty(probability, successor, reward),
        )
        return seen, kahan_sum(mass, probability), may_pay | (reward != -np.inf)

    zero = jnp.zeros((), float_type())
    first = _nothing(), (zero, zero), jnp.bool_(False)
    seen, (mass, _), may_pay = storage.over_events(add, first, state, action)
    legal = may_pay & (seen.lowest > -np.inf)
    seen = seen.replace(faulty=seen.faulty | ~sums_to_one(mass, storage.events))
    return legal, jax.tree.map(functools.partial(jnp.where, legal), seen, _nothing())


def _state(storage: Computed, state: Array) -> tuple[_Seen, Array]:
    def visit(before: _Seen, actions: Array) -> tuple[_Seen, Array]:
        legal, seen = jax.vmap(functools.partial(_pair, storage, state))(actions)
        return _together(jax.tree.map(jnp.append, seen, before)), legal

    return storage.over_actions(visit, _nothing())


@functools.partial(cached_jit, static=(1,))
def _survey(storage: Computed, fuses: bool) -> tuple[Survey, Array, Array]:
    work = storage.actions * storage.events
    seen, legal = for_each(_state, storage, storage.states, work, fuses=fuses)
    dead_ends, whole = ~legal.any(axis=1), _together(seen)
    survey = Survey(
        reward_range=jnp.stack([whole.lowest, whole.highest]),
        least_reward=jnp.where(whole.least < np.inf, whole.least, 0),
        can_terminate=whole.ends,
        valid=~whole.faulty,
        dead_ends=dead_ends,
    )
    return survey, legal | dead_ends[:, None], seen.faulty.argmax()


def surveyed(
    storage: Computed, fuses: bool, name: Callable[[int], Any], reached: Callable[..., str]
) -> tuple[Computed, Array]:
    """The storage with its `Survey`, and the [S, A] legal actions; or an error that names a fault.

    An action that pays -inf is illegal, unless all in its state do.
    `name` is that of a state. `reached` says where a state, an action and an event wrongly lead.
    """
    with without_debugging():
        survey, legal, state = _survey(storage, fuses)
        if not checks.is_traced(survey) and not survey.valid:
            raise ValueError(_fault(storage, int(state), np.asarray(legal[state]), name, reached))
        if not checks.is_traced(survey) and not np.any(np.asarray(survey.dead_ends)):
            survey = survey.replace(dead_ends=None)
    return storage.replace(survey=survey), legal


def _fault(storage: Computed, state: int, legal: np.ndarray, name: Any, reached: Any) -> str:
    actions = np.flatnonzero(legal).astype(np.int32)
    probability, successor, reward, _ = map(
        np.asarray, storage.outcomes_of(jnp.int32(state), actions)
    )
    if (faulty := _is_faulty(probability, successor, reward)).any():
        row, event = place = checks.first_index(faulty)
        subject = f"state {name(state)}, action {actions[row]}, event {event}"
        if not probability[place] >= 0:
            return f"{subject} has probability {probability[place]}"
        if successor[place] < 0:
            return f"{subject} has {reached(state, actions[row], event)}"
        return f"{subject} has reward {reward[place]}, which is not a finite {float_type()}"
    totals = probability.sum(axis=1, dtype=float)
    row = int(np.argmax(np.abs(totals - 1)))
    return (
        f"the probabilities of state {name(state)}, action {actions[row]} sum to "
        f"{totals[row]:.9g} over events 0 to {storage.events - 1}, not 1"
    )
