"""What a call of a kernel costs inside `jit`, beyond the kernel's own work."""

import jax
import numpy as np
from reporting import in_turns, print_table, spread

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.launch import kernel

CALLS = 20_000


def trivial_calls(arrays, runs):
    def add_one(state):
        step = lambda _, state: [x + 1 for x in state]  # noqa: E731
        return kernel.repeat(step, (), state, 1, cpu.host_processor())

    call = jax.vmap(add_one) if runs else add_one
    loop = jax.jit(lambda state: jax.lax.fori_loop(0, CALLS, lambda _, x: call(x), state))
    state = [np.zeros(runs or (), np.float32)] * arrays
    return lambda: jax.block_until_ready(loop(state))


if __name__ == "__main__":
    calls = {
        "One run, one array": trivial_calls(1, 0),
        "One run, 24 arrays": trivial_calls(24, 0),
        "64 runs on all cores, one array": trivial_calls(1, 64),
        "64 runs on all cores, 24 arrays": trivial_calls(24, 64),
    }
    rows = [[name, spread(times / CALLS * 1e6)] for name, times in in_turns(calls).items()]
    print_table("Microseconds for a call of a trivial kernel", ["", "Microseconds"], rows)
