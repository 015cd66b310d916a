"""Timing and printing, for all the benchmarks."""

import json
import resource
import subprocess
import sys
import time


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)


def in_new_process(*task):
    """Run this script again with `--task`, and return the JSON that it prints."""
    command = [sys.executable, sys.argv[0], "--task", json.dumps(task)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def peak_megabytes():
    """On Linux a child's peak starts at its parent's, so measure while that is still small."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
