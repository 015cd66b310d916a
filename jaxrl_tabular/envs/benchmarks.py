"""Test problems from the research literature."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.randomness import seed_words
from jaxrl_tabular.envs.building import Listed, numbered, size
from jaxrl_tabular.model.mdp import MDP

Chances = tuple[float, float, float]  # Of going left, staying and going right
_LONGEST_EXCHANGED = 8


def _riverswim(
    states: int,
    swims: tuple[Chances, Chances, Chances],
    pay: tuple[float, float, float],
    **fields: Any,
) -> MDP:
    """`swims`: first, inner and last states. `pay`: resting, then slipping or staying last."""
    last = size("states", states, 3) - 1

    def outcomes(state: int, swim: int) -> Listed:
        if not swim:
            return [(1, max(state - 1, 0), pay[0] if state == 0 else 0)]
        chances = swims[0] if state == 0 else swims[2] if state == last else swims[1]
        rewards = (*pay[1:], 0) if state == last else (0, 0, 0)
        return list(zip(chances, range(state - 1, state + 2), rewards, strict=True))

    return numbered(outcomes, last + 1, ("left", "right"), **fields)


def riverswim_strehl_littman(states: int = 6, *, discount: Any = 0.95) -> MDP:
    """RiverSwim as in Strehl and Littman (2008): 5 for resting, 10,000 for holding the far end."""
    swims = (0, 0.7, 0.3), (0.1, 0.6, 0.3), (0.7, 0.3, 0)
    return _riverswim(states, swims, (5, 0, 10_000), start={1: 0.5, 2: 0.5}, discount=discount)


def riverswim_osband(states: int = 6, *, discount: Any = 0.95) -> MDP:
    """RiverSwim as in Osband, Russo and Van Roy (2013): 0.005 for resting, 1 at the far end."""
    swims = (0, 0.4, 0.6), (0.05, 0.6, 0.35), (0.4, 0.6, 0)
    return _riverswim(states, swims, (0.005, 1, 1), start=0, discount=discount)


def forest(
    states: int = 3,
    *,
    wait_reward: float = 4.0,
    cut_reward: float = 2.0,
    fire: float = 0.1,
    discount: Any = 0.9,
) -> MDP:
    """Forest management, as in pymdptoolbox. The two rewards are those of the oldest forest."""
    oldest, fire = size("states", states, 2) - 1, checks.fraction("fire", fire)

    def outcomes(age: int, cut: int) -> Listed:
        if cut:
            return [(1, 0, cut_reward if age == oldest else min(age, 1))]
        pay = wait_reward if age == oldest else 0
        return [(fire, 0, pay), (1 - fire, min(age + 1, oldest), pay)]

    return numbered(outcomes, oldest + 1, ("wait", "cut"), start=0, discount=discount)


def haddad_monmege(n: int = 20, *, p: float = 0.7, discount: Any = 1.0) -> MDP:
    """Haddad and Monmege (2014). The start is worth `p`, but episodes last about 2^n steps, so
    value iteration seems to have converged long before it has."""
    n, p = size("n", n), checks.fraction("p", p)

    def outcomes(state: int, _: int) -> Listed:
        outward = state - 1 if state < n else state + 1
        moves = ((p, n - 1), (1 - p, n + 1)) if state == n else ((0.5, outward), (0.5, n))
        return [(chance, reached, reached == 0) for chance, reached in moves]

    return numbered(outcomes, 2 * n + 1, 1, terminal={0, 2 * n}, start=n, discount=discount)


def boyan_chain(states: int = 13, *, discount: Any = 1.0) -> MDP:
    """Boyan (2002). From the last state down to 0, each step goes one or two states and costs 3.

    From state 1 it costs 2, so at discount 1 state s is worth -2 s.
    """
    states = size("states", states, 2)

    def outcomes(state: int, _: int) -> Listed:
        return [(1, 0, -2)] if state == 1 else [(0.5, state - 1, -3), (0.5, state - 2, -3)]

    return numbered(outcomes, states, 1, terminal={0}, start=states - 1, discount=discount)


def deep_sea(n: int = 10, *, cost: float = 0.01, discount: Any = 1.0) -> MDP:
    """bsuite's deterministic Deep Sea, with unshuffled actions. Only n moves to the right find the
    reward of 1, and together they cost `cost`."""
    n = size("n", n)

    def outcomes(state: int, right: int) -> Listed:
        row, column = divmod(state, n)
        reached = (row + 1) * n + (min(column + 1, n - 1) if right else max(column - 1, 0))
        treasure = 1 if column == n - 1 else 0
        return [(1, min(reached, n * n), right * (treasure - cost / n))]

    return numbered(
        outcomes, n * n + 1, ("left", "right"), terminal={n * n}, start=0, discount=discount
    )


def garnet(key: Any, states: int, actions: int, branching: int, *, discount: Any = 0.99) -> MDP:
    """A random MDP that never ends (Archibald, McKinnon and Thomas, 1995). `vmap` makes a batch.

    Each pair has `branching` distinct next states, whose probabilities are the gaps between sorted
    uniform draws, and one reward from [0, 1). `key` is a JAX key or an integer.
    """
    require_own_jax()
    shape = size("states", states), size("actions", actions)
    branching = checks.whole_number("branching", branching, least=1, most=shape[0])
    require_memory(64 * shape[0] * shape[1] * branching, "this Garnet")
    next_state, probability, reward = _draw_garnet(seed_words(key), (*shape, branching))
    return MDP(next_state=next_state, probability=probability, reward=reward, discount=discount)


def _sorted(rows: Array) -> Array:
    """XLA's sort calls a function for each comparison, so short rows are sorted by exchanges."""
    if not 1 < rows.shape[-1] <= _LONGEST_EXCHANGED:
        return jnp.sort(rows)
    columns = list(jnp.moveaxis(rows, -1, 0))
    for turn in range(len(columns)):
        for i in range(turn % 2, len(columns) - 1, 2):
            pair = columns[i : i + 2]
            columns[i : i + 2] = jnp.minimum(*pair), jnp.maximum(*pair)
    return jnp.stack(columns, axis=-1)


@functools.partial(cached_jit, static=(1,))
def _draw_garnet(words: Array, shape: tuple[int, int, int]) -> tuple[Array, Array, Array]:
    states, _, branching = shape
    picks, cuts, pay = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"), 3)

    def pick(number: Array, taken: Array) -> Array:  # Floyd's sampling without replacement
        top = jnp.int32(states - branching + number)
        drawn = jax.random.randint(
            jax.random.fold_in(picks, number), shape[:2], 0, top + 1, jnp.int32
        )
        return taken.at[number].set(jnp.where((taken == drawn[None]).any(axis=0), top, drawn))

    next_state = lax.fori_loop(0, branching, pick, jnp.full((branching, *shape[:2]), -1, jnp.int32))
    edges = _sorted(jax.random.uniform(cuts, (*shape[:2], branching - 1)))
    reward = jnp.broadcast_to(jax.random.uniform(pay, (*shape[:2], 1)), shape)
    return jnp.moveaxis(next_state, 0, -1), jnp.diff(edges, prepend=0.0, append=1.0), reward
