"""What the fused engine can generate code for on this machine."""

import functools
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.launch import kernel
from jaxrl_tabular.core import machine

_RUNS, _ENTRIES, _STEPS = 70, 40, 100


def current() -> kernel.Backend:
    if machine.platform() == "cpu":
        return cpu.host_processor()
    if "cuda" not in machine.local_devices()[0].client.platform_version.lower():
        raise Unsupported(f"the platform {machine.platform()}")
    if fault := _gpu_fault():
        raise Unsupported(f"this GPU, where {fault}")
    return "cuda"


@functools.cache
def _gpu_fault() -> str | None:
    # A thread of its own is outside any trace that the caller is in.
    return machine.concurrently(lambda: trial_fault("cuda"))[0]


def trial_fault(backend: kernel.Backend) -> str | None:
    """Why a small kernel does not give NumPy's bits, or None if it does."""
    rates = np.linspace(0.1, 0.9, _RUNS, dtype=np.float32)
    tables = np.ones((_RUNS, _ENTRIES), np.float32)

    def run(rate: Any, table: Any) -> Any:
        start, count = (table, np.uint32(0), np.float32(2e-38)), np.int32(_STEPS)
        return kernel.repeat(_trial_step, rate, start, count, backend)

    try:
        found, _, tiny = jax.device_get(jax.jit(jax.vmap(run))(rates, tables))
    except Exception as error:  # Whatever went wrong, `scan` may still work.
        hint = "; install the package's cuda12 or cuda13 extra" * ("named 'cuda" in str(error))
        return f"a trial kernel failed: {error}{hint}"
    for step in range(_STEPS):
        entry = 7 * step % _ENTRIES
        tables[:, entry] = tables[:, entry] * rates + rates / np.float32(3)
    if not np.array_equal(found, tables) or tiny.any():
        return "a trial kernel gave wrong numbers"
    return None


def _trial_step(rate: Any, state: Any) -> Any:
    """It would show a merged product and sum, a rough division, and a denormal that is kept."""
    table, step, tiny = state
    entry = 7 * step % _ENTRIES
    return table.at[entry].set(table[entry] * rate + rate / 3), step + 1, tiny * 0.99
