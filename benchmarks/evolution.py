"""Evolution strategies through `sweep`, beside a hand-written `vmap` of a `scan`.

Each generation scores 256 vectors of weights on 16 seeds. The weights are those of a small network
that turns a TD error into an update, and the score is the final table's error.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from problems import EPSILON, SEED, STEP_SIZE, classic, garnet
from reporting import in_turns, print_table, ratio, require_alike, spread

import jaxrl_tabular as jt

GENERATIONS, MEMBERS, SEEDS, HIDDEN, SPREAD = 50, 256, 16, 4, 0.05


def change(weights, error):
    slope, bias, height = weights.reshape(3, HIDDEN)
    return STEP_SIZE * error + (height * jnp.tanh(slope * error + bias)).sum()


class Learned(jt.Learner):
    weights: jax.Array

    def init(self, task, key):
        return task.q_table()

    def act(self, q, observation, key):
        return jt.EpsilonGreedy(epsilon=EPSILON).select(q[observation.state], key)

    def update(self, q, step, key):
        pair = step.state, step.action
        error = step.reward + step.discount * q[step.next_state].max() - q[pair]
        return q.at[pair].add(change(self.weights, error))


def through_sweep(mdp, steps):
    def errors(population):
        results = jt.sweep(
            lambda weights: (mdp, Learned(weights=weights)),
            {"weights": population},
            seeds=SEEDS,
            steps=steps,
            metrics="rms_error",
            log_points=1,
        )
        return results["rms_error"].values[..., -1]

    return errors


def through_vmap(mdp, steps):
    def error(weights, seed):
        options = {"steps": steps, "metrics": "rms_error", "log_points": 1}
        return jt.train(mdp, Learned(weights=weights), seed=seed, **options).metrics["rms_error"][0]

    return for_every_seed(error)


def by_hand(mdp, steps):
    """Its random numbers are drawn in advance, once for each seed."""
    below, exact = mdp.probability.cumsum(-1), jt.solve(mdp).q
    next_state, reward, terminated = mdp.next_state, mdp.reward, mdp.terminated
    counted = (~terminated & (mdp.probability > 0)).any(axis=(1, 2))[:, None] & mdp.legal
    limit = np.inf if mdp.time_limit is None else int(mdp.time_limit)

    def error(weights, seed):
        def step(carry, drawn):
            (q, state, time), (u, order, restart) = carry, drawn
            is_allowed = (u[0] < EPSILON) | (q[state] == q[state].max())
            action = jnp.where(is_allowed, order, -1).argmax()
            outcome = state, action, (below[state, action, :-1] < u[1]).sum()
            reached, ends = next_state[outcome], terminated[outcome]
            target = reward[outcome] + jnp.where(ends, 0, mdp.discount * q[reached].max())
            q = q.at[state, action].add(change(weights, target - q[state, action]))
            done = ends | (time + 1 >= limit)
            return (q, jnp.where(done, restart, reached), jnp.where(done, 0, time + 1)), None

        keys = jax.random.split(jax.random.key(seed), 3)
        starts = jax.random.choice(keys[0], mdp.num_states, (steps + 1,), p=mdp.start)
        orders = jax.random.uniform(keys[1], (steps, mdp.num_actions))
        drawn = jax.random.uniform(keys[2], (steps, 2)), orders, starts[1:]
        (q, _, _), _ = jax.lax.scan(step, (jnp.zeros_like(exact), starts[0], 0), drawn)
        return jnp.sqrt(jnp.mean((q - exact) ** 2, where=counted))

    return for_every_seed(error)


def for_every_seed(error):
    each = jax.jit(jax.vmap(jax.vmap(error, (None, 0)), (0, None)))
    return lambda population: np.asarray(each(population, np.arange(SEEDS)))


def evolved(errors, generations):
    rng, centre = np.random.default_rng(SEED), np.zeros(3 * HIDDEN, np.float32)
    for _ in range(generations):
        noise = rng.standard_normal((MEMBERS, len(centre)), np.float32)
        ranks = errors(centre + SPREAD * noise).mean(axis=1).argsort().argsort()
        centre -= np.float32(SPREAD * (ranks / MEMBERS - 0.5) @ noise / MEMBERS)
    return centre


def row(name, mdp, steps, generations=GENERATIONS):
    ways = {way.__name__: way(mdp, steps) for way in (through_sweep, through_vmap, by_hand)}
    plain = np.zeros((MEMBERS, 3 * HIDDEN), np.float32)
    require_alike({way: errors(plain)[0, :, None, None] for way, errors in ways.items()})
    calls = {way: functools.partial(evolved, errors, generations) for way, errors in ways.items()}
    sweep, mapped, peer = in_turns(calls, 3).values()
    times = (spread(1e3 * x / generations) for x in (sweep, peer))
    return [name, f"{steps:,}", *times, ratio(peer / sweep), ratio(peer / mapped)]


if __name__ == "__main__":
    models = {"FrozenLake 8x8": classic("FrozenLake8x8-v1"), "Garnet, 20 states": garnet(20)}
    header = ["", "Steps", "`sweep`, ms", "By hand, ms", "Over `sweep`", "Over `jit(vmap(train))`"]
    rows = (row(name, mdp, steps) for name, mdp in models.items() for steps in (300, 1000))
    print_table("A generation of evolution strategies", header, rows)
