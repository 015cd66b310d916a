"""Models from JAX functions, which need not be stored."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.concrete import computed_now
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.programs import Closure, result_of
from jaxrl_tabular.formats.origin import made_from
from jaxrl_tabular.formats.survey import surveyed
from jaxrl_tabular.model.mdp import MDP, checked_mdp, unlisted_mdp
from jaxrl_tabular.model.storage.computed import Computed
from jaxrl_tabular.model.validation import not_barely_negative

MOST_LISTED = 2**21  # Outcomes. Up to here lists take little room, and are quicker to solve.
_BYTES_FOR_A_STATE, _BYTES_FOR_A_PAIR = 160, 24
_INDEX = np.int32(0)


def from_dynamics(
    outcome: Callable[..., Any],
    *,
    states: int | Sequence[int],
    actions: int,
    events: int,
    discount: Any,
    start: Any = None,
    time_limit: Any = None,
) -> MDP:
    """A model whose outcomes are computed when they are needed.

    Args:
        outcome: A JAX function from `(state, action, event)` to `(probability, next_state, reward,
            terminated)`. A reward of -inf makes the action illegal. If it is a pytree, such as a
            `Struct` with `__call__`, its numbers can be swept and differentiated.
        states: How many; or the sizes of a state's parts. A state is then an int32 vector, and is
            numbered in C order.
        actions: How many.
        events: How many, for each state and action.
        discount: As for `MDP`.
        start: A state, or [S] probabilities. By default uniform over the feasible states.
        time_limit: As for `MDP`.
    """
    if not callable(outcome):
        raise TypeError(
            f"outcome must be a function of (state, action, event), not {outcome!r:.60}"
        )
    sizes = tuple(_count("each of states", n) for n in states) if np.ndim(states) else None  # type: ignore[union-attr]
    count = _count("states", states) if sizes is None else math.prod(sizes)
    shape = checked_shape(count, actions), _count("events", events)
    if sizes and not checks.is_traced(start) and np.shape(start) == (len(sizes),) != (count,):
        start = _start_number(start, sizes)
    fields = {"discount": discount, "start": start, "time_limit": time_limit}
    trace = partial(_traced, partial(_numbered, sizes, count), *shape[0], shape[1])
    return made_from((outcome,), trace, partial(_built, fields, sizes, outcome))


def _count(name: str, value: Any) -> int:
    return checks.whole_number(name, value, least=1, most=2**63 - 1)


def checked_shape(states: Any, actions: Any) -> tuple[int, int]:
    states, actions = _count("states", states), _count("actions", actions)
    subject = f"a model of {states:,} states and {actions:,} actions"
    require_memory(states * (_BYTES_FOR_A_STATE + _BYTES_FOR_A_PAIR * actions), subject)
    if states >= 2**29 or states * actions >= 2**31:
        raise ValueError(f"{subject} is past the limits of 2^29 states and 2^31 pairs")
    return states, actions


def _start_number(start: Any, sizes: tuple[int, ...]) -> int:
    parts = (
        checks.whole_number(f"part {i} of the start state", x, least=0, most=size - 1)
        for i, (x, size) in enumerate(zip(np.asarray(start).tolist(), sizes, strict=True))
    )
    return int(np.ravel_multi_index(tuple(parts), sizes))


def _vector(state: Array, sizes: tuple[int, ...]) -> Array:
    parts, rest = list[Array](), state.astype(jnp.uint32)
    for size in sizes[:0:-1]:
        parts, rest = [rest % np.uint32(size), *parts], rest // np.uint32(size)
    return jnp.stack([rest, *parts]).astype(jnp.int32)


def _numbered(sizes: Any, count: int, code: Any, state: Array, action: Array, event: Array) -> Any:
    found = code[0](_vector(state, sizes) if sizes else state, action, event)
    if not isinstance(found, tuple | list) or len(found) != 4:
        raise TypeError(
            f"outcome must return (probability, next_state, reward, terminated), not {found!r:.80}"
        )
    reached = result_of("the next state", found[1], np.int32, (len(sizes),) if sizes else ())
    number, inside = jnp.int32(0), jnp.bool_(True)
    for part, size in zip(reached if sizes else [reached], sizes or [count], strict=True):
        number, inside = number * size + part, inside & (part.astype(jnp.uint32) < size)
    probability = not_barely_negative(result_of("the probability", found[0], float_type()))
    ends = result_of("terminated", found[3], bool)
    successor = jnp.where(inside, number, jnp.where(ends, state, -1))
    return probability, successor, result_of("the reward", found[2], float_type()), ends


def _traced(adapter: Any, states: int, actions: int, events: int, code: Any) -> Computed:
    outcome = Closure.of(adapter, code, _INDEX, _INDEX, _INDEX)
    return Computed(outcome=outcome, survey=None, states=states, actions=actions, events=events)


def _built(fields: dict[str, Any], sizes: Any, outcome: Any, storage: Computed) -> MDP:
    def name(state: int) -> Any:
        return tuple(map(int, np.unravel_index(state, sizes))) if sizes else state

    def reached(state: int, action: int, event: int) -> str:
        given = jnp.int32(name(state)), jnp.int32(action), jnp.int32(event)
        found = np.asarray(outcome(*given)[1]).tolist()
        return f"next state {found}, but the states are {name(0)} to {name(storage.states - 1)}"

    def checked() -> tuple[Any, Array]:
        whole, legal = surveyed(storage, not is_small, name, reached)
        return whole.listed() if is_small else whole, legal

    is_small = math.prod(storage.shape) <= MOST_LISTED
    outcomes, legal = computed_now(checked, storage)
    build = checked_mdp if is_small else unlisted_mdp
    return computed_now(lambda: build(storage=outcomes, legal=legal, **fields), outcomes, fields)
