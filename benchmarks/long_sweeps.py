"""What checkpoints cost, and the memory of a million runs.

python benchmarks/long_sweeps.py
"""

import json
import sys
import tempfile
import time

from reporting import in_new_process, peak_megabytes, print_table, seconds

import jaxrl_tabular as jt


def sweep(problem, **options):
    mdp = jt.from_gymnasium(problem, discount=0.99)
    return jt.sweep(lambda: (mdp, jt.QLearning()), {}, progress=False, **options)


def memory(runs):
    results = sweep("FrozenLake-v1", seeds=runs, steps=1000, log_points=5, tables=True)
    return peak_megabytes(), results.nbytes / 1e6


def checkpoint_cost(seeds, steps):
    """A machine's drift is larger than this cost, so the time in saving is also taken directly."""
    from jaxrl_tabular.records.checkpoint import Checkpoint

    write, writing = Checkpoint.write, []

    def timed_write(*arguments):
        started = time.perf_counter()
        write(*arguments)
        writing.append(time.perf_counter() - started)

    def run(**options):
        sweep("Taxi-v4", seeds=seeds, steps=steps, tables=True, metrics=["reward"], **options)

    Checkpoint.write, plain = timed_write, seconds(run)
    with tempfile.TemporaryDirectory() as folder:
        saving = seconds(lambda: run(checkpoint=folder))
    Checkpoint.write = write
    return [
        f"{seeds:,}",
        f"{steps:,}",
        f"{plain:.1f}",
        f"{saving:.1f}",
        f"{sum(writing) / saving:.1%}",
    ]


def main():
    if sys.argv[1:2] == ["--task"]:
        print(json.dumps(memory(*json.loads(sys.argv[2]))))
        return
    peak, results = in_new_process(1_000_000)
    row = [f"{peak:.0f}", f"{results:.0f}", f"{peak - results:.0f}"]
    print_table("MB for a million runs of FrozenLake", ["Peak", "Results", "The rest"], [row])
    sweep("Taxi-v4", seeds=128, steps=1, tables=True, metrics=["reward"])
    rows = [checkpoint_cost(256, 50_000_000), checkpoint_cost(16_384, 800_000)]
    header = ["Runs", "Steps", "Seconds", "With a checkpoint", "Share spent writing"]
    print_table("Checkpoints on Taxi, with tables", header, rows)


if __name__ == "__main__":
    main()
