"""Which step size and exploration rate suit Q-learning on the slippery 8 x 8 lake?"""

import jaxrl_tabular as jt

mdp = jt.from_gymnasium("FrozenLake8x8-v1", discount=0.99)


def setup(alpha, epsilon):
    return mdp, jt.QLearning(step_size=alpha, exploration=jt.EpsilonGreedy(epsilon=epsilon))


grid = {"alpha": [0.05, 0.1, 0.3], "epsilon": [0.1, 0.3]}
results = jt.sweep(setup, grid, seeds=256, steps=1_000_000, progress=True)

print("Exact value of the learned policy:\n")
print(jt.stats.summary(results["policy_value"]).round(4).to_string(index=False))
print(f"\nThe optimum is {results['optimal_value'].max():.4f}.")
jt.plot.learning_curves(results["policy_value"]).figure.savefig("first_sweep.png", dpi=120)
