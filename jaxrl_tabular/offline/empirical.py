"""`from_experience`: the model that makes logged transitions most likely."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.float64 import in_float64
from jaxrl_tabular.core.numerics import float_type, namespace
from jaxrl_tabular.model.mdp import MDP, checked_mdp
from jaxrl_tabular.model.storage.padded import Padded
from jaxrl_tabular.model.storage.ragged import Ragged
from jaxrl_tabular.runs.columns import Log, checked_shape, spoiled_unless
from jaxrl_tabular.runs.logged_steps import first_rows

_BYTES_PER_PAIR = 160  # With the copies that are made on the way
_MOST_ENTRIES = 2**30  # The sum of two positions must fit in 32 bits.
_ENTRIES_PER_ROW = 2  # Up to this, an entry for every possible outcome is cheaper than sorting.


class _Layout(NamedTuple):
    """The lists of outcomes, end to end. Each pair has at least one entry."""

    lengths: Any  # [S * A]
    owner: Any  # For each entry, its pair
    destination: Any  # For each entry, 2 * next state + terminated; anything if no row has it
    entry: Any  # For each row; past the last entry if the row is masked


def from_experience(
    experience: Any, *, shape: tuple[int, int], discount: Any, unseen: Any = 0
) -> tuple[MDP, Array]:
    """The empirical model of logged transitions, and how often each pair was taken.

    A pair's outcomes are the distinct next states and endings that followed it, each with its
    share of the visits and its mean reward. The start distribution is that of the episodes' first
    states. Memory grows with the rows and the pairs, and it works under `jit`, `vmap` and `grad`.

    Args:
        experience: A `Rollout` or columns, as for `replay`. The start distribution needs the rows
            in order.
        shape: The numbers of states and actions.
        discount: That of the model.
        unseen: What a pair that was never taken pays, as it terminates: a number, or [S, A].
            With -inf, no policy takes it.

    Returns:
        The MDP, and [S, A] counts. Invalid traced data give NaN in the one and -1 in the other.
    """
    states, actions = shape = checked_shape(shape)
    log, pairs = Log.of(experience), states * actions
    if pairs + len(log) > _MOST_ENTRIES:
        raise ValueError(f"the pairs and the rows together may be at most {_MOST_ENTRIES:,}")
    machine.require_memory(_BYTES_PER_PAIR * pairs, f"a model of shape {shape}")
    unseen = _checked_unseen(unseen, shape)
    log.check(states, actions)

    columns, is_valid = log.columns, log.is_valid()
    pair = log.where_used(columns["state"] * actions + columns["action"], pairs)
    destination = 2 * columns["next_state"] + columns["terminated"]
    is_layout_known = not checks.is_traced(pair, destination)
    layout = (_known_layout if is_layout_known else _traced_layout)(pair, destination, shape)
    outcomes, visits = _outcomes(layout, columns["reward"], unseen, shape)
    outcomes = {name: spoiled_unless(is_valid, x) for name, x in outcomes.items()}
    if is_layout_known:
        outcomes["lengths"] = layout.lengths.reshape(shape)
    else:
        outcomes = {"storage": _traced_storage(layout, outcomes, shape, len(log))}
    if checks.is_traced(is_valid):
        visits = jnp.where(is_valid, visits, -1)
    mdp = checked_mdp(**outcomes, start=_start(log, states), discount=discount)
    return mdp, machine.on_device(visits.reshape(shape))


def _checked_unseen(unseen: Any, shape: tuple[int, int]) -> Any:
    """[S * A]"""
    unseen = checks.numeric_array("unseen", unseen)
    if unseen.shape not in ((), shape):
        raise ValueError(f"unseen must be one number or have shape {shape}, not {unseen.shape}")
    if not checks.is_traced(unseen) and not (unseen < np.inf).all():
        raise ValueError("unseen must be finite or -inf")
    return namespace(unseen).broadcast_to(unseen, shape).reshape(-1)


def _is_cheap_to_list_all(shape: tuple[int, int], rows: int) -> bool:
    pairs = shape[0] * shape[1]
    return pairs * 2 * shape[0] <= min(_ENTRIES_PER_ROW * (rows + pairs), _MOST_ENTRIES)


def _known_layout(pair: np.ndarray, destination: np.ndarray, shape: tuple[int, int]) -> _Layout:
    """With no entry to spare."""
    pairs, width = shape[0] * shape[1], 2 * shape[0]
    untaken = np.flatnonzero(np.bincount(pair, minlength=pairs)[:pairs] == 0)
    codes = np.append(pair.astype(np.int64) * width + destination, untaken * width)
    if _is_cheap_to_list_all(shape, len(pair)):
        is_seen = np.bincount(codes) > 0
        distinct, entry = np.flatnonzero(is_seen), (is_seen.cumsum() - 1)[codes]
    else:
        distinct, entry = np.unique(codes, return_inverse=True)
    owner, reached = np.divmod(distinct[distinct < pairs * width], width)
    return _Layout(np.bincount(owner), owner, reached, entry[: len(pair)])


def _longest(shape: tuple[int, int], rows: int) -> int:
    return min(2 * shape[0], rows)


@functools.partial(jax.jit, static_argnums=2)
def _traced_layout(pair: Array, destination: Array, shape: tuple[int, int]) -> _Layout:
    """With as many entries as any data of this size could need."""
    pairs, rows, width = shape[0] * shape[1], len(pair), 2 * shape[0]
    if _is_cheap_to_list_all(shape, rows):
        owner, reached = jnp.divmod(jnp.arange(pairs * width, dtype=np.int32), width)
        return _Layout(jnp.full(pairs, width), owner, reached, pair * width + destination)

    longest = _longest(shape, rows)
    size, numbers = min(rows + pairs, pairs * longest), jnp.arange(rows, dtype=np.int32)
    pair, destination, order = lax.sort((pair, destination, numbers), num_keys=2, is_stable=False)
    is_new = jnp.append(True, (pair[1:] != pair[:-1]) | (destination[1:] != destination[:-1]))
    distinct = jax.ops.segment_sum(is_new.astype(np.int32), pair, pairs, indices_are_sorted=True)
    lengths = _filled(jnp.maximum(distinct, 1), size, longest)
    empty_before = jnp.cumsum(lengths - distinct) - (lengths - distinct)
    entry = jnp.where(pair < pairs, jnp.cumsum(is_new) - 1 + empty_before[pair], size)
    return _Layout(
        lengths=lengths,
        owner=jnp.repeat(jnp.arange(pairs, dtype=np.int32), lengths, total_repeat_length=size),
        destination=jnp.zeros(size, np.int32).at[entry].set(destination, mode="drop"),
        entry=jnp.zeros_like(entry).at[order].set(entry, unique_indices=True),
    )


def _filled(lengths: Array, total: int, longest: int) -> Array:
    """The first lists grow, up to the `longest`, until all have this `total`."""
    spare = total - lengths.sum(dtype=np.int32)
    room = jnp.minimum(longest - lengths, spare)
    taken = lax.associative_scan(lambda x, y: jnp.minimum(x + y, spare), room)
    return lengths + jnp.diff(taken, prepend=0)


def _sums(terms: Any, index: Any, count: int) -> Any:
    """By `index`, of which what is not below `count` is left out. No `terms` means ones."""
    if not checks.is_traced(terms, index):
        return np.bincount(index, terms, count)[:count]
    terms = jnp.ones(len(index), np.int32) if terms is None else terms
    return jax.ops.segment_sum(terms, index, count)


def _mean_rewards(reward: Any, entry: Any, counts: Any) -> Any:
    samples = namespace(counts).maximum(counts, 1)
    if not checks.is_traced(reward, entry):
        return _sums(reward, entry, len(counts)) / samples
    # A long sum in float32 drifts. No derivative passes through float64, so these zeros carry it.
    zeros = _sums(reward - lax.stop_gradient(reward), entry, len(counts)) / samples
    return in_float64(_wide_means, reward, entry, samples) + zeros


def _wide_means(_: Any, reward: Array, entry: Array, samples: Array) -> Array:
    return jax.ops.segment_sum(reward.astype(np.float64), entry, len(samples)) / samples


def _outcomes(
    layout: _Layout, reward: Any, unseen: Any, shape: tuple[int, int]
) -> tuple[dict[str, Any], Any]:
    """The flat columns of the model, and the visits to each pair."""
    owner, xp = layout.owner, namespace(layout)
    counts = _sums(None, layout.entry, len(owner))
    visits = _sums(counts, owner, len(unseen)).astype(np.int32)
    is_taken, is_first = visits[owner] > 0, xp.diff(owner, prepend=-1) > 0
    mean = _mean_rewards(reward, layout.entry, counts)
    instead = namespace(unseen, owner).asarray(unseen)[owner]
    columns = {
        "next_state": xp.where(is_taken, layout.destination // 2, owner // shape[1]),
        "probability": xp.where(is_taken, counts / xp.maximum(visits[owner], 1), is_first),
        "reward": namespace(mean, instead).where(is_taken, mean, instead),
        "terminated": ~is_taken | (layout.destination % 2 == 1),
    }
    return columns, visits


def _traced_storage(
    layout: _Layout, columns: dict[str, Any], shape: tuple[int, int], rows: int
) -> Padded | Ragged:
    if _is_cheap_to_list_all(shape, rows):
        return Padded(**{name: x.reshape(*shape, -1) for name, x in columns.items()})
    return Ragged(
        **columns,
        offsets=jnp.append(0, jnp.cumsum(layout.lengths)).astype(np.int32),
        pair=layout.owner,
        num_actions=shape[1],
        longest=_longest(shape, rows),
    )


def _start(log: Log, states: int) -> Any:
    """Uniform if every row is masked."""
    is_first, state = first_rows(log), log.columns["state"]
    counts = _sums(None, namespace(is_first, state).where(is_first, state, states), states)
    counts = namespace(counts).where(counts.any(), counts, 1)
    return (counts / counts.sum()).astype(float_type())
