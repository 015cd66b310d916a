"""The robust and the nominal policy beside a cliff, as the ground gets more slippery."""

import matplotlib.pyplot as plt
import numpy as np

import jaxrl_tabular as jt

CLIFF, PLANNED = ["." * 12] * 3 + ["S" + "H" * 10 + "G"], 0.005


def cliff(slip):
    return jt.from_grid(CLIFF, step_reward=-1, rewards={"H": -30}, slip=slip, discount=0.99)


def study(count=24):
    """The true chances of slipping, and each policy's value from the start at them."""
    nominal = jt.solve(cliff(PLANNED)).policy
    robust = jt.solve(cliff(PLANNED), ambiguity=jt.L1Ball(radius=0.2)).policy
    slips, values = np.linspace(PLANNED, 0.12, count), []
    for true in map(cliff, slips):
        found = jt.evaluate(true, nominal), jt.evaluate(true, robust), jt.solve(true)
        values.append([true.start @ x.values for x in found])
    return slips, np.transpose(values)


def figure(found):
    (slips, (nominal, robust, best)), axes = found, plt.figure(layout="constrained").subplots()
    axes.plot(slips, nominal, label="Nominal policy")
    axes.plot(slips, robust, label="Robust policy, L1 radius 0.2")
    axes.plot(slips, best, "k:", label="Best for the true model")
    axes.set(xlabel=f"True chance of slipping (planned: {PLANNED})", ylabel="Value from the start")
    axes.legend()
    return axes


if __name__ == "__main__":
    slips, values = found = study()
    for name, curve in zip(("nominal", "robust", "best"), values, strict=True):
        print(f"{name}: {curve[0]:.1f} as planned, and {curve[-1]:.1f} at a slip of {slips[-1]}")
    figure(found).figure.savefig("drift.png", dpi=100)
