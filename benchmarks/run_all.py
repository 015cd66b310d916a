"""Runs every benchmark for a CPU, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

NAMES = (
    "limits",
    "learning",
    "scoring",
    "sweeps",
    "scaling",
    "start_up",
    "caches",
    "launch",
    "planning",
    "traced_planning",
    "constrained",
    "robust",
    "functions",
    "afterstates",
    "estimation",
    "derivatives",
    "offline",
    "studies",
    "evolution",
    "stopping",
    "learners",
    "games",
    "exploration",
    "cliffs",
    "long_sweeps",
)

if __name__ == "__main__":
    print(
        f"Python {sys.version.split()[0]}, JAX {version('jax')}, Numba {version('numba')}",
        flush=True,
    )
    for name in NAMES:
        script = Path(__file__).with_name(f"{name}.py")
        # An empty cache, so that no time for compiling depends on what ran before
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"JAXRL_TABULAR_CACHE": cache}
            subprocess.run([sys.executable, script], env=environment, check=True)
