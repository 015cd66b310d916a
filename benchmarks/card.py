"""Tries an NVIDIA card: the tests, the sanitizer and the benchmark, in under eight minutes.

It needs the dependencies and pytest-xdist, but the package need not be installed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "tests/compiler/test_gpu.py"]
TESTS += ["-p", "xdist", "-n", "auto", "--dist=worksteal", "--maxprocesses"]
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--target-processes", "all"]
# XLA makes calls that it expects to fail, and its own kernels are not on trial.
SANITIZER += ["--report-api-errors", "no", "--kernel-name", "kne=kernel", "--show-backtrace", "no"]
# Others' plugins may break pytest, and the tests' processes must share the card's memory.
VARIABLES = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
STAGES = {  # Each with its most seconds
    "The card": (
        [sys.executable, "-c", "import jax; print(jax.__version__, jax.devices('gpu'))"],
        30,
    ),
    "Tests": ([*TESTS, "12"], 200),
    "Sanitizer": ([*SANITIZER, *TESTS, "6", "-k", "auto_fuses or full_card"], 120),
    "Benchmark": (
        [
            sys.executable,
            "benchmarks/gpu.py",
            "--runs",
            "4096",
            "65536",
            "--problems",
            "FrozenLake8x8-v1",
            "--shelf-lives",
            "5",
        ],
        120,
    ),
}


def tried(command, seconds):
    """The verdict, and what it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = VARIABLES | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    if command[0] == SANITIZER[0]:  # A pool of memory would hide stray accesses.
        variables["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    options = {"cwd": ROOT, "env": os.environ | variables, "start_new_session": True}
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
    except FileNotFoundError:
        return f"needs {command[0]}", b""
    try:
        output = process.communicate(timeout=seconds)[0]
        return "failed" if process.returncode else "passed", output
    except subprocess.TimeoutExpired as late:
        return "ran out of time", late.stdout or b""
    finally:  # Workers that lived on would slow the next stage.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    verdicts = []
    for name, stage in STAGES.items():
        started = time.monotonic()
        verdict, output = tried(*stage)
        verdicts.append(verdict)
        print(f"## {name}: {verdict}, after {time.monotonic() - started:.0f} s\n")
        print(*output.decode(errors="replace").splitlines()[-40:], "", sep="\n", flush=True)
        if verdicts[0] != "passed":
            break
    sys.exit(set(verdicts) != {"passed"})
