"""Validation of an MDP's fields, and their defaults."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type


def available_actions(legal: Any, probability: Any, reward: Any) -> Any:
    return legal & ~((probability > 0) & (reward == -np.inf)).any(axis=-1)


def checked_fields(
    *,
    next_state: Any,
    probability: Any,
    reward: Any,
    terminated: Any,
    legal: Any,
    start: Any,
    discount: Any,
    time_limit: Any,
    state_names: Any,
    action_names: Any,
) -> dict[str, Any]:
    """Every field of an MDP as a JAX array, or an error that names the first bad entry."""
    next_state = checks.numeric_array("next_state", next_state)
    shape = next_state.shape
    if len(shape) != 3 or 0 in shape:
        raise ValueError(
            f"next_state must have shape [states, actions, outcomes], none of them 0, not {shape}"
        )
    probability = checks.shaped("probability", probability, shape)
    reward = checks.shaped("reward", reward, shape)
    terminated = checks.flags("terminated", terminated, shape, default=False)
    legal = checks.flags("legal", legal, shape[:2], default=True)
    start = _start(start, shape[0])
    state_names = _names("state_names", state_names, shape[0])
    action_names = _names("action_names", action_names, shape[1])
    states, actions = state_names or range(shape[0]), action_names or range(shape[1])

    def pair(state: int, action: int) -> str:
        return f"state {states[state]!r}, action {actions[action]!r}"

    if not checks.is_traced(probability, legal):
        used = legal if checks.is_traced(reward) else available_actions(legal, probability, reward)
        probability = checks.distributions(probability, pair, used)
        possible = used[..., None] & (probability > 0)
        if not checks.is_traced(reward):
            reward = _rewards(reward, possible, pair)
        if not checks.is_traced(next_state):
            next_state = _next_states(next_state, possible, pair)
        if not checks.is_traced(next_state, terminated, start):
            start = _start_with_actions(start, used, next_state, possible, terminated, states)

    fields = {
        "next_state": _on_device(next_state, np.int32),
        "probability": _on_device(probability, float_type()),
        "reward": _on_device(reward, float_type()),
        "terminated": _on_device(terminated, bool),
        "legal": _on_device(legal, bool),
        "start": _on_device(
            np.full(shape[0], 1 / shape[0]) if start is None else start, float_type()
        ),
        "discount": _on_device(_discount(discount), float_type()),
        "time_limit": _time_limit(time_limit),
        "state_names": state_names,
        "action_names": action_names,
    }
    if shape[0] == shape[2] and not checks.is_traced(fields):
        fields["matrix_excess"] = _matrix_excess(next_state, probability, reward, terminated, used)
    return fields


def _on_device(array: Any, dtype: Any) -> Any:
    """A copy. JAX would compile a program for each conversion."""
    if checks.is_traced(array):
        return jnp.asarray(array, dtype)
    with np.errstate(all="ignore"):
        return jax.device_put(np.array(array, dtype))


def _matrix_excess(
    next_state: np.ndarray,
    probability: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    used: np.ndarray,
) -> float | None:
    plain = (
        (next_state == np.arange(len(next_state))).all()
        and not terminated.any()
        and (reward == reward[..., :1]).all()
        and np.isfinite(probability[~used]).all()
        and used.any(axis=1).all()
    )
    if not plain:
        return None
    # In float64 the sum has its own rounding, which multiples of 2^-20 escape.
    wide = probability.dtype == np.float64
    coarse = np.round(probability * 2.0**20) / 2.0**20 if wide else probability
    excess = (
        coarse.sum(axis=-1, dtype=float) - 1 + ((probability - coarse).sum(axis=-1) if wide else 0)
    )
    return float(np.abs(excess[used]).max())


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


def _rewards(reward: np.ndarray, possible: np.ndarray, pair: Callable[..., str]) -> np.ndarray:
    with np.errstate(over="ignore"):
        stored = reward.astype(float_type(), copy=False)
    if (wrong := possible & ~np.isfinite(stored)).any():
        index = checks.first_index(wrong)
        raise ValueError(
            f"{pair(*index[:2])} has reward {reward[index]}, which is not a finite {float_type()}"
        )
    return stored


def _next_states(
    next_state: np.ndarray, possible: np.ndarray, pair: Callable[..., str]
) -> np.ndarray:
    valid = (
        (next_state >= 0) & (next_state < len(next_state)) & (next_state == np.floor(next_state))
    )
    if (wrong := possible & ~valid).any():
        index = checks.first_index(wrong)
        raise ValueError(
            f"{pair(*index[:2])} has next state {next_state[index]:.12g}, "
            f"but the states are 0 to {len(next_state) - 1}"
        )
    return np.where(valid, next_state, 0).astype(np.int32, copy=False)


def _start_with_actions(
    start: np.ndarray | None,
    available: np.ndarray,
    next_state: np.ndarray,
    possible: np.ndarray,
    terminated: np.ndarray,
    names: Sequence[Any],
) -> np.ndarray | None:
    """Check that an action exists wherever one is needed. The default start skips terminals."""
    stuck = ~available.any(axis=-1)
    if not stuck.any():
        return start
    states = np.arange(len(available))
    if start is None:
        start = ~(stuck & np.isin(states, next_state[possible & terminated]))
        start = start / start.sum()
    if (wrong := stuck & ((start > 0) | np.isin(states, next_state[possible & ~terminated]))).any():
        raise ValueError(
            f"state {names[int(np.argmax(wrong))]!r} has no legal action, but an episode can start "
            "or go on there; give it an action, or mark the outcomes that enter it as terminated"
        )
    return start


def _discount(discount: Any) -> Any:
    discount = checks.fraction("discount", discount)
    if checks.is_traced(discount) or discount == 1:
        return discount
    # A discount just below 1 must not round to the undiscounted problem.
    return min(discount, 1 - float(np.finfo(float_type()).epsneg))


def _time_limit(limit: Any) -> Any:
    if limit is None:
        return None
    if not checks.is_traced(limit):
        limit = checks.whole_number("time_limit", limit, least=1, most=2**31 - 1)
    return _on_device(limit, np.int32)
