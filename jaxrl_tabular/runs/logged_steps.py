"""What a learner is shown of a log: its episodes, its task, and one transition after another."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.task import Task
from jaxrl_tabular.runs.columns import Log


class Rows(Struct):
    """[T] columns, or for a synchronous learner [T, S, A] ones."""

    state: Any
    action: Any
    reward: Any
    next_state: Any
    terminated: Any
    truncated: Any
    time: Any
    next_action: Any
    mask: Any  # None if all rows count


class LoggedTask(Task):
    """Logged outcomes need not be those of any model, and a log does not tell its time limit."""

    has_cuts: Any  # Whether any row is marked as truncated

    @classmethod
    def seen_in(cls, log: Log, legal: Any, discount: Any) -> Self:
        reward = log.columns["reward"]
        least, most = log.where_used(reward, np.inf).min(), log.where_used(reward, -np.inf).max()
        xp = namespace(least)
        return cls(
            legal=legal,
            discount=discount,
            time_limit=None,
            reward_range=xp.where(least <= most, xp.stack([least, most]), 0).astype(float_type()),
            can_terminate=log.columns["terminated"].any(),
            max_outcomes=_most_outcomes(log, *legal.shape),
            has_cuts=log.columns.get("truncated", np.False_).any(),
        )

    @property
    def is_endless(self) -> Any:
        return ~(self.can_terminate | self.has_cuts)


def _most_outcomes(log: Log, states: int, actions: int) -> int:
    """Of any pair. Where rows are traced, each may differ from every other."""
    columns = log.columns
    if checks.is_traced(columns["state"], columns["action"]):
        return len(log)
    pair = columns["state"].astype(np.int64) * actions + columns["action"]
    reward, destination = columns["reward"], 2 * columns["next_state"] + columns["terminated"]
    if checks.is_traced(reward, destination):
        return int(np.bincount(pair).max())
    moves, move = np.unique(pair * (2 * states) + destination, return_inverse=True)
    if reward.dtype == np.float32:
        reward = reward.view(np.uint32)
    else:
        reward = np.unique(reward, return_inverse=True)[1]
    outcomes = np.sort(move << 32 | reward)  # Sorting one key is ten times as quick as `lexsort`.
    distinct = outcomes[np.diff(outcomes, prepend=-1) > 0]
    return int(np.bincount(moves[distinct >> 32] // (2 * states)).max())


def _running_max(numbers: Any) -> Any:
    return np.maximum.accumulate(numbers) if namespace(numbers) is np else lax.cummax(numbers)


def _ranks(log: Log) -> Any:
    """For each row, how many that count come before it."""
    if log.mask is None:
        return np.arange(len(log), dtype=np.int32)
    return log.mask.cumsum(dtype=np.int32) - log.mask


def _in_next_row(log: Log, column: Any) -> Any:
    """The entry of the next row that counts, or -1 if there is none."""
    later = namespace(column).append(column[1:], np.int32(-1))
    if log.mask is None:
        return later
    distance_to_end = log.where_used(np.arange(len(log), 0, -1, dtype=np.int32), 0)
    xp, nearest = namespace(log.mask, column), _running_max(distance_to_end[::-1])[::-1]
    return xp.asarray(later)[len(log) - 1 - xp.append(nearest[1:], np.int32(0))]


def episodes_of(log: Log) -> tuple[Any, Any]:
    """Whether each row is truncated, and its time in its episode.

    An episode is cut wherever the next row does not go on from this one.
    """
    columns, rank = log.columns, _ranks(log)
    follows = columns["next_state"] == _in_next_row(log, columns["state"])
    truncated = columns.get("truncated", False) | ~(follows | columns["terminated"])
    done = log.where_used(columns["terminated"] | truncated, False)
    xp = namespace(done)
    ended = _running_max(xp.where(done, rank + 1, 0))
    return truncated, rank - xp.append(np.int32(0), ended[:-1])


def first_rows(log: Log) -> Any:
    """Whether each row begins an episode."""
    return log.where_used(episodes_of(log)[1] == 0, False)


def _is_legal(legal: Any, state: Any, action: Any) -> Any:
    if isinstance(legal, np.ndarray) and legal.all():
        return np.ones(state.shape, bool)
    return namespace(legal, state, action).asarray(legal)[state, action]


def _some_legal_action(legal: Any, state: Any) -> Any:
    if isinstance(legal, np.ndarray) and legal[:, 0].all():
        return np.int32(0)
    return namespace(legal, state).asarray(legal.argmax(axis=1).astype(np.int32))[state]


def in_sequence(log: Log, legal: Any, *, next_actions: bool, horizon: int | None) -> Rows:
    state, action = log.columns["state"], log.columns["action"]
    log.require(_is_legal(legal, state, action), "action {} is illegal in state {}", action, state)
    truncated, time = episodes_of(log)
    if horizon:
        log.require(time < horizon, f"the episode is longer than the horizon of {horizon} steps")
    return Rows(
        state=state,
        # An engine may compute a masked step and discard it, and a NaN there would spoil gradients.
        action=log.where_used(action, _some_legal_action(legal, state)),
        reward=log.columns["reward"],
        next_state=log.columns["next_state"],
        terminated=log.columns["terminated"],
        truncated=truncated,
        time=time,
        next_action=_next_actions(log, legal, truncated) if next_actions else None,
        mask=log.mask,
    )


def _next_actions(log: Log, legal: Any, truncated: Any) -> Any:
    reached, terminated = log.columns["next_state"], log.columns["terminated"]
    if (given := log.columns.get("next_action")) is None:
        log.require(
            terminated | ~truncated,
            "the episode is cut, so the next action is unknown; add a column next_action",
        )
        given = _in_next_row(log, log.columns["action"])
    is_idle, stand_in = log.where_used(terminated, True), _some_legal_action(legal, reached)
    given = namespace(is_idle, stand_in, given).where(is_idle, stand_in, given)
    actions = log.indices("next_action", given, legal.shape[1])
    log.require(_is_legal(legal, reached, actions), "the next action {} is illegal", actions)
    return log.where_used(actions, stand_in)


def in_rounds(log: Log, rows: Rows, legal: Any) -> Rows:
    """From rows that give every legal pair once, then again, and so on."""
    pairs, count = legal.sum(), len(log) if log.mask is None else log.mask.sum()
    fewest_pairs = len(legal) if checks.is_traced(legal) else int(pairs)
    rounds = np.arange(-(-len(log) // fewest_pairs))
    is_begun = (rounds * pairs < count)[:, None, None]
    may_lack_rounds = checks.is_traced(is_begun) or not is_begun.all()
    place = log.where_used(_ranks(log) // pairs, len(rounds)), rows.state, rows.action
    source: Any = np.full((len(rounds) + 1, *legal.shape), -1, np.int32)
    if checks.is_traced(place):
        source = jnp.asarray(source).at[place].set(np.arange(len(log), dtype=np.int32))
    else:
        source[place] = np.arange(len(log))
    source = source[:-1]  # The masked rows went to the last round.
    absent = (source < 0) & legal[None] & is_begun
    if checks.is_traced(absent):
        log.require_traced(~absent.any())
    elif absent.any():
        raise ValueError(
            f"a synchronous learner needs each of the {pairs} legal pairs once in every {pairs} "
            "rows, but round {} lacks state {} with action {}".format(*checks.first_index(absent))
        )
    xp, (_, state, action) = namespace(rows, source, legal), np.indices(source.shape, np.int32)
    each = jax.tree.map(lambda column: xp.asarray(column)[source], rows)
    return each.replace(
        state=state,
        action=action,
        reward=xp.where(legal[None], each.reward, 0),
        terminated=each.terminated | ~legal[None],
        truncated=np.zeros(source.shape, bool),
        time=np.zeros(source.shape, np.int32),
        mask=xp.broadcast_to(is_begun, source.shape) if may_lack_rounds else None,
    )
