"""The ten-armed testbed, with a bandit for each seed (Sutton and Barto, Figure 2.2)."""

import jax
import numpy as np

import jaxrl_tabular as jt


def bandit(key):
    ones, means = np.ones((1, 10, 1), int), jax.random.normal(key, (1, 10))
    lists = {"next_state": 0 * ones, "probability": ones, "terminated": ones}
    return jt.MDP(**lists, reward=means, reward_std=1, discount=1)


def study(seeds=2000):
    def setup(epsilon):
        exploration = jt.EpsilonGreedy(epsilon=epsilon)
        return bandit, jt.QLearning(step_size=jt.Harmonic(), exploration=exploration)

    options = {"episodes": 1000, "log_points": 200, "metrics": ["episode_return"]}
    return jt.sweep(setup, {"epsilon": [0, 0.01, 0.1]}, seeds=seeds, **options)


def findings(results):
    """The reward of a late pull. The best arm pays 1.54 on average, and greed gets about 1."""
    return jt.stats.summary(results["episode_return"].sel(episode=slice(900, None)).mean("episode"))


def figure(results):
    return jt.plot.learning_curves(results["episode_return"], optimum=1.54)


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("testbed.png", dpi=120)
