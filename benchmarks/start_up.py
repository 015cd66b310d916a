"""The whole of a new process that solves FrozenLake 8x8, or makes 128 runs of 10,000 steps."""

import os
import tempfile
from functools import partial

from reporting import in_new_process, in_turns, own_task, print_table, ratio, spread

RUNS, STEPS = 128, 10_000


def imports():
    import gymnasium  # noqa: F401
    import jax  # noqa: F401
    import xarray  # noqa: F401


def ours(options):
    from problems import classic, q_learning

    q_learning(classic("FrozenLake8x8-v1"), RUNS, STEPS, **options)


def solving():
    from problems import classic

    import jaxrl_tabular as jt

    jt.solve(classic("FrozenLake8x8-v1")).values.block_until_ready()


def numba_script(generator):
    import gymnasium
    import numba_peers
    import numpy as np

    table = gymnasium.make("FrozenLake8x8-v1").unwrapped.P
    lists = [[(outcomes * 3)[:3] for outcomes in row.values()] for row in table.values()]
    chance, reached, reward, ends = np.moveaxis(np.array(lists, np.float32), -1, 0).copy()
    model = chance.cumsum(-1), reached.astype(np.int32), reward, ends > 0, np.zeros(1, np.int32)
    settings = np.float32(0.99), np.int32(200), np.float32(0.1), np.float32(0.1)
    loop = numba_peers.q_learning(getattr(numba_peers, generator))
    loop(*model, *settings, np.zeros((RUNS, 64, 4), np.float32), STEPS)


def with_cache(folder, *task):
    """With no folder, the cache is empty, as it is the first time on a machine."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ["JAXRL_TABULAR_CACHE"] = folder or empty
        os.environ["JAXRL_TABULAR_TIER"] = "auto"
        in_new_process(*task)


if __name__ == "__main__":
    own_task(globals())
    tables = {"metrics": [], "tables": True}
    with tempfile.TemporaryDirectory() as filled:
        scripts = {
            "Default metrics, first time": (None, ours, {}),
            "Default metrics, again": (filled, ours, {}),
            "Tables, first time": (None, ours, tables),
            "Tables, again": (filled, ours, tables),
            "`solve`, first time": (None, solving),
            "`solve`, again": (filled, solving),
            "Importing JAX, xarray and Gymnasium": (None, imports),
            "Numba, np.random": (None, numba_script, "numpy_uniform"),
            "Numba, inlined generator": (None, numba_script, "splitmix_uniform"),
        }
        times = in_turns({name: partial(with_cache, *task) for name, task in scripts.items()})
    floor, peer = times["Importing JAX, xarray and Gymnasium"], times["Numba, np.random"]
    rows = [[name, spread(x), ratio(x / floor), ratio(x / peer)] for name, x in times.items()]
    print_table("A new process", ["", "Seconds", "Over the imports", "Over Numba"], rows)
