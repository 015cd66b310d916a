"""Whole sweeps with the default metrics, over the time of as many steps in a few long runs without.

python benchmarks/sweeps.py [--only WORK ...]
"""

import argparse
import functools

import numpy as np
from learning_peers import from_numba
from problems import CLASSICS, SEED, classic, garnet, q_learning, slippery_grid
from reporting import (
    in_new_process,
    in_turns,
    own_task,
    peak_megabytes,
    print_table,
    ratio,
    seconds,
    spread,
)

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


def beside_numba(name):
    import numba_peers  # The GPU benchmark uses this file, and needs no Numba.

    mdp = classic(name)
    peer = from_numba(numba_peers.q_learning())
    times = in_turns(
        {"ours": lambda: q_learning(mdp, 128, 10_000), "Numba": lambda: peer(mdp, 128, 10_000)}, 9
    )
    return [name, *(spread(1e3 * x) for x in times.values()), ratio(times["Numba"] / times["ours"])]


def large(kind, count):
    """The seconds, and the megabytes beyond the results, for 1,000 steps in each run."""
    mdp, found = classic("FrozenLake-v1"), []

    def sweep(count):
        def setup(number):
            if kind == "MDPs":
                return garnet(30, number), jt.QLearning()
            return mdp, jt.QLearning(step_size=0.1 + 0.5 * number / count)

        points, seeds = (1, count) if kind == "seeds" else (count, 1)
        found[:] = [jt.sweep(setup, {"number": range(points)}, seeds=seeds, steps=1000)]

    sweep(1024)
    before, took = peak_megabytes(), seconds(sweep, count)
    return took, peak_megabytes() - before - found[0].nbytes / 1e6


def large_row(kind, count):
    (small, _), (took, memory) = (in_new_process(large, kind, n) for n in (count // 4, count))
    return [f"{count:,} {kind}", f"{took:.2f}", f"{took / small:.1f}", f"{memory:.0f}"]


if __name__ == "__main__":
    own_task(globals())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORK, "Numba", "large"])
    wanted = parser.parse_args().only or [*WORK, "Numba", "large"]
    if "large" in wanted:
        sizes = {"MDPs": 5000, "points": 100_000, "seeds": 100_000}
        header = ["sweep", "seconds", "over a quarter as many", "MB beyond the results"]
        print_table("Large sweeps", header, map(large_row, sizes, sizes.values()))
    rows = (row(name) for name in WORK if name in wanted)
    print_table("Sweeps", ["work", "seconds", "over the kernel's time"], rows)
    if "Numba" in wanted:
        header = ["problem", "ours with metrics, ms", "Numba without, ms", "over ours"]
        print_table("128 runs of 10,000 steps", header, map(beside_numba, CLASSICS))
