"""Tries an NVIDIA card: the tests, the sanitizer and the benchmark, in under eight minutes.

It needs the dependencies and pytest, but the package need not be installed.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "tests/compiler/test_gpu.py"]
STAGES = {  # Each with its most seconds
    "The card": (
        [sys.executable, "-c", "import jax; print(jax.__version__, jax.devices('gpu'))"],
        30,
    ),
    "Tests": (TESTS, 220),
    "Sanitizer": (["compute-sanitizer", "--error-exitcode", "1", *TESTS, "-k", "auto_fuses"], 70),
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
        150,
    ),
}


def tried(command, seconds):
    """The verdict, and what it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}}
    try:
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
            check=False,
            **options,
        )
    except subprocess.TimeoutExpired as late:
        return "ran out of time", late.stdout or b""
    except FileNotFoundError:
        return f"needs {command[0]}", b""
    return "failed" if done.returncode else "passed", done.stdout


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
