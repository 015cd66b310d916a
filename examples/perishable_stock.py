"""Ordering a product that keeps for five days: 161,051 states and 179 million outcomes."""

import matplotlib.pyplot as plt
import numpy as np

import jaxrl_tabular as jt


def study(shelf_life=5):
    mdp = jt.envs.perishable_stock(shelf_life)
    return jt.solve(mdp, tolerance=0.01).policy.reshape((11,) * shelf_life)


def figure(orders):
    axes = plt.figure(layout="constrained").subplots()
    for age in range(orders.ndim - 3, orders.ndim):
        stock = tuple(slice(None) if axis == age else 0 for axis in range(orders.ndim))
        axes.plot(np.arange(11), orders[stock], marker="o", label=f"{orders.ndim - age}")
    axes.set(xlabel="Units in stock, all of one age", ylabel="Best order")
    axes.legend(title="Days left")
    return axes


if __name__ == "__main__":
    figure(study()).figure.savefig("perishable_stock.png", dpi=100)
