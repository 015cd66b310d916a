"""The order of the solver's work, which it does a slice at a time."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core.numerics import lookup, stored, unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.bounds.proof import Answer, prove
from jaxrl_tabular.planning.estimate import Goal
from jaxrl_tabular.planning.methods.gauss_seidel import passes
from jaxrl_tabular.planning.methods.gauss_seidel.passes import Work

_PREPARE, _ITERATE, _PROVE, FINISHED = np.arange(4, dtype=np.int32)
_PATIENCE = (
    2000  # Iterations. Closed classes that differ defeat extrapolation, but not what follows.
)
_MOST_PROOFS, _STRICTER = 4, 8  # A proof that fails makes the next aim this much smaller.
_NEGLIGIBLE = 1 / 32  # A distance that is this share of the bound leaves only rounding.


class SolverInputs(Struct):
    mdp: MDP
    goal: Goal
    initial: Array | None
    roundings: Array
    stages: Any  # The most to take in this slice


class SolverState(Struct):
    """All zeros at first."""

    stage: Array
    iterations: Array
    distance: Array  # From the fixed point, were there no rounding
    least_size: Array  # A scale for values that are all near 0
    strictness: Array
    converged: Array
    error_bound: Array  # The answer's, in JAX's precision
    answer: Answer  # Until it is proven, its Q holds the mean rewards.
    work: Work

    @classmethod
    def types(cls, mdp: MDP, dtype: np.dtype) -> Self:
        def array(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype)

        answer = Answer(
            values=array(dtype, mdp.num_states),
            q=array(dtype, mdp.num_states, mdp.num_actions),
            policy=array(np.int32, mdp.num_states),
            error_bound=array(np.float64),
            reward_size=array(np.float64),
        )
        states, _, outcomes = mdp.next_state.shape
        work = Work(
            values=array(np.float64, states + 1, 2),
            successor=array(np.uint32, states, outcomes),
            chance=array(mdp.probability.dtype, states, outcomes),
            terms=array(np.float64, states, 2),
        )
        return cls(
            **dict.fromkeys(("stage", "iterations", "strictness"), array(np.int32)),
            distance=array(np.float64),
            least_size=array(np.float64),
            converged=array(bool),
            error_bound=array(dtype),
            answer=answer,
            work=work,
        )


def advance(inputs: SolverInputs, solver: SolverState) -> SolverState:
    def take_stage(carry: tuple[SolverState, Array]) -> tuple[SolverState, Array]:
        stages = [lambda x, stage=stage: stage(inputs, x) for stage in (_prepare, _iterate, _prove)]
        return lax.switch(carry[0].stage, stages, carry[0]), carry[1] - 1

    start = solver, inputs.stages
    end = lax.while_loop(lambda x: (x[0].stage != FINISHED) & (x[1] > 0), take_stage, start)[0]
    return end.replace(error_bound=end.answer.error_bound.astype(end.error_bound.dtype))


def _may_go_on(inputs: SolverInputs, iterations: Array) -> Array:
    return iterations < jnp.minimum(inputs.goal.max_iterations, _PATIENCE)


def _prepare(inputs: SolverInputs, solver: SolverState) -> SolverState:
    """Begin below the optimum, from where one pass can carry good news across the whole model."""
    mdp, discount = inputs.mdp, inputs.mdp.discount.astype(jnp.float64)
    reward, worst = passes.mean_rewards(mdp, solver.answer.q)

    def guess(state: Array, values: Array) -> Array:
        value = worst / (1 - discount) if inputs.initial is None else lookup(inputs.initial, state)
        return stored(values, value, state, 0)

    guessed = jnp.where(solver.iterations == 0, mdp.num_states, 0)
    return solver.replace(
        stage=jnp.where(discount < 1, _ITERATE, FINISHED),
        strictness=jnp.maximum(solver.strictness * _STRICTER, 1),
        least_size=-worst,
        answer=solver.answer.replace(q=reward, error_bound=np.float64(np.inf)),
        work=solver.work.replace(values=lax.fori_loop(0, guessed, guess, solver.work.values)),
    )


def _iterate(inputs: SolverInputs, solver: SolverState) -> SolverState:
    mdp, iterations = inputs.mdp, solver.iterations + 1
    work, change, size, flow = passes.improve(
        mdp, solver.answer.q, solver.work, iterations % 2 == 1
    )
    horizon = 1 / (1 - mdp.discount.astype(jnp.float64))
    aim = inputs.goal.aim(size) / 2 / solver.strictness
    floor = jnp.maximum(unit_roundoff(solver.answer.q), 2.0**-49 * horizon) * jnp.maximum(
        size, solver.least_size
    )
    enough = jnp.maximum(aim, floor) / horizon
    goes_on = (change > enough) & _may_go_on(inputs, iterations)
    return solver.replace(
        stage=jnp.where(goes_on, _ITERATE, _PROVE),
        iterations=iterations,
        distance=change * horizon,
        work=lax.cond(
            goes_on, lambda x: passes.evaluate(x, flow > 0, enough / 2), lambda x: x, work
        ),
    )


def _prove(inputs: SolverInputs, solver: SolverState) -> SolverState:
    goal, answer = (
        inputs.goal,
        prove(inputs.mdp, inputs.roundings, solver.work.values, solver.answer),
    )
    bound = answer.error_bound
    worth_more = (bound > goal.aim(answer.values)) & (solver.distance > _NEGLIGIBLE * bound)
    goes_on = worth_more & (solver.strictness < _STRICTER ** (_MOST_PROOFS - 1))
    gave_up = worth_more & (solver.iterations >= _PATIENCE)
    return solver.replace(
        stage=jnp.where(goes_on & _may_go_on(inputs, solver.iterations), _PREPARE, FINISHED),
        converged=goal.accepts(bound, answer.values, answer.reward_size) & ~gave_up,
        answer=answer,
    )
