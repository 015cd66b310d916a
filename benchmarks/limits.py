"""What one core needs for the parts of a step alone, and how near Q-learning comes to their sum."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from problems import classic, q_tables
from reporting import in_turns, print_table

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.launch.kernel import Kernel
from jaxrl_tabular.core.numerics import lookup, stored
from jaxrl_tabular.core.randomness import philox

LEVELS = {"16 kB": 14, "512 kB": 19, "8 MB": 23, "512 MB": 29}
LANES, STEPS = cpu.host_processor().width, 200_000
PARTS_OF_A_STEP = {
    "FrozenLake8x8-v1": {"Gather": 2, "Row": 2, "Scatter": 1},
    "Taxi-v4": {"Gather": 2, "Row": 3, "Scatter": 1},
    "CliffWalking-v1": {"Gather": 1, "Row": 2, "Scatter": 1},
}


def advanced(word, table):
    """The next word of a cheap generator, and a random index from the last."""
    return word * np.uint32(1664525) + np.uint32(1), word >> 33 - len(table).bit_length()


def gather(table, word, total):
    word, index = advanced(word, table)
    return word, total ^ lookup(table, index)


def row(table, word, total):
    word, index = advanced(word, rows := table.reshape(-1, 4))
    return word, total ^ jnp.bitwise_xor.reduce(lookup(rows, index))


def scatter(table, word, total):
    word, index = advanced(word, table)
    return stored(table, word, index), word, total


def draw(key, word, total):
    return word + 1, total ^ jnp.bitwise_xor.reduce(jnp.stack(philox(key, word, word >> 31, 0, 0)))


def repeated(step, table):
    """A call that takes `STEPS` steps in each lane. They read one table, or write a share each."""
    words = np.random.default_rng(0).integers(2**32, size=(2, LANES), dtype=np.uint32)
    own = [table.reshape(LANES, -1)] if step is scatter else []
    shared, state = jax.device_put(([] if own else [table], [*own, *words]))
    example = *shared, *(x[0] for x in state)
    kernel = Kernel(jax.make_jaxpr(step)(*example), cpu.host_processor())
    run = jax.jit(jax.vmap(partial(kernel, count=STEPS), (None, 0)), donate_argnums=1)

    def call():
        state[:] = jax.block_until_ready(run(shared, state))

    return call


def main():
    os.environ["JAXRL_TABULAR_THREADS"] = "1"
    accesses = {"Gather": gather, "Row": row, "Scatter": scatter}
    calls = {"Draw": repeated(draw, np.ones(2, np.uint32))}
    for level, bits in LEVELS.items():
        table = np.ones(2**bits // 4, np.uint32)
        calls |= {(name, level): repeated(step, table) for name, step in accesses.items()}
    calls |= {name: partial(q_tables, classic(name), LANES, 10 * STEPS) for name in PARTS_OF_A_STEP}
    cost = {key: times.min() / STEPS / LANES * 1e9 for key, times in in_turns(calls, 9).items()}

    rows = [[name, *(f"{cost[name, level]:.2f}" for level in LEVELS)] for name in accesses]
    title = f"Nanoseconds for an access, at best. A draw takes {cost['Draw']:.2f}."
    print_table(title, ["Table of", *LEVELS], rows)
    rows = []
    for name, parts in PARTS_OF_A_STEP.items():
        least = cost["Draw"] + sum(count * cost[part, "16 kB"] for part, count in parts.items())
        step = cost[name] / 10
        rows.append([name, f"{least:.2f}", f"{step:.2f}", f"{least / step:.0%}"])
    print_table("Nanoseconds for a step", ["", "Draw and accesses", "The step", "Share"], rows)


if __name__ == "__main__":
    main()
