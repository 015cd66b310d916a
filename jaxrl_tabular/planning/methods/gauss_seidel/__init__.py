"""`solve` on a CPU, below discount 1: scalar code, which the compiler makes a kernel of.

XLA cannot back up in place, and passes over memory many times for each backup.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.compiler.backends import cpu
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.launch import kernel
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.slicing import LARGEST_SLICE, Slices
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.estimate import Estimate, Goal
from jaxrl_tabular.planning.methods.gauss_seidel.stages import (
    FINISHED,
    SolverInputs,
    SolverState,
    advance,
)

_FEW_OUTCOMES, _SAMPLED_STATES = 2**16, 256
_OUTCOMES_IN_FIRST_SLICE = 2**23


def solve(mdp: MDP, goal: Goal, initial: Any, roundings: Any) -> Estimate | None:
    """None if no kernel can be made for it."""
    inputs = SolverInputs(mdp=mdp, goal=goal, initial=initial, roundings=roundings, stages=0)
    inputs, traced = jax.tree.map(_as_array, inputs), checks.is_transformed(inputs)
    # XLA has code to generate for none of a plain call, which then starts sooner.
    xp: Any = jnp if traced else np
    solver = kernel.wide_zeros(SolverState.types(mdp, float_type()), xp)
    first = LARGEST_SLICE if traced else max(_OUTCOMES_IN_FIRST_SLICE // mdp.next_state.size, 1)
    try:
        for stages in Slices(first).of(LARGEST_SLICE):
            solver = _advanced(inputs.replace(stages=np.int32(stages)), solver)
            if traced or np.asarray(solver.stage) == FINISHED:
                break
    except Unsupported:
        return None
    endless, culprit = jax.device_put((xp.zeros(mdp.num_states, bool), np.int32(-1)))
    return Estimate(
        values=solver.answer.values,
        q=solver.answer.q,
        policy=solver.answer.policy,
        error_bound=solver.error_bound,
        converged=solver.converged,
        iterations=solver.iterations,
        endless=endless,
        culprit=culprit,
    )


def suits(mdp: MDP) -> bool:
    """In a large model, working in place pays only if most moves are to states numbered nearby."""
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


def _as_array(x: Any) -> Any:
    if hasattr(x, "dtype"):
        return x
    return np.asarray(x, float_type() if isinstance(x, float) else np.int32)


@functools.partial(cached_jit, donated=(1,))
def _advanced(inputs: SolverInputs, solver: SolverState) -> SolverState:
    types = SolverState.types(inputs.mdp, float_type())
    return kernel.repeat(
        advance, inputs, solver, 1, replace(cpu.host_processor(), width=1), wide=types
    )
