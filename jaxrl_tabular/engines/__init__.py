"""Two ways to repeat `state = step(fixed, state)`. Both serve one run, and batch under `vmap`."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.core import checks
from jaxrl_tabular.engines import backends, fused, scan
from jaxrl_tabular.engines.scan import Step

_ENGINES = ("auto", "scan", "fused")
USE_SCAN = '; use engine="auto" or "scan"'
_jitted = functools.cache(jax.jit)
_log = logging.getLogger("jaxrl_tabular")


@dataclass(frozen=True)
class Engine:
    backend: fused.Backend | None  # What to fuse for, if at all

    @property
    def name(self) -> str:
        return "fused" if self.backend else "scan"


def checked_engine(engine: str) -> str:
    if engine not in _ENGINES:
        raise ValueError(f"engine must be one of {', '.join(_ENGINES)}, not {engine!r}")
    return engine


def choose(engine: str, step: Step, fixed: Any, state: Any, subject: str) -> Engine:
    """The engine for this step. `fixed` and `state` need only shapes and types."""
    jaxpr = _jitted(step).trace(fixed, state).jaxpr
    if checks.is_traced(jaxpr.consts) or len(jaxpr.in_avals) > len(jax.tree.leaves((fixed, state))):
        # The derivative of `repeat` would not see it, and would come out as 0.
        raise TypeError(f"{subject} closes over a traced value; make that value one of its fields")
    if checked_engine(engine) == "scan" or (engine == "auto" and checks.is_eager()):
        return Engine(None)
    try:
        fused.kernel(step, fixed, state, backend := backends.current())
        return Engine(backend)
    except Unsupported as reason:
        problem = f"the fused engine cannot run {subject}: it does not support {reason}"
        if engine == "fused":
            raise Unsupported(problem + USE_SCAN) from None
        _log.warning("Using the scan engine, since %s", problem)
        return Engine(None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def repeat(
    engine: Engine,
    step: Step,
    longest: int,
    fixed: Any,
    state: Any,
    count: Array,
    active: Array,
) -> Any:
    """Take `count` steps, the same number for the whole batch.

    `longest` bounds `count` for differentiation. A run that is not `active` only pads its batch,
    so the engine may skip it.
    """
    if engine.backend is None:
        return scan.repeat(step, fixed, state, count, active)
    return fused.repeat(step, fixed, state, count, active, engine.backend)


@repeat.defjvp
def _repeat_jvp(_: Any, step: Step, longest: int, primals: Any, tangents: Any) -> Any:
    def run(fixed: Any, state: Any) -> Any:
        return scan.repeat_differentiably(step, fixed, state, primals[2], longest)

    return jax.jvp(run, primals[:2], tangents[:2])
