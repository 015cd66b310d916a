"""Whole sweeps with the default metrics, over the time of as many steps in a few long runs without.

python benchmarks/sweeps.py [--only WORK ...]
"""

import argparse
import functools

import numpy as np
from problems import SEED, classic, garnet, q_learning, slippery_grid
from reporting import in_turns, print_table, ratio, spread

import jaxrl_tabular as jt


def many_seeds():
    mdp = classic("FrozenLake8x8-v1")
    return functools.partial(q_learning, mdp, 1024, 10_000), mdp, 1024 * 10_000


def many_step_sizes():
    mdp, grid = classic("FrozenLake8x8-v1"), {"alpha": np.linspace(0.05, 0.9, 2000)}

    def setup(alpha):
        return mdp, jt.QLearning(step_size=alpha)

    return lambda: jt.sweep(setup, grid, seeds=4, steps=10_000, progress=False), mdp, 8000 * 10_000


def many_models():
    mdps, grid = [garnet(30, SEED + number) for number in range(200)], {"model": range(200)}

    def setup(model):
        return mdps[model], jt.QLearning()

    return lambda: jt.sweep(setup, grid, seeds=5, steps=100_000, progress=False), mdps[0], 10**8


def long_runs(mdp):
    return functools.partial(q_learning, mdp, 128, 10**6), mdp, 128 * 10**6


WORK = {
    "1,024 seeds": many_seeds,
    "2,000 step sizes": many_step_sizes,
    "200 Garnets": many_models,
    "30 x 30 grid": lambda: long_runs(slippery_grid(30)),
    "Garnet of 2,000": lambda: long_runs(garnet(2000)),
}


def row(name):
    sweep, mdp, steps = WORK[name]()
    length = max(steps // 128, 10**6)
    times = in_turns({"sweep": sweep, "unit": lambda: q_learning(mdp, 128, length, metrics=())})
    units = times["sweep"] / (times["unit"] * steps / (128 * length))
    return [name, spread(times["sweep"]), ratio(units)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK)
    rows = [row(name) for name in parser.parse_args().only or WORK]
    print_table("Sweeps", ["work", "seconds", "over the kernel's time"], rows)
