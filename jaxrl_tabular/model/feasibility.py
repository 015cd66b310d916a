"""States that are worth -inf.

A *dead end* has legal actions, and each pays -inf. A state is *infeasible* if it is a dead end, or
if each of its actions risks an infeasible state. A state with no legal action at all is terminal.
"""

import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit, without_debugging
from jaxrl_tabular.core.concrete import computed_now
from jaxrl_tabular.model.storage import Storage
from jaxrl_tabular.model.storage.factored import Factored

_MOST_PASSES = 64  # Listing a small model and searching it takes about as long.


def dead_ends(legal: Any, available: Any) -> Any:
    return legal.any(axis=-1) & ~available.any(axis=-1)


def infeasible_states(storage: Storage, legal: Any, available: Any) -> Any:
    """[S]: where no policy can stay clear of the dead ends."""
    return spread_back(storage, dead_ends(legal, available), available, needs_all=True)


def endangered_states(storage: Storage, legal: Any, available: Any, taken: Any) -> Any:
    """[S]: where the [S, A] actions that are `taken` have some chance of reaching a dead end."""
    return spread_back(storage, dead_ends(legal, available), available & taken, needs_all=False)


def spread_back(storage: Storage, lost: Any, used: Any, *, needs_all: bool) -> Any:
    """A state is lost too if all its `used` pairs risk a lost state, or else if one does."""
    if checks.is_traced(storage, lost, used):
        return _in_passes(*lax.stop_gradient((storage, lost, used)), needs_all)
    lost = np.asarray(lost)
    if not lost.any():
        return lost
    if isinstance(storage, Factored):
        return _over_factors(jax.tree.map(np.asarray, storage), lost, np.asarray(used), needs_all)
    if storage.is_listed:
        return _by_search(storage, lost, np.asarray(used), needs_all)
    with without_debugging():
        return np.asarray(computed_now(lambda: _in_passes(storage, lost, used, needs_all)))


@functools.partial(cached_jit, static=(3,))
def _in_passes(storage: Storage, lost: Array, used: Array, needs_all: bool) -> Array:
    def one_pass(last: tuple[Array, Array]) -> tuple[Array, Array]:
        lost = last[0]
        risky = used & storage.onward(used).risks(lost)
        found = risky.any(axis=1) & ~lost
        if needs_all:
            found &= (risky == used).all(axis=1)
        return lost | found, found.any()

    def all_passes() -> Array:
        return lax.while_loop(lambda last: last[1], one_pass, (lost, lost.any()))[0]

    # XLA would prepare the outcomes for a loop that makes no pass.
    return lax.cond(lost.any(), all_passes, lambda: lost)


def _over_factors(
    storage: Factored, lost: np.ndarray, used: np.ndarray, needs_all: bool
) -> np.ndarray:
    """The same passes in NumPy, which compiles nothing for each model of a list."""
    lost, was_risky = lost.copy(), np.zeros(storage.transition.rows, bool)
    for count in itertools.count():
        if count == _MOST_PASSES and storage.is_listed:
            return _by_search(storage, lost, used, needs_all)
        is_risky = storage.transition.reaches(lost)
        if (is_risky == was_risky).all():
            break
        risky = used & is_risky[storage.afterstate]
        found = risky.any(axis=1)
        lost |= found & (risky == used).all(axis=1) if needs_all else found
        was_risky = is_risky
    return lost


def _by_search(storage: Storage, lost: np.ndarray, used: np.ndarray, needs_all: bool) -> np.ndarray:
    """Each outcome is looked at once, where passes would take one for each link of a long chain."""
    entries, actions = storage.listed().entries(used), used.shape[1]
    goes_on = ~entries.terminated
    reached = entries.next_state[goes_on]
    incoming = (entries.state * actions + entries.action)[goes_on][np.argsort(reached)]
    counts = np.bincount(reached, minlength=len(lost))
    ends = np.cumsum(counts)

    lost, is_safe, newest = lost.copy(), used.flatten(), np.flatnonzero(lost)
    left = used.sum(axis=1) if needs_all else np.ones(len(lost), int)
    while len(newest):
        sizes = counts[newest]
        places = np.repeat(ends[newest] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
        pairs = np.unique(incoming[places][is_safe[incoming[places]]])
        is_safe[pairs] = False
        owners, risky = np.unique(pairs // actions, return_counts=True)
        left[owners] -= risky
        newest = owners[(left[owners] <= 0) & ~lost[owners]]
        lost[newest] = True
    return lost
