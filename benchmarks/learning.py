"""Q-learning in this library and in its peers, on the same work.

python benchmarks/learning.py [--steps N] [--repeats N]
"""

import argparse
import json
import statistics
import sys

import jax
import numpy as np
from reporting import in_new_process, peak_megabytes, print_table, seconds

import jaxrl_tabular as jt

PROBLEMS = "FrozenLake8x8-v1", "Taxi-v4", "CliffWalking-v1"
RUNS, STEP_SIZE, EPSILON, DISCOUNT = 1024, 0.1, 0.1, 0.99
SHORT = 20  # The slow contenders take this many times fewer steps; their rate is the same.


def ours(**options):
    def run(mdp, step_size, epsilon, runs, steps):
        learner = jt.QLearning(step_size=step_size, exploration=jt.EpsilonGreedy(epsilon=epsilon))
        return jt.sweep(
            lambda: (mdp, learner), {}, seeds=runs, steps=steps, progress=False, **options
        )

    return run


def contenders():
    """For each, its function and whether it is slow."""
    import learning_peers as peers
    from numba_peers import numpy_uniform, q_learning

    def tables(**options):
        return lambda *arguments: ours(tables=True, **options)(*arguments)["q"].values

    return {
        "fused": (tables(engine="fused", metrics=()), False),
        "fused, default metrics": (tables(engine="fused"), False),
        "scan": (tables(engine="scan", metrics=()), True),
        "plain JAX": (peers.plain_jax, True),
        "Numba, np.random": (peers.from_numba(q_learning(numpy_uniform)), False),
        "Numba, inlined generator": (peers.from_numba(q_learning()), False),
    }


def compare_speed(models, functions, steps, repeats):
    """Contenders take turns, so that a busy spell of the machine slows them all."""
    rates = {name: [[] for _ in models] for name in functions}
    for column, mdp in enumerate(models):
        for repeat in range(-1, repeats):
            for name, (function, slow) in functions.items():
                count = steps // SHORT if slow or repeat < 0 else steps
                took = seconds(function, mdp, STEP_SIZE, EPSILON, RUNS, count)
                if repeat >= 0:
                    rates[name][column].append(RUNS * count / took / 1e6)

    rows = []
    for name, columns in rates.items():
        medians = [statistics.median(column) for column in columns]
        ratios = [
            statistics.median(ours) / m for ours, m in zip(rates["fused"], medians, strict=True)
        ]
        cells = [
            f"{m:.1f} ({min(c):.1f}-{max(c):.1f})" for m, c in zip(medians, columns, strict=True)
        ]
        each = ", ".join(f"{ratio:.1f}" for ratio in ratios)
        rows.append([name, *cells, f"{statistics.geometric_mean(ratios):.1f} ({each})"])
    print_table(
        f"Million steps a second: median (range) of {repeats}",
        ["", *PROBLEMS, "fused is faster by"],
        rows,
    )


def compare_learning(models, functions, steps):
    """Each contender's mean table error must agree with fused's within sampling noise."""
    rows = []
    optima = [np.asarray(jt.solve(mdp).q) for mdp in models]
    errors = {
        name: [
            np.abs(function(mdp, STEP_SIZE, EPSILON, RUNS, steps) - q).mean(
                axis=(1, 2), dtype=float
            )
            for mdp, q in zip(models, optima, strict=True)
        ]
        for name, (function, _) in functions.items()
    }
    for name, columns in errors.items():
        for theirs, fused in zip(columns, errors["fused"], strict=True):
            if abs(theirs.mean() - fused.mean()) > 4 * np.sqrt((theirs.var() + fused.var()) / RUNS):
                sys.exit(
                    f"{name} does not learn like fused: {theirs.mean()} against {fused.mean()}"
                )
        rows.append([name, *(f"{c.mean():.5f} ± {c.std() / RUNS**0.5:.5f}" for c in columns)])
    print_table(f"Mean |Q - Q*| after {steps:,} steps, ± its standard error", ["", *PROBLEMS], rows)


def compile_seconds(name, problem):
    import xarray  # noqa: F401  Importing is not compiling.

    call = (
        contenders()[name][0],
        jt.from_gymnasium(problem, discount=DISCOUNT),
        STEP_SIZE,
        EPSILON,
        RUNS,
        1,
    )
    return seconds(*call) - seconds(*call)


def memory_of_sweep(runs, steps):
    ours()(jt.from_gymnasium("Taxi-v4", discount=DISCOUNT), STEP_SIZE, EPSILON, runs, steps)
    return peak_megabytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        name, *arguments = options.task
        print({"compile": compile_seconds, "memory": memory_of_sweep}[name](*arguments))
        return

    print(f"JAX {jax.__version__}, Python {sys.version.split()[0]}, {RUNS} runs")
    sizes = (10_000, 20_000), (10_000, 200_000)
    rows = [[f"{r:,}", f"{s:,}", f"{in_new_process('memory', r, s):.0f}"] for r, s in sizes]
    print_table("Peak memory on Taxi, with default metrics", ["runs", "steps", "MB"], rows)

    models, functions = [jt.from_gymnasium(p, discount=DISCOUNT) for p in PROBLEMS], contenders()
    rows = [[n, *(f"{in_new_process('compile', n, p):.1f}" for p in PROBLEMS)] for n in functions]
    print_table("Seconds of compiling in a new process's first call", ["", *PROBLEMS], rows)
    compare_learning(models, functions, options.steps // SHORT)
    compare_speed(models, functions, options.steps, options.repeats)


if __name__ == "__main__":
    main()
