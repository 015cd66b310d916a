"""SARSA against Q-learning beside the cliff (Sutton and Barto, Example 6.6)."""

import jaxrl_tabular as jt

mdp = jt.envs.cliff()


def study(seeds=1000):
    def setup(learner):
        return mdp, learner(step_size=0.5, exploration=jt.EpsilonGreedy(epsilon=0.1))

    grid = {"learner": [jt.Sarsa, jt.QLearning]}
    return jt.sweep(setup, grid, seeds=seeds, episodes=500, log_points=100)


def findings(results):
    """Q-learning finds the shortest path, worth -13. SARSA's is longer, and safer to explore on."""
    return jt.stats.summary(results["policy_value"])


def figure(results):
    ax = jt.plot.learning_curves(results["episode_return"], optimum=-13)
    ax.set_ylim(-100, 0)
    return ax


if __name__ == "__main__":
    results = study()
    print(findings(results).round(3).to_string())
    figure(results).figure.savefig("cliff.png", dpi=120)
