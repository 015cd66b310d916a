"""Aiyagari's household, with 1,000 levels of assets and 20 of income: 20 million choices."""

import matplotlib.pyplot as plt
import numpy as np

import jaxrl_tabular as jt


def study(assets=1000, incomes=20):
    """[assets, incomes]: what is added to the assets."""
    levels = np.linspace(0, 40, assets)
    policy = jt.solve(jt.envs.savings(assets, incomes)).policy
    return levels[np.reshape(policy, (assets, incomes))] - levels[:, None]


def figure(saved):
    axes, count = plt.figure(layout="constrained").subplots(), saved.shape[1]
    for income in 3 * count // 4, count // 2, count // 4:
        axes.plot(
            np.linspace(0, 40, len(saved)), saved[:, income], label=f"{income + 1} of {count}"
        )
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.set(xlabel="Assets", ylabel="Saving")
    axes.legend(title="Income")
    return axes


if __name__ == "__main__":
    figure(study()).figure.savefig("savings.png", dpi=100)
