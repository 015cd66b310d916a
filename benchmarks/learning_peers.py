"""Epsilon-greedy Q-learning as a researcher would write it without this library.

Both peers do the library's work: random ties, the start distribution, termination and time limit.
"""

import functools

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax import lax


def model_arrays(mdp):
    """Cumulative probabilities for the outcomes and for the possible starts, and the rest."""
    starts = np.flatnonzero(np.asarray(mdp.start)).astype(np.int32)
    assert np.ptp(np.asarray(mdp.start)[starts]) == 0, "the peers draw starts uniformly"
    return (
        np.cumsum(np.array(mdp.probability), axis=-1),
        np.array(mdp.next_state),
        np.array(mdp.reward),
        np.array(mdp.terminated),
        starts,
        np.float32(mdp.discount),
        np.int32(2**31 - 1 if mdp.time_limit is None else mdp.time_limit),
    )


@functools.partial(jax.jit, static_argnames=("runs", "steps"))
def _plain_jax(model, step_size, epsilon, runs, steps):
    cumulative, next_state, reward, terminated, starts, discount, limit = model
    num_states, num_actions, _ = next_state.shape

    def step(carry, _):
        q, state, time, key = carry
        key, coin, die, outcome, reset = jax.random.split(key, 5)
        candidate = (q[state] == q[state].max()) | (jax.random.uniform(coin) < epsilon)
        rank = jnp.cumsum(candidate)
        action = jnp.argmax(rank > jax.random.uniform(die) * rank[-1])
        k = (jax.random.uniform(outcome) >= cumulative[state, action, :-1]).sum()
        reached, ended = next_state[state, action, k], terminated[state, action, k]
        target = reward[state, action, k] + jnp.where(ended, 0, discount * q[reached].max())
        q = q.at[state, action].add(step_size * (target - q[state, action]))
        done = ended | (time + 1 >= limit)
        fresh = starts[(jax.random.uniform(reset) * len(starts)).astype(int)]
        return (q, jnp.where(done, fresh, reached), jnp.where(done, 0, time + 1), key), None

    def run(key):
        key, reset = jax.random.split(key)
        start = jnp.zeros((num_states, num_actions)), jax.random.choice(reset, starts), 0, key
        return lax.scan(step, start, length=steps)[0][0]

    return jax.vmap(run)(jax.random.split(jax.random.key(0), runs))


def plain_jax(mdp, step_size, epsilon, runs, steps):
    """`vmap` of `scan`, with keys split at each step."""
    return np.asarray(_plain_jax(model_arrays(mdp), step_size, epsilon, runs, steps))


@numba.njit(inline="always")
def _numpy_uniform(state):
    return state, np.random.random()


@numba.njit(inline="always")
def _splitmix_uniform(state):
    state += np.uint64(0x9E3779B97F4A7C15)
    z = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state, np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


def _numba_peer(uniform):
    @numba.njit(parallel=True, fastmath=True, error_model="numpy")
    def loop(
        cumulative,
        next_state,
        reward,
        terminated,
        starts,
        discount,
        limit,
        step_size,
        epsilon,
        runs,
        steps,
    ):
        num_states, num_actions, num_outcomes = next_state.shape
        tables = np.zeros((runs, num_states, num_actions), np.float32)
        for run in numba.prange(runs):
            q = tables[run]
            np.random.seed(run)
            rng, u = uniform(np.uint64(np.random.randint(2**62)))
            state, time = starts[int(u * len(starts))], 0
            for _ in range(steps):
                rng, u = uniform(rng)
                if u < epsilon:
                    action = int(u / epsilon * num_actions)
                else:
                    action, best, ties = 0, q[state, 0], 1
                    for other in range(1, num_actions):
                        if q[state, other] > best:
                            action, best, ties = other, q[state, other], 1
                        elif q[state, other] == best:
                            ties += 1
                            rng, u = uniform(rng)
                            if u * ties < 1:
                                action = other
                k = 0
                if num_outcomes > 1:
                    rng, u = uniform(rng)
                    for j in range(num_outcomes - 1):
                        k += u >= cumulative[state, action, j]
                reached, ended = next_state[state, action, k], terminated[state, action, k]
                target = reward[state, action, k]
                if not ended:
                    best = q[reached, 0]
                    for other in range(1, num_actions):
                        best = max(best, q[reached, other])
                    target += discount * best
                q[state, action] += step_size * (target - q[state, action])
                state, time = reached, time + 1
                if ended or time >= limit:
                    rng, u = uniform(rng)
                    state, time = starts[int(u * len(starts))], 0
        return tables

    def peer(mdp, step_size, epsilon, runs, steps):
        return loop(*model_arrays(mdp), np.float32(step_size), epsilon, runs, steps)

    return peer


numba_numpy_random = _numba_peer(_numpy_uniform)
numba_inline_random = _numba_peer(_splitmix_uniform)
