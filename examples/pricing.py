"""Two Q-learners set prices, and learn to collude (Calvano et al., 2020)."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_tabular as jt

prices = np.linspace(1.47293 - 0.045205, 1.92498 + 0.045205, 15)
demand = np.exp((2 - prices) / 0.25)
profit = ((prices - 1) * demand)[:, None] / (demand[:, None] + demand[None] + 1)
game = jt.from_payoffs([profit, profit.T], discount=0.95)
gains = ((profit + profit.T).ravel() / 2 - 0.22293) / (0.33749 - 0.22293)  # Nash 0, monopoly 1


def setup(step_size, decay):
    exploration = jt.EpsilonGreedy(epsilon=jt.Exponential(half_life=np.log(2) / decay))
    initial = np.tile(profit.mean(axis=1) / (1 - 0.95), (225, 1))
    return game, [jt.QLearning(step_size=step_size, initial=initial, exploration=exploration)] * 2


def profit_gain(run):
    """Its mean over the cycle that greedy play settles on."""
    after = 15 * run.table[0].argmax(axis=1) + run.table[1].argmax(axis=1)
    _, path = jax.lax.scan(lambda state, _: (after[state], state), run.state, length=225 + 840)
    return jnp.asarray(gains)[path[225:]].mean()


def study(seeds=200, step_sizes=(0.05, 0.1, 0.15, 0.2, 0.25), decays=(4e-6, 8e-6, 1.4e-5, 2e-5)):
    grid, until = {"step_size": step_sizes, "decay": decays}, jt.StablePolicy(steps=100_000)
    options = {"steps": 10**8, "metrics": [profit_gain], "log_points": 1}
    return jt.sweep(setup, grid, seeds=seeds, until=until, **options)


def figure(results):
    return jt.plot.heat_map(results["profit_gain"], x="decay", y="step_size")


if __name__ == "__main__":
    baseline = study(5000, step_sizes=[0.15], decays=[4e-6])["profit_gain"]
    print(jt.stats.mean(baseline.squeeze()).to_pandas()[["estimate", "low", "high"]])
    figure(study()).figure.savefig("pricing.png", dpi=100)
