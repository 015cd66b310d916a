"""A small call of each kind of work, whose numbers should be the same on any machine."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_tabular as jt


def garnet(seed=0):
    return jt.envs.garnet(seed, 20, 3, 3, discount=0.9)


def batch_of_models():
    def total(mdp, logits):
        return jt.evaluate(mdp, jax.nn.softmax(logits)).values.sum() + jt.solve(mdp).values[0]

    mdps, logits = jax.vmap(garnet)(jnp.arange(9)), jnp.zeros((9, 20, 3))
    return jax.jit(jax.vmap(jax.value_and_grad(total, 1)))(mdps, logits)


def long_horizon():
    plan = jt.finite_horizon(garnet(), 12, temperature=0.5)
    return plan.values, jt.occupancy(garnet(), plan.policy, 12)


def afterstates():
    kept = 2 * np.arange(10)[None] + np.arange(20)[:, None] % 2
    reward = np.random.default_rng(0).random((20, 10))
    shocks = jt.Kronecker(10, [[0.9, 0.1], [0.2, 0.8]])
    mdp = jt.from_afterstates(kept, reward, shocks, discount=0.9)
    found = jt.solve(mdp)
    return found.values, jt.occupancy(mdp, found.policy)


def robust():
    sets = jt.L1Ball(radius=0.2), jt.KLBall(radius=0.1)
    return [jax.jit(lambda x: jt.solve(garnet(), ambiguity=x).values)(x) for x in sets]


def constrained():
    costs = np.random.default_rng(0).random((1, 20, 3))
    return jt.solve_constrained(garnet(), costs, [4.0]).value


def learning_by_gradient():
    def total(step_size, first, seed):
        learner = jt.QLearning(step_size=step_size, initial=first)
        return jt.train(garnet(), learner, seed=seed, steps=500, metrics=()).q.sum()

    slopes = jax.vmap(jax.grad(total, (0, 1)), (None, None, 0))
    return jax.jit(slopes)(0.1, jnp.zeros((20, 3)), jnp.arange(3))


def likelihoods():
    log = jt.rollout(garnet().replace(time_limit=20), np.full((20, 3), 1 / 3), episodes=5)

    def likelihood(temperature):
        learner = jt.QLearning(exploration=jt.Softmax(temperature=temperature))
        return jt.replay(learner, log, garnet().replace(time_limit=20)).log_likelihood.sum()

    return jax.jit(jax.vmap(jax.value_and_grad(likelihood)))(jnp.array([0.5, 1.0]))


def game_until_stable():
    payoffs = np.array([[3, 0], [5, 1]])
    pair = jt.from_payoffs([payoffs, payoffs.T], discount=0.9), [jt.QLearning(), jt.Sarsa()]
    results = jt.sweep(lambda: pair, {}, seeds=8, steps=5000, until=jt.StablePolicy(steps=300))
    return [results[name].values for name in ("stopped_at", "policy_value", "best_response_gap")]


TOUR = (
    batch_of_models,
    long_horizon,
    afterstates,
    robust,
    constrained,
    learning_by_gradient,
    likelihoods,
    game_until_stable,
)


def assert_alike(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)
