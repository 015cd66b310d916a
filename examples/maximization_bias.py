"""Q-learning falls for noise, and Double Q-learning does not (Sutton and Barto, Example 6.7)."""

import jaxrl_tabular as jt

mdp = jt.envs.maximization_bias()
COST_OF_LEFT = 0.1


def study(seeds=10_000):
    grid = {"learner": [jt.QLearning, jt.DoubleQLearning]}
    metrics = ["regret", "episodes"]
    return jt.sweep(lambda learner: (mdp, learner()), grid, seeds=seeds, steps=500, metrics=metrics)


def share_of_left(results):
    """Going left is the only action with any regret, so the regret counts how often it is taken."""
    return jt.stats.per_episode(results.assign(left=results["regret"] / COST_OF_LEFT), "left")


def findings(results):
    return share_of_left(results)["estimate"].isel(step=slice(None, None, 4)).to_pandas()


def figure(results):
    """Exploration alone goes left in 5% of the episodes."""
    return jt.plot.learning_curves(share_of_left(results), optimum=0.05)


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("maximization_bias.png", dpi=120)
