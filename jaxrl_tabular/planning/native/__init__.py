"""`solve` on a CPU, below discount 1: scalar code that the fused engine's compiler makes native.

XLA cannot sweep in place, and passes over memory many times for each backup.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl_tabular import checks, machine
from jaxrl_tabular.compiler import callback, cpu
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.kernel import Kernel
from jaxrl_tabular.mdp import MDP
from jaxrl_tabular.numerics import float_type
from jaxrl_tabular.planning.estimate import Estimate, Goal
from jaxrl_tabular.planning.native.stages import FINISHED, Given, Progress, advance

_MOST_LANES, _FEW_OUTCOMES, _SAMPLED_STATES = 16, 2**16, 256


def solve_natively(mdp: MDP, goal: Goal, initial: Any, roundings: Any) -> Estimate | None:
    """None if there is no code generator for this CPU."""
    given = Given(mdp=mdp, goal=goal, initial=initial, roundings=roundings)
    leaves, structure = jax.tree.flatten(given)
    leaves = [x if hasattr(x, "dtype") else np.asarray(x, _type_of(x)) for x in leaves]
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    try:
        solver = _solver(structure, types, float_type(), cpu.host_target())
    except Unsupported:
        return None
    if checks.is_transformed(leaves):
        return callback.on_host(solver, solver.results, *leaves)
    return jax.device_put(solver(*map(np.asarray, leaves)))


def suits(mdp: MDP) -> bool:
    """In a large model, sweeping in place pays only if most moves are to states numbered nearby."""
    if machine.platform() != "cpu" or mdp.matrix_excess is not None:
        return False
    if mdp.next_state.size <= _FEW_OUTCOMES:
        return True
    if checks.is_traced(mdp.next_state, mdp.probability):
        return False
    states = np.linspace(0, mdp.num_states - 1, _SAMPLED_STATES).astype(int)
    distance = np.abs(np.asarray(mdp.next_state)[states] - states[:, None, None])
    possible = np.asarray(mdp.probability)[states] > 0
    return 2 * (possible & (distance < mdp.num_states / 16)).sum() > possible.sum()


def _type_of(number: float) -> np.dtype:
    return float_type() if isinstance(number, float) else np.dtype(np.int32)


class _Solver:
    """Solves a batch of models, whose arrays have length 1 in the axes that they share."""

    def __init__(
        self, structure: Any, types: tuple[Any, ...], dtype: np.dtype, target: cpu.Target
    ) -> None:
        given = structure.unflatten(types)
        self._layout, self._rank = Progress.layout(given.mdp, dtype), len(types[0].shape)
        with jax.enable_x64(True):
            jaxpr = jax.make_jaxpr(advance)(given, self._layout)

        @functools.cache
        def kernel(width: int) -> Kernel:
            with jax.enable_x64(True):
                return Kernel(jaxpr, replace(target, width=width))

        self._kernel = kernel
        kernel(1)  # It may be unsupported.
        example = _estimate(self._begun(()))
        self.results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)

    def _begun(self, batch: tuple[int, ...]) -> Progress:
        return jax.tree.map(lambda x: np.zeros(batch + x.shape, x.dtype), self._layout)

    def __call__(self, *arrays: np.ndarray) -> Estimate:
        rank = arrays[0].ndim - self._rank
        batch = np.broadcast_shapes(*(x.shape[:rank] for x in arrays))
        share = max(math.prod(batch) // (4 * machine.thread_count()), 1)
        kernel = self._kernel(min(1 << share.bit_length() - 1, _MOST_LANES))
        progress = self._begun(batch)
        scratch = [np.empty((*batch, size), dtype) for dtype, size in kernel.scratch]
        everything = [
            *(np.asarray(x, order="C") for x in arrays),
            *jax.tree.leaves(progress),
            *scratch,
        ]
        while (progress.stage != FINISHED).any():
            if machine.cancelled():
                raise machine.Cancelled
            kernel(everything, 1, np.ones(batch, bool))
        return _estimate(progress)


_solver = functools.lru_cache(maxsize=64)(_Solver)


def _estimate(progress: Any) -> Any:
    answer, dtype = progress.answer, progress.answer.values.dtype
    with np.errstate(over="ignore"):
        bound = answer.error_bound.astype(dtype)
    return Estimate(
        values=answer.values,
        q=answer.q,
        policy=answer.policy,
        error_bound=bound,
        converged=progress.converged,
        iterations=progress.iterations,
        endless=np.zeros(answer.values.shape, bool),  # type: ignore[arg-type]
        culprit=np.full_like(progress.iterations, -1),
    )
