"""Validation of an MDP's fields, and their defaults."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import on_device
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.feasibility import infeasible_states
from jaxrl_tabular.model.storage import COLUMNS, Lists, Storage, from_entries, from_lists

ROUNDED = "probability", "reward", "discount"
_MOST_OUTCOMES = 2**31 - 1  # Indices are 32 bits wide.


def checked_fields(
    *,
    discount: Any,
    legal: Any = None,
    start: Any = None,
    time_limit: Any = None,
    state_names: Any = None,
    action_names: Any = None,
    reward_std: Any = None,
    rounded: Mapping[str, Any] | None = None,
    **outcomes: Any,
) -> dict[str, Any]:
    """Every field of an MDP in JAX's arrays, or an error that names the first bad entry.

    `rounded` has the entries of `MDP.rounded` for the fields that come from another MDP.
    """
    given = storage = _storage(**outcomes)
    shape = storage.shape
    if storage.probability.size > _MOST_OUTCOMES:
        raise ValueError(f"a model can store at most {_MOST_OUTCOMES:,} outcomes")
    legal = checks.flags("legal", legal, shape[:2], default=True)
    start = _start(start, shape[0])
    state_names = _names("state_names", state_names, shape[0])
    action_names = _names("action_names", action_names, shape[1])
    states, actions = state_names or range(shape[0]), action_names or range(shape[1])

    def pair(state: int, action: int) -> str:
        return f"state {states[state]!r}, action {actions[action]!r}"

    is_checked = not checks.is_traced(storage.probability, storage.next_state, legal)
    if not checks.is_traced(storage.probability, legal):
        used = legal if checks.is_traced(storage.reward) else storage.available(legal)
        storage = storage.replace(
            probability=checks.distributions(storage.probability, pair, used, storage)
        )
        if not checks.is_traced(storage.reward):
            storage = storage.replace(reward=_rewards(storage, used, pair))
        if not checks.is_traced(storage.next_state):
            storage = storage.replace(next_state=_next_states(storage, used, pair))
        if not checks.is_traced(storage.next_state, storage.terminated, start):
            _require_actions(start, legal, used, storage, states)

    known = dict(rounded or {})
    if checks.is_traced(storage.probability) and "probability" not in known:
        storage = storage.replace(probability=not_barely_negative(storage.probability))
    for name in "probability", "reward":
        known[name] = is_rounded(getattr(given, name), getattr(storage, name), known.get(name))
    if not is_checked:
        storage = storage.replace(next_state=as_indices(storage.next_state, shape[0]))
    types = np.int32, float_type(), float_type(), bool
    columns = {x: _converted(getattr(storage, x), y) for x, y in zip(COLUMNS, types, strict=True)}
    storage = storage.replace(**columns)
    start = _default_start(storage, legal) if start is None else start
    arrays = {
        "storage": storage,
        "legal": _converted(legal, bool),
        "start": _converted(start, float_type()),
        "reward_std": _reward_std(reward_std, shape[:2]),
    }
    numbers = checked_numbers(known, discount, time_limit)
    return on_device(arrays) | numbers | {"state_names": state_names, "action_names": action_names}


def unlisted_fields(
    storage: Storage,
    legal: Any,
    *,
    discount: Any,
    start: Any = None,
    time_limit: Any = None,
    state_names: Any = None,
    action_names: Any = None,
    reward_std: Any = None,
    rounded: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Like `checked_fields`, for outcomes that are not listed and were checked on their own."""
    states, actions, _ = storage.shape
    start = _default_start(storage, legal) if start is None else _start(start, states)
    known = {"probability": True, "reward": True, **(rounded or {})}
    return {
        **on_device({"storage": storage, "legal": legal, "start": _converted(start, float_type())}),
        **checked_numbers(known, discount, time_limit),
        "reward_std": on_device(_reward_std(reward_std, (states, actions))),
        "state_names": _names("state_names", state_names, states),
        "action_names": _names("action_names", action_names, actions),
    }


def checked_numbers(rounded: Mapping[str, Any], discount: Any, time_limit: Any) -> dict[str, Any]:
    given, error = checks.numeric_array("discount", discount), rounded.get("discount")
    is_above_one = not checks.is_traced(given) and (given > 1).all()
    discount = (checks.positive if is_above_one else checks.fraction)("discount", discount)
    spacing = float(np.finfo(float_type()).epsneg)
    if not checks.is_traced(discount):
        discount = _stored_discount(discount, spacing)
    if error is None and (checks.is_traced(discount) or given.dtype.itemsize <= discount.itemsize):
        # Floats below 1 are at most `spacing` apart. All that is nearer to 1 lands on the last.
        xp = namespace(discount)
        beside_one = xp.where(discount < 1, 1, xp.where(discount > 1, 2 * discount, 0))
        error = spacing * xp.where(discount >= 1 - spacing, beside_one, xp.minimum(discount, 0.5))
        error *= is_rounded(given, np.asarray(discount) if xp is np else discount, None)
    elif not checks.is_traced(discount):
        lost = abs(float(given) - float(discount))
        error = (0 if error is None else error) + (
            lost + np.finfo(float).epsneg if lost > 0 else 0.0
        )
    flags = [rounded["probability"], rounded["reward"], error]
    if time_limit is not None and not checks.is_traced(time_limit):
        time_limit = checks.whole_number("time_limit", time_limit, least=1, most=2**31 - 1)
    fields = {
        "discount": _converted(discount, float_type()),
        "time_limit": None if time_limit is None else _converted(time_limit, np.int32),
        "rounded": _converted(flags, float_type()),
    }
    return on_device(fields)


def _stored_discount(discount: float, spacing: float) -> Any:
    """One that is merely near 1 must not round to the undiscounted problem."""
    if discount < 1:
        discount = min(discount, 1 - spacing)
    elif discount > 1:
        discount = max(discount, 1 + 2 * spacing)
    return float_type().type(discount)


def _storage(
    *,
    storage: Any = None,
    lengths: Any = None,
    next_state: Any = None,
    probability: Any = None,
    reward: Any = None,
    **ending: Any,
) -> Lists:
    """From columns, or from a `storage` and those that replace its own."""
    if unknown := ending.keys() - {"terminated"}:
        raise TypeError(f"MDP got an unexpected keyword argument {min(unknown)!r}")
    named = {"next_state": next_state, "probability": probability, "reward": reward}
    given = {name: checks.numeric_array(name, x) for name, x in named.items() if x is not None}
    if storage is not None:
        storage = jax.tree.map(functools.partial(checks.numeric_array, "storage"), storage)
        if not ending and given.keys() <= {"reward"}:
            return (
                storage.with_reward(_reward(given["reward"], storage.shape)) if given else storage
            )
        kept = {x: storage.padded(x) for x in COLUMNS if x not in given and x not in ending}
        return _storage(lengths=lengths, **kept, **given, **ending)
    if missing := named.keys() - given.keys():
        raise TypeError(f"MDP needs the keyword argument {min(missing)!r}")

    shape = given["next_state"].shape
    if lengths is not None:
        lengths = checks.numeric_array("lengths", lengths)
        if checks.is_traced(lengths) or lengths.ndim != 2 or lengths.dtype.kind not in "iu":
            raise ValueError("lengths must be concrete integers of shape [states, actions]")
        if not lengths.size or lengths.min() < 0 or shape != (lengths.sum(),):
            raise ValueError(
                "lengths must not be negative, and must sum to the length of next_state, "
                f"which has shape {shape}"
            )
    elif len(shape) != 3 or 0 in shape:
        raise ValueError(
            f"next_state must have shape [states, actions, outcomes], none of them 0, not {shape}"
        )
    reward = given["reward"]
    by_pair = reward.shape == (shape[:2] if lengths is None else lengths.shape)
    columns = {
        "next_state": given["next_state"],
        "probability": checks.shaped("probability", given["probability"], shape),
        "reward": np.broadcast_to(0.0, shape)
        if by_pair
        else checks.shaped("reward", reward, shape),
        "terminated": checks.flags("terminated", ending.get("terminated"), shape, default=False),
    }
    storage = from_lists(**columns) if lengths is None else from_entries(lengths, **columns)
    return storage.with_reward(reward) if by_pair else storage


def _reward(reward: Any, shape: tuple[int, ...]) -> Any:
    if reward.shape not in (shape[:2], shape):
        raise ValueError(
            f"reward must have shape {shape}, or {shape[:2]} for each pair, not {reward.shape}"
        )
    return reward


def _reward_std(given: Any, pairs: tuple[int, ...]) -> Any:
    if given is None:
        return None
    std = _converted(checks.numeric_array("reward_std", given), float_type())
    if std.shape not in ((), pairs):
        raise ValueError(f"reward_std must be one number or have shape {pairs}, not {std.shape}")
    if not checks.is_traced(std) and (wrong := ~((std >= 0) & (std < np.inf))).any():
        place = checks.first_index(wrong)
        raise ValueError(
            f"reward_std{list(place) or ''} must be finite and at least 0, not {std[place]}"
        )
    return std


def is_rounded(given: Any, stored: Any, known: Any) -> Any:
    """Whether the numbers may not be exactly what was meant.

    They are taken as exact if they came in a wider type and float32 holds them. Those that came as
    float32 were most likely rounded to it, unless half of their digits are 0, as those of 3/8 are.
    """
    if checks.is_traced(given, stored):
        return True if known is None else known

    def differ(given: np.ndarray, stored: np.ndarray) -> bool:
        narrow = stored.astype(np.float32, copy=False)
        if known is not None:
            return (given != stored.astype(float_type(), copy=False)).any()
        if given.dtype == np.float32 and (narrow.view(np.uint32) % 2**12).any():
            return True
        return (given != narrow).any()

    with np.errstate(all="ignore"):  # Most models show it in their first few numbers.
        changed = differ(given.flat[:64], stored.flat[:64]) or differ(given, stored)
    return changed if known is None else namespace(known).maximum(known, changed)


def not_barely_negative(probability: Any) -> Any:
    """In float32, 1 - 0.6 - 0.4 is below 0. The derivative stays as it is."""
    rounding = 8 * jnp.finfo(float_type()).eps
    below = jnp.where((probability < 0) & (probability > -rounding), probability, 0)
    return probability - jax.lax.stop_gradient(below)


def _converted(array: Any, dtype: Any) -> Any:
    """A copy. JAX would compile a program for each conversion."""
    if checks.is_traced(array):
        return jnp.asarray(array, dtype)
    with np.errstate(all="ignore"):
        return np.array(array, dtype, order="C")


def _names(field: str, names: Any, count: int) -> tuple[Any, ...] | None:
    if names is None:
        return None
    names = tuple(names.tolist() if hasattr(names, "tolist") else names)
    if len(names) != count or len(set(names)) != count:
        raise ValueError(f"{field} must be {count} distinct labels, not {names!r:.60}")
    return names


def _start(start: Any, num_states: int) -> Any:
    if start is None:
        return None
    array = checks.numeric_array("start", start)
    if checks.is_traced(array):
        return (
            checks.shaped("start", array, (num_states,))
            if array.ndim
            else jnp.arange(num_states) == array
        )
    if not array.ndim:
        state = checks.whole_number("the start state", array.item(), least=0, most=num_states - 1)
        return np.arange(num_states) == state
    return checks.distributions(checks.shaped("start", array, (num_states,)), lambda: "start")


def _first_wrong(wrong: np.ndarray, column: Any, storage: Lists, used: np.ndarray) -> Any:
    """The state, action and entry of the first possible outcome that is `wrong`, or None."""
    if wrong.any() and (wrong := wrong & storage.spread(used) & (storage.probability > 0)).any():
        index = checks.first_index(wrong)
        return *storage.pairs_of(*index), np.broadcast_to(column, wrong.shape)[index]
    return None


def _rewards(storage: Lists, used: np.ndarray, pair: Callable[..., str]) -> np.ndarray:
    with np.errstate(over="ignore"):
        stored = storage.reward.astype(float_type(), copy=False)
    if found := _first_wrong(~np.isfinite(stored), storage.reward, storage, used):
        raise ValueError(
            f"{pair(*found[:2])} has reward {found[2]}, which is not a finite {float_type()}"
        )
    return stored


def _next_states(storage: Lists, used: np.ndarray, pair: Callable[..., str]) -> np.ndarray:
    next_state, states = storage.next_state, len(used)
    if next_state.dtype.kind != "f" and 0 <= next_state.min() <= next_state.max() < states:
        return next_state
    valid = (next_state >= 0) & (next_state < states) & (next_state == np.floor(next_state))
    if found := _first_wrong(~valid, next_state, storage, used):
        raise ValueError(
            f"{pair(*found[:2])} has next state {found[2]:.12g}, "
            f"but the states are 0 to {states - 1}"
        )
    return np.where(valid, next_state, 0)


def as_indices(numbers: Any, count: int) -> Any:
    """As int32, in which what is no index below `count` must not become one."""
    if numbers.dtype == np.int32:
        return numbers
    xp = namespace(numbers)
    is_index = (numbers >= 0) & (numbers < count)
    if numbers.dtype.kind == "f":
        is_index &= numbers == xp.floor(numbers)
    return xp.where(is_index, xp.where(is_index, numbers, 0).astype(np.int32), -1)


def _require_actions(
    start: np.ndarray | None,
    legal: np.ndarray,
    used: np.ndarray,
    storage: Lists,
    names: Sequence[Any],
) -> None:
    """Only a terminal state can do without an action."""
    stuck = ~legal.any(axis=-1)
    if not stuck.any():
        return
    states, entries = np.arange(len(legal)), storage.replace(reward=0).entries(used)
    if start is None:
        start = ~np.isin(states, entries.next_state[entries.terminated])
    entered = (start > 0) | np.isin(states, entries.next_state[~entries.terminated])
    if (wrong := stuck & entered).any():
        raise ValueError(
            f"state {names[int(np.argmax(wrong))]!r} has no legal action, but an episode can start "
            "or go on there; give it an action, mark the outcomes that enter it as terminated, "
            "or, if none does, give a start"
        )


def _default_start(storage: Storage, legal: Any) -> Any:
    """Uniform, but for terminal states with no action, and infeasible ones if there are others."""
    if not storage.has_outcomes:  # A simulator has its own starts, and no infeasible state.
        return np.full(len(legal), 1 / len(legal))
    if checks.is_traced(storage, legal):
        return _traced_default_start(*lax.stop_gradient((storage, legal)))
    storage = jax.tree.map(np.asarray, storage) if storage.is_stored else storage
    return _uniform_where_feasible(storage, np.asarray(legal))


def _uniform_where_feasible(storage: Storage, legal: Any) -> Any:
    infeasible = infeasible_states(storage, legal, storage.available(legal))
    xp = checks.namespace_for(infeasible)
    acts = legal.any(axis=1)
    feasible = acts & ~xp.asarray(infeasible)
    chosen = xp.where(feasible.any(), feasible, acts)
    return chosen / chosen.sum()


_traced_default_start = jax.jit(_uniform_where_feasible)
