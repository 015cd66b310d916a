"""Logged transitions, checked and completed."""

from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.rollout import Rollout

_REQUIRED = "state", "action", "reward", "next_state", "terminated"
_OPTIONAL = "truncated", "next_action"
_UNKNOWN_LIMIT = np.int32(2**31 - 1)  # It tells a learner that the episodes do end.
Columns = dict[str, np.ndarray]


def columns_of(experience: Any) -> Columns:
    """From a `Rollout`, or from named columns, such as a dictionary or a data frame."""
    if checks.is_traced(experience):
        raise TypeError("replay checks its transitions, so they cannot be traced")
    if isinstance(experience, Rollout):
        mask, fields = np.asarray(experience.mask), vars(experience.transitions)
        return {name: np.asarray(fields[name])[mask] for name in (*_REQUIRED, *_OPTIONAL)}
    if not hasattr(experience, "keys"):
        raise TypeError(
            f"expected a Rollout or a dictionary of the columns {', '.join(_REQUIRED)}, "
            f"not {experience!r:.60}"
        )
    names = {str(name).strip().lower().replace(" ", "_"): name for name in experience}
    if missing := [name for name in _REQUIRED if name not in names]:
        raise ValueError(f"the column {missing[0]!r} is missing; there are {', '.join(names)}")
    wanted = (name for name in (*_REQUIRED, *_OPTIONAL) if name in names)
    columns = {name: _numbers(name, experience[names[name]]) for name in wanted}
    shape = (columns["state"].size,)
    if not columns["state"].size:
        raise ValueError("there are no transitions")
    for name, column in columns.items():
        checks.shaped(f"the column {name!r}", column, shape)
    for name in {"terminated", "truncated"} & set(columns):
        columns[name] = checks.flags(name, columns[name], shape, default=False)
    _require(np.isfinite(columns["reward"]), "the reward is not finite")
    columns["next_state"] = np.where(  # Logs often give an ending no state.
        columns["terminated"] & ~(columns["next_state"] >= 0), 0, columns["next_state"]
    )
    return columns


def _numbers(name: str, column: Any) -> np.ndarray:
    untyped = getattr(column, "dtype", None) == np.dtype(object)
    return checks.numeric_array(f"the column {name!r}", list(column) if untyped else column)


def _require(good: np.ndarray, problem: str, *columns: np.ndarray) -> None:
    if not good.all():
        row = int(np.argmin(good))
        raise ValueError(f"in row {row}, {problem.format(*(column[row] for column in columns))}")


def _indices(name: str, column: np.ndarray, count: int) -> np.ndarray:
    good = (column >= 0) & (column < count) & (column == np.floor(column))
    _require(good, f"{name} is {{}}, but must be a whole number from 0 to {count - 1}", column)
    return column.astype(np.int32)


def seen_task(columns: Columns, legal: Any, discount: Any) -> Task:
    """Logged outcomes need not be those of any model."""
    keys = [columns[name] for name in _REQUIRED]
    order = np.lexsort(keys[::-1])
    changes = np.array([key[order][1:] != key[order][:-1] for key in keys])
    pair = np.cumsum(np.append(True, changes[:2].any(axis=0)))
    outcomes = np.bincount(pair[np.append(True, changes.any(axis=0))])
    rewards, can_terminate = columns["reward"], columns["terminated"].any()
    is_only_cut = not can_terminate and np.any(columns.get("truncated", False))
    return Task(
        legal=legal,
        discount=discount,
        time_limit=_UNKNOWN_LIMIT if is_only_cut else None,  # type: ignore[arg-type]
        reward_range=np.array([rewards.min(), rewards.max()], float_type()),  # type: ignore[arg-type]
        can_terminate=can_terminate,  # type: ignore[arg-type]
        max_outcomes=int(outcomes.max()),
    )


def in_sequence(columns: Columns, task: Task, *, next_actions: bool, horizon: int | None) -> Any:
    """[T] transitions. An episode is cut wherever the next row does not go on from this one."""
    legal, terminated = np.asarray(task.legal), columns["terminated"]
    state, next_state = (_indices(n, columns[n], len(legal)) for n in ("state", "next_state"))
    action = _indices("action", columns["action"], task.num_actions)
    _require(legal[state, action], "action {} is illegal in state {}", action, state)

    rows = np.arange(len(state))
    follows = np.append(next_state[:-1] == state[1:], False)
    truncated = columns.get("truncated", False) | (~follows & ~terminated)
    done = terminated | truncated
    time = rows - np.maximum.accumulate(np.where(np.roll(done, 1), rows, 0))
    if horizon:
        _require(time < horizon, f"the episode is longer than the horizon of {horizon} steps")

    next_action = None
    if next_actions:
        if "next_action" not in columns:
            _require(
                terminated | ~truncated,
                "the episode is cut, so the next action is unknown; add a column next_action",
            )
        given = columns.get("next_action", np.roll(action, -1))
        next_action = np.where(terminated, legal.argmax(axis=1)[next_state], given)
        next_action = _indices("next_action", next_action, task.num_actions)
        _require(legal[next_state, next_action], "the next action {} is illegal", next_action)
    return Transition(
        state=state,  # type: ignore[arg-type]
        action=action,  # type: ignore[arg-type]
        reward=columns["reward"].astype(float_type()),  # type: ignore[arg-type]
        next_state=next_state,  # type: ignore[arg-type]
        next_legal=legal[next_state],
        discount=jax.numpy.where(terminated, 0, task.discount).astype(float_type()),
        terminated=terminated,  # type: ignore[arg-type]
        truncated=truncated,
        time=time.astype(np.int32),  # type: ignore[arg-type]
        next_action=next_action,  # type: ignore[arg-type]
    )


def in_rounds(transitions: Any, task: Task) -> Transition:
    """[T, S, A] transitions, from rows that give every legal pair once, then again, and so on."""
    legal = np.asarray(task.legal)
    rows, pairs = np.arange(len(transitions.state)), int(legal.sum())
    place = rows // pairs, transitions.state, transitions.action
    source = np.full((-(-len(rows) // pairs), *legal.shape), -1)
    source[place] = rows
    if (absent := (source < 0) & legal).any():
        raise ValueError(
            f"a synchronous learner needs each of the {pairs} legal pairs once in every {pairs} "
            "rows, but round {} lacks state {} with action {}".format(*checks.first_index(absent))
        )
    each, (_, state, action) = (
        jax.tree.map(lambda x: x[source], transitions),
        np.indices(source.shape),
    )
    return each.replace(
        state=state.astype(np.int32),
        action=action.astype(np.int32),
        reward=np.where(legal, each.reward, 0),
        discount=each.discount * (source >= 0),
        terminated=each.terminated | ~legal,
        truncated=np.zeros(source.shape, bool),
        time=np.zeros_like(each.time),
    )
