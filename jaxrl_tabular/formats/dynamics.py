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
from jaxrl_tabular.core.machine import on_device, require_memory
from jaxrl_tabular.core.numerics import float_type, lookup
from jaxrl_tabular.core.programs import Closure
from jaxrl_tabular.formats.origin import made_from
from jaxrl_tabular.formats.survey import surveyed
from jaxrl_tabular.model.mdp import MDP, checked_mdp, unlisted_mdp
from jaxrl_tabular.model.storage import Lists, from_entries
from jaxrl_tabular.model.storage.computed import Computed
from jaxrl_tabular.model.storage.padded import Padded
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
    trace = partial(_traced, partial(_numbered, sizes, count), *shape[0], shape[1], None)
    return made_from((outcome,), trace, partial(_built, fields, sizes, outcome))


def from_afterstates(
    afterstate: Any,
    reward: Any,
    transition: Any,
    *,
    discount: Any,
    actions: int | None = None,
    start: Any = None,
    time_limit: Any = None,
) -> MDP:
    """A model in which a choice leads to an afterstate for certain, and chance follows.

    Args:
        afterstate: [S, A] integers, or a JAX function of `(state, action)`.
        reward: Likewise. A reward of -inf makes the action illegal.
        transition: [M, S], dense or sparse: the chances of the next states from each afterstate.
        discount: From 0 to 1. Over a finite horizon it may be larger.
        actions: How many, if both of the first two are functions.
        start: A state, or [S] probabilities. By default uniform.
        time_limit: As for `MDP`.
    """
    chance, states = _chance(transition)
    given = {"afterstate": afterstate, "reward": reward}
    tables = {name: checks.numeric_array(name, x) for name, x in given.items() if not callable(x)}
    widths = [x.shape[-1] for x in tables.values() if x.ndim == 2]
    if actions is None and not widths:
        raise TypeError("give actions=, unless afterstate or reward is an array of shape [S, A]")
    shape = checked_shape(states, widths[0] if actions is None else actions)
    for name, table in tables.items():
        checks.shaped(f"{name}, since transition has {states} columns,", table, shape)
    code = tuple((given | tables).values())
    fields = {"discount": discount, "start": start, "time_limit": time_limit}
    trace = partial(_traced, partial(_chosen, chance.shape[0]), *shape, 1, chance)
    return made_from(code, trace, partial(_built, fields, None, code[0]))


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


def _chance(transition: Any) -> tuple[Lists, int]:
    from scipy import sparse

    matrix = (
        transition
        if sparse.issparse(transition)
        else checks.numeric_array("transition", transition)
    )
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"transition must have shape [afterstates, states], not {matrix.shape}")
    if checks.is_traced(matrix):
        probability = matrix.astype(float_type())[:, None]
        successor = jnp.broadcast_to(
            jnp.arange(matrix.shape[1], dtype=jnp.int32), probability.shape
        )
        nothing = {"reward": 0 * probability, "terminated": successor < 0}
        return Padded(next_state=successor, probability=probability, **nothing), matrix.shape[1]
    rows = sparse.csr_array(matrix, dtype=float)
    lists = from_entries(
        np.diff(rows.indptr)[:, None],
        next_state=rows.indices.astype(np.int32),
        probability=rows.data,
        reward=np.zeros(rows.nnz, float_type()),
        terminated=np.zeros(rows.nnz, bool),
    )
    describe = "row {} of transition".format
    checked = checks.distributions(lists.probability, describe, rows=lists)
    return on_device(lists.replace(probability=checked)), matrix.shape[1]


def result_of(name: str, value: Any, dtype: Any, shape: tuple[int, ...] = ()) -> Any:
    """What a user's function has returned, as this type."""
    array = np.asarray(value) if isinstance(value, bool) else jnp.asarray(value)
    if array.shape != shape:
        raise TypeError(f"{name} must have shape {shape}, not {array.shape}")
    if dtype == np.int32 and array.dtype.kind == "f":
        raise TypeError(
            f"{name} must be of integers, not {array.dtype}; round it, and use astype(int)"
        )
    # A number that is out of range must not wrap into it.
    wraps = dtype == np.int32 and array.dtype.itemsize > 4
    return (jnp.clip(array, -1, 2**31 - 1) if wraps else array).astype(dtype)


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


def _chosen(afterstates: int, code: Any, state: Array, action: Array, _: Array) -> Any:
    reached, reward = (x(state, action) if callable(x) else lookup(x, state, action) for x in code)
    reached = result_of("the afterstate", reached, np.int32)
    successor = jnp.where(reached.astype(jnp.uint32) < afterstates, reached, -1)
    certain = jnp.ones((), float_type())
    return certain, successor, result_of("the reward", reward, float_type()), jnp.bool_(False)


def _traced(
    adapter: Any, states: int, actions: int, events: int, chance: Any, code: Any
) -> Computed:
    outcome = Closure.of(adapter, code, _INDEX, _INDEX, _INDEX)
    sizes = {"states": states, "actions": actions, "events": events}
    return Computed(outcome=outcome, transition=chance, survey=None, **sizes)  # type: ignore[arg-type]


def _built(fields: dict[str, Any], sizes: Any, leading: Any, storage: Computed) -> MDP:
    """`leading` is the user's function, or array, that says where a pair leads."""

    def name(state: int) -> Any:
        return tuple(map(int, np.unravel_index(state, sizes))) if sizes else state

    def reached(state: int, action: int, event: int) -> str:
        given = jnp.int32(name(state)), jnp.int32(action)
        if storage.transition:
            found = leading(*given) if callable(leading) else leading[state, action]
            return f"afterstate {found}, but transition has {storage.transition.shape[0]} rows"
        found = np.asarray(leading(*given, jnp.int32(event))[1]).tolist()
        return f"next state {found}, but the states are {name(0)} to {name(storage.states - 1)}"

    def checked() -> tuple[Any, Array]:
        whole, legal = surveyed(storage, not is_small, name, reached)
        return whole.listed() if is_small else whole, legal

    is_small = math.prod(storage.shape) <= MOST_LISTED
    outcomes, legal = computed_now(checked, storage)
    build = checked_mdp if is_small else unlisted_mdp
    return computed_now(lambda: build(storage=outcomes, legal=legal, **fields), outcomes, fields)
