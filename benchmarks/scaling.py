"""How the time of Q-learning grows with runs, states and steps, and falls with a second core."""

import os
from functools import partial
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import numba
from learning import NUMBA
from problems import garnet, lake, q_learning, q_tables
from reporting import in_turns, print_table, ratio

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "scaling.png"
PEER = "Numba, inlined generator"
CONTENDERS = {"Tables": q_tables, "Default metrics": q_learning, PEER: NUMBA[PEER]}
PANELS = {
    "Runs of 100,000 steps on a lake": (
        (1, 4, 16, 128, 1024, 10_240),
        lambda runs: (lake(), runs, 100_000),
    ),
    "States of a Garnet, 64 runs of 300,000 steps": (
        (10, 100, 1000, 10_000, 100_000, 1_000_000),
        lambda states: (garnet(states), 64, 300_000),
    ),
    "Steps of 128 runs on a lake": (
        (100, 1000, 10_000, 100_000, 1_000_000, 10_000_000),
        lambda steps: (lake(), 128, steps),
    ),
}
MOST_STATES_TO_SCORE = 10_000  # Beyond, scoring takes minutes.


def compare_cores():
    def with_threads(count, function):
        numba.set_num_threads(count)
        with mock.patch.dict(os.environ, JAXRL_TABULAR_THREADS=str(count)):
            function()

    rows = []
    for name, run in CONTENDERS.items():
        work = partial(run, lake(), 1024, 50_000 if name == PEER else 300_000)
        times = in_turns({count: partial(with_threads, count, work) for count in (1, 2)})
        rows.append([name, ratio(times[1] / times[2])])
    print_table("Two threads against one", ["", "Speed-up"], rows)


def draw():
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True, layout="constrained")
    for ax, (label, (sizes, work)) in zip(axes, PANELS.items(), strict=True):
        curves = {name: [] for name in CONTENDERS}
        for arguments in map(work, sizes):
            calls = {name: partial(run, *arguments) for name, run in CONTENDERS.items()}
            if arguments[0].num_states > MOST_STATES_TO_SCORE:
                del calls["Default metrics"]
            for name, times in in_turns(calls, repeats=2).items():
                curves[name].append(times.min())
        for (name, times), marker in zip(curves.items(), "os^", strict=True):
            ax.loglog(sizes[: len(times)], times, marker=marker, label=name)
        ax.set_xlabel(label)
        rows = [[name, *(f"{time:.3g}" for time in times)] for name, times in curves.items()]
        print_table(f"Seconds. {label}", ["", *map(str, sizes)], rows)
    axes[1].legend(loc="lower right")
    axes[0].set_ylabel("Seconds")
    figure.savefig(FIGURE, dpi=100)


if __name__ == "__main__":
    compare_cores()
    draw()
