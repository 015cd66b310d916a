"""A second process with the library's cache of executables, with JAX's own, and with neither.

The native kernels come from the disk in all three. The time is the processor's, after the imports.
"""

import contextlib
import io
import os
import re
import tempfile
import time
from pathlib import Path
from unittest import mock

from reporting import REPEATS, in_new_process, own_task, print_table, spread

README = Path(__file__).parents[1] / "README.md"
LAKE = 'mdp = jt.from_gymnasium("FrozenLake8x8-v1", discount=0.99)\n'
SCRIPTS = {
    "`solve`, stored model": LAKE + "jt.solve(mdp).values.block_until_ready()",
    "`solve`, model from a function": "jt.solve(jt.envs.perishable_stock(4)).values.item(0)",
    "`sweep`": LAKE + "jt.sweep(lambda: (mdp, jt.QLearning()), {}, seeds=128, steps=10_000)",
    "The README's example": re.findall(r"```python\n(.*?)```", README.read_text(), re.S)[0],
}


def processor_seconds(script):
    import gymnasium  # noqa: F401
    import jax
    import xarray  # noqa: F401

    import jaxrl_tabular as jt

    for name in jt.__all__:
        getattr(jt, name)
    jax.devices()
    started = time.process_time()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        exec(script, {"jt": jt})
    return time.process_time() - started


def environments(folder):
    ours = {"JAXRL_TABULAR_CACHE": f"{folder}/ours"}
    jaxs = ours | {
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    neither = jaxs | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return {"The library's": ours, "JAX's": jaxs, "Neither": neither}


def timed(script, environment):
    with mock.patch.dict(os.environ, environment):
        return in_new_process(processor_seconds, script)


if __name__ == "__main__":
    own_task(globals())
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        caches = environments(folder)
        for name, script in SCRIPTS.items():
            turns = [[timed(script, x) for x in caches.values()] for _ in range(1 + REPEATS)]
            rows.append([name, *(spread(x, ".2f") for x in zip(*turns[1:], strict=True))])
    print_table("Processor seconds in a second process", ["", *caches], rows)
