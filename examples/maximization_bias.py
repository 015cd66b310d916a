"""Q-learning falls for noise, and Double Q-learning does not (Sutton and Barto, Example 6.7)."""

import jaxrl_tabular as jt

mdp = jt.envs.maximization_bias()


def study(seeds=10_000):
    grid = {"learner": [jt.QLearning, jt.DoubleQLearning]}
    options = {"episodes": 300, "log_points": 100, "metrics": ["episode_length"]}
    return jt.sweep(lambda learner: (mdp, learner()), grid, seeds=seeds, **options)


def share_of_left(results):
    """An episode that goes left has two steps, and any other has one."""
    return jt.stats.mean((results["episode_length"] - 1).rename("share of episodes that go left"))


def findings(results):
    return share_of_left(results)["estimate"].isel(episode=slice(4, None, 10)).to_pandas()


def figure(results):
    """Exploration alone goes left in 5% of the episodes."""
    return jt.plot.learning_curves(share_of_left(results), optimum=0.05)


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("maximization_bias.png", dpi=120)
