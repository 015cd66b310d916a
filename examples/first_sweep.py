"""Which step size and exploration rate suit Q-learning on the slippery 8 x 8 lake?"""

import jaxrl_tabular as jt

mdp = jt.from_gymnasium("FrozenLake8x8-v1", discount=0.99)


def setup(alpha, epsilon):
    return mdp, jt.QLearning(step_size=alpha, exploration=jt.EpsilonGreedy(epsilon=epsilon))


grid = {"alpha": [0.05, 0.1, 0.3], "epsilon": [0.1, 0.3]}
results = jt.sweep(setup, grid, seeds=256, steps=1_000_000, progress=True)

final = results["policy_value"].isel(step=-1).reset_coords(drop=True)
table = final.mean("seed").to_dataframe("mean")
table["standard error"] = (final.std("seed", ddof=1) / final.sizes["seed"] ** 0.5).to_series()
print(f"Exact value of the learned policy, over {final.sizes['seed']} seeds:\n")
print(table.round(4))
print(f"\nThe optimum is {(mdp.start * jt.solve(mdp).values).sum():.4f}.")
