"""Learning as a researcher would write it without this library, behind one signature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from problems import EPSILON, STEP_SIZE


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


def plain_jax(mdp, runs, steps):
    """`vmap` of `scan`, with keys split at each step."""
    return _plain_jax(model_arrays(mdp), STEP_SIZE, EPSILON, runs, steps).block_until_ready()


def from_numba(loop):
    def peer(mdp, runs, steps):
        tables = np.zeros((runs, *mdp.legal.shape), np.float32)
        loop(*model_arrays(mdp), np.float32(STEP_SIZE), np.float32(EPSILON), tables, steps)
        return tables

    return peer
