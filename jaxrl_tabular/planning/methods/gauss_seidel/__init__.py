"""`solve` on a CPU, below discount 1: scalar code that the fused engine's compiler makes native.

XLA cannot back up in place, and passes over memory many times for each backup.
"""

import functools
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.compiler.launch.callback import on_host
from jaxrl_tabular.compiler.launch.routine import Routine
from jaxrl_tabular.core import checks, machine
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.estimate import Estimate, Goal
from jaxrl_tabular.planning.methods.gauss_seidel.stages import (
    FINISHED,
    SolverInputs,
    SolverState,
    advance,
)

_FEW_OUTCOMES, _SAMPLED_STATES = 2**16, 256


def solve(mdp: MDP, goal: Goal, initial: Any, roundings: Any) -> Estimate | None:
    """None if there is no code generator for this CPU."""
    inputs = SolverInputs(mdp=mdp, goal=goal, initial=initial, roundings=roundings)
    inputs, layout = jax.tree.map(_as_array, inputs), SolverState.layout(mdp, float_type())
    if not (routine := Routine.of(advance, inputs, layout)):
        return None
    solve = functools.partial(_solve, routine, layout)
    if checks.is_transformed(inputs):
        return on_host(solve, _estimate(_begun(layout, ())), inputs)
    return jax.device_put(solve(inputs))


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


def _begun(layout: SolverState, batch: tuple[int, ...]) -> SolverState:
    return jax.tree.map(lambda x: np.zeros(batch + x.shape, x.dtype), layout)


def _solve(routine: Routine, layout: SolverState, inputs: SolverInputs) -> Estimate:
    rank = inputs.mdp.discount.ndim
    batch = np.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(inputs)))
    solver = _begun(layout, batch)
    while (solver.stage != FINISHED).any():
        routine(inputs, solver, batch=batch)
    return _estimate(solver)


def _estimate(solver: Any) -> Any:
    answer, dtype = solver.answer, solver.answer.values.dtype
    with np.errstate(over="ignore"):
        bound = answer.error_bound.astype(dtype)
    return Estimate(
        values=answer.values,
        q=answer.q,
        policy=answer.policy,
        error_bound=bound,
        converged=solver.converged,
        iterations=solver.iterations,
        endless=np.zeros(answer.values.shape, bool),  # type: ignore[arg-type]
        culprit=np.full_like(solver.iterations, -1),
    )
