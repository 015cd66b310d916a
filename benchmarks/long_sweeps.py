"""What checkpoints cost, and the memory of large sweeps."""

import tempfile
import time

from problems import classic, q_learning
from reporting import in_new_process, own_task, peak_megabytes, print_table, seconds


def memory(problem, runs, steps, options):
    results = q_learning(classic(problem), runs, steps, **options)
    return f"{peak_megabytes():.0f}", f"{results.nbytes / 1e6:.0f}"


def checkpoint_cost(seeds, steps):
    """A machine's drift is larger than this cost, so the time in saving is also taken directly."""
    from jaxrl_tabular.records.checkpoint import Checkpoint

    write, writing = Checkpoint.write, []

    def timed_write(*arguments):
        started = time.perf_counter()
        write(*arguments)
        writing.append(time.perf_counter() - started)

    def run(**options):
        q_learning(classic("Taxi-v4"), seeds, steps, tables=True, metrics=["reward"], **options)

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
    sweeps = (
        ("FrozenLake-v1", 1_000_000, 1000, {"log_points": 5, "tables": True}),
        *(("Taxi-v4", 10_000, steps, {}) for steps in (20_000, 200_000)),
    )
    rows = [[*map(str, sweep[:3]), *in_new_process(memory, *sweep)] for sweep in sweeps]
    print_table("MB, with default metrics", ["", "Runs", "Steps", "Peak", "Results"], rows)
    q_learning(classic("Taxi-v4"), 128, 1, tables=True, metrics=["reward"])
    rows = [checkpoint_cost(256, 50_000_000), checkpoint_cost(16_384, 800_000)]
    header = ["Runs", "Steps", "Seconds", "With a checkpoint", "Share spent writing"]
    print_table("Checkpoints on Taxi, with tables", header, rows)


if __name__ == "__main__":
    own_task(globals())
    main()
