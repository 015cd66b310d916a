"""Scripts in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def started(script, *arguments, **environment):
    """It can import the tests' helpers. A variable that is given as None is removed."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finished(process, seconds=200):
    """The words that it has printed. It must end well, and in time."""
    with process:
        try:
            output, errors = process.communicate(timeout=seconds)
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in errors, errors
    return output.split()


def python(script, *arguments, **environment):
    return finished(started(script, *arguments, **environment))
