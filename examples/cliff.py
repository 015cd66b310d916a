"""SARSA against Q-learning beside the cliff (Sutton and Barto, Example 6.6)."""

import jaxrl_tabular as jt

mdp = jt.envs.cliff()


def study(seeds=1000, metrics=("policy_value", "reward", "episodes")):
    def setup(learner):
        return mdp, learner(step_size=0.5, exploration=jt.EpsilonGreedy(epsilon=0.1))

    grid = {"learner": [jt.Sarsa, jt.QLearning]}
    return jt.sweep(setup, grid, seeds=seeds, steps=15_000, metrics=metrics, tables=True)


def reward_per_episode(results):
    """Between each log point and the one before."""
    totals = results[["reward", "episodes"]].sum("seed").diff("step")
    return totals["reward"] / totals["episodes"]


if __name__ == "__main__":
    results = study()
    print("Q-learning finds the shortest path, worth -13. SARSA earns more while it explores.\n")
    print("Median value of the greedy policy")
    print(results["policy_value"].isel(step=-1).median("seed").to_pandas().round(1).to_string())
    print("\nReward per episode, at the end")
    print(reward_per_episode(results).isel(step=-1).to_pandas().round(1).to_string())
