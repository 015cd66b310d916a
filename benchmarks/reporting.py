"""Timing and printing, for all the benchmarks."""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

REPEATS, SECONDS = 3, 0.25
# Otherwise a small problem would be timed on quick code.
os.environ.setdefault("JAXRL_TABULAR_TIER", "optimised")


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def in_turns(calls, repeats=5):
    """The seconds of each call, after one to compile. A busy spell slows them all alike."""
    turns = [[seconds(call) for call in calls.values()] for _ in range(repeats + 1)]
    return dict(zip(calls, np.transpose(turns[1:]), strict=True))


def spread(values, form=".3g"):
    """The median and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def ratio(values):
    return spread(values, ".2f")


def rates(contenders, runs, steps=None):
    """Million steps a second. They take turns, with `steps` or as many as fill a moment."""
    lengths = dict.fromkeys(contenders, steps or 20)
    for name, run in contenders.items():
        run(1)
        fixed = seconds(run, 1)
        while not steps and (took := min(seconds(run, lengths[name]) for _ in range(2))) < max(
            SECONDS / 2, 4 * fixed
        ):
            lengths[name] = int(lengths[name] * max(SECONDS / took, 2))
    times = [
        {name: seconds(run, lengths[name]) for name, run in contenders.items()}
        for _ in range(REPEATS)
    ]
    return {
        name: runs * lengths[name] / statistics.median(turn[name] for turn in times) / 1e6
        for name in contenders
    }


def require_alike(tables):
    """The mean entry of each contender's tables must be the first one's, within sampling noise."""
    means = {
        name: np.asarray(table).mean(axis=(1, 2), dtype=float) for name, table in tables.items()
    }
    own = next(iter(means.values()))
    for name, other in means.items():
        noise = 4 * ((other.var() + own.var()) / len(own)) ** 0.5 + 1e-5 * abs(own.mean())
        if abs(other.mean() - own.mean()) > noise:
            sys.exit(f"contender {name} learns otherwise: {other.mean()} against {own.mean()}")


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(row) + " |", flush=True)


def in_new_process(function, *arguments):
    """Run this script again, to call one of its functions. Arguments and result are JSON."""
    command = [sys.executable, sys.argv[0], "--task", json.dumps([function.__name__, *arguments])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def own_task(functions):
    """In a process that `in_new_process` began, do its task and exit."""
    if sys.argv[1:2] == ["--task"]:
        name, *arguments = json.loads(sys.argv[2])
        print(json.dumps(functions[name](*arguments)))
        sys.exit()


def peak_megabytes():
    """On Linux a child's peak starts at its parent's, so measure while that is still small."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
