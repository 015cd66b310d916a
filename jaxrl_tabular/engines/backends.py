"""What the fused engine can generate code for on this machine."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.launch import gpu, kernel
from jaxrl_tabular.core import machine
from jaxrl_tabular.engines import scan

_RUNS, _ENTRIES, _STEPS = 70, 40, 100


def current() -> kernel.Backend:
    if machine.platform() == "cpu":
        return cpu.host_processor()
    if not gpu.is_present():
        raise Unsupported(f"the platform {machine.platform()}")
    if fault := _gpu_fault():
        raise Unsupported(f"this GPU, where {fault}")
    return "cuda"


@functools.cache
def _gpu_fault() -> str | None:
    return gpu.outcome_of(lambda: trial_fault("cuda"))


@functools.cache
def warn_if_xla_rounds_otherwise() -> None:
    if fault := gpu.outcome_of(lambda: trial_fault(None)):
        logging.getLogger("jaxrl_tabular").warning(
            "On this GPU, runs may differ from a CPU's in their last bits, since in XLA %s", fault
        )


def trial_fault(backend: kernel.Backend | None) -> str | None:
    """Why a small loop does not give NumPy's bits, or None if it does.

    With no backend it tries XLA, which makes the first memory, the last table, and all of `scan`.
    """
    rates = np.linspace(0.1, 0.9, _RUNS, dtype=np.float32)
    tables = np.ones((_RUNS, _ENTRIES), np.float32)

    def run(rate: Any, table: Any) -> Any:
        start, count = (table, np.uint32(0), np.float32(2e-38)), np.int32(_STEPS)
        if backend is None:
            return scan.repeat(_trial_step, rate, start, count, np.True_)
        return kernel.repeat(_trial_step, rate, start, count, backend)

    found, _, tiny = jax.device_get(jax.jit(jax.vmap(run))(rates, tables))
    for step in range(_STEPS):
        entry = 7 * step % _ENTRIES
        tables[:, entry] = tables[:, entry] * rates + np.sqrt(rates) / (tables[:, entry] + 2)
    if not np.array_equal(found, tables) or tiny.any():
        return "a trial kernel gave wrong numbers"
    return None


def _trial_step(rate: Any, state: Any) -> Any:
    """It would show a merged product and sum, a rough quotient or root, and a kept denormal."""
    table, step, tiny = state
    old = table[entry := 7 * step % _ENTRIES]
    return table.at[entry].set(old * rate + jnp.sqrt(rate) / (old + 2)), step + 1, tiny * 0.99
