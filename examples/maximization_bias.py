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
    totals = results.sum("seed").diff("step")
    return totals["regret"] / COST_OF_LEFT / totals["episodes"]


if __name__ == "__main__":
    print("Share of episodes that go left. Exploration alone accounts for 0.05.\n")
    print(share_of_left(study()).isel(step=slice(None, None, 3)).to_pandas().round(2))
