"""Chooses between iteration and policy iteration, and makes the answer differentiable."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.compiling import cached_jit
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.planning.batching import any_in_batch
from jaxrl_tabular.planning.estimate import Estimate, Goal
from jaxrl_tabular.planning.gradients import FixedPoint, differentiable
from jaxrl_tabular.planning.matrix import Matrix
from jaxrl_tabular.planning.methods import gauss_seidel
from jaxrl_tabular.planning.methods.backups import Evaluating, InPlace, Method, Synchronous
from jaxrl_tabular.planning.methods.iteration import iterate
from jaxrl_tabular.planning.methods.policy_iteration import improve_policies
from jaxrl_tabular.planning.model import Model
from jaxrl_tabular.planning.outcomes import Outcomes
from jaxrl_tabular.planning.view import View

ADAPTIVE = Evaluating(backups=62, adaptive=True)


def quickest_to_compile(mdp: MDP) -> Method:
    """What compiles soonest. Under a transformation, it makes no call into Python."""
    return ADAPTIVE if not checks.is_transformed(mdp) and gauss_seidel.suits(mdp) else Synchronous()


def optimise(
    mdp: MDP,
    goal: Goal,
    method: Method | None = ADAPTIVE,
    *,
    initial: Array | None = None,
    temperature: Array | None = None,
    roundings: int = 1,
) -> Estimate:
    """The optimum, with no check of the input and no error.

    `method` iterates from the values `initial`. Policy iteration takes over at discount 1, or if
    only its tighter bound can meet the goal. Without a method it starts from the policy `initial`.
    """
    mdp = mdp.unnamed()
    inputs = mdp, goal, method, initial, temperature
    if traced := checks.is_traced(inputs):
        inputs = jax.tree.map(lambda x: lax.stop_gradient(x) if checks.is_traced(x) else x, inputs)
    estimate = (_by_best_method_traced if checks.is_traced(inputs) else _by_best_method)(
        *inputs, roundings
    )
    return _with_derivatives(mdp, temperature, estimate) if traced else estimate


def _by_best_method(
    mdp: MDP, goal: Goal, method: Method | None, initial: Any, temperature: Any, roundings: int
) -> Estimate:
    if method is None and initial is not None:
        return _by_policy_iteration(mdp, goal, initial, roundings)
    if method is None or (temperature is None and checks.is_known(mdp.discount, 1)):
        return _by_policy_iteration(mdp, goal, np.full(mdp.num_states, -1, np.int32), roundings)
    excess = mdp.matrix_excess if mdp.probability.dtype == float_type() else None
    first = None
    if isinstance(method, Evaluating) and method.adaptive and gauss_seidel.suits(mdp):
        first = gauss_seidel.solve(mdp, goal, initial, roundings)
    if first is None:
        first = _by_iteration(mdp, goal, method, initial, temperature, excess, roundings)
    if temperature is not None:
        return first

    def retry() -> Estimate:
        return _better(first, _by_policy_iteration(mdp, goal, first.policy, roundings), needed)

    traced = checks.is_traced(first)
    converged, count = (x if traced else np.asarray(x) for x in (first.converged, first.iterations))
    needed = ~converged & (count < goal.max_iterations)
    if traced:
        return lax.cond(any_in_batch(needed), retry, lambda: first)
    return retry() if needed else first


_by_best_method_traced = jax.jit(_by_best_method)


@cached_jit
def _better(first: Estimate, second: Estimate, needed: Array) -> Estimate:
    kept = ~needed | (second.error_bound > first.error_bound)
    return jax.tree.map(lambda a, b: jnp.where(kept, a, b), first, second)


def _fixed(model: Any) -> Any:
    """XLA regroups sums of constants, which would undo the compensated arithmetic."""
    return lax.optimization_barrier(model)


def _masked(available: Array, estimate: Estimate) -> Estimate:
    return estimate.replace(q=jnp.where(available, estimate.q, -jnp.inf))


@cached_jit
def _by_iteration(
    mdp: MDP,
    goal: Goal,
    method: Method,
    initial: Any,
    temperature: Any,
    excess: Any,
    roundings: int,
) -> Estimate:
    mdp = _fixed(mdp)
    model: Model
    if isinstance(method, InPlace):
        model, available = Outcomes.of(mdp, roundings), mdp.available
    elif excess is None:
        available = (model := View.of(mdp, roundings)).available.T
    else:
        available = (model := Matrix.of(mdp, roundings, excess)).legal.T
    initial = jnp.zeros(mdp.num_states, float_type()) if initial is None else initial
    estimate = iterate(model, goal, method, initial, temperature)
    return _masked(available, estimate)


@cached_jit
def _by_policy_iteration(mdp: MDP, goal: Goal, policy: Any, roundings: int) -> Estimate:
    model = Outcomes.of(_fixed(mdp), roundings)
    return _masked(mdp.available, improve_policies(model, goal, policy))


@jax.jit
def _with_derivatives(mdp: MDP, temperature: Any, estimate: Estimate) -> Estimate:
    known = FixedPoint(
        values=estimate.values,
        q=estimate.q,
        policy=jax.nn.one_hot(estimate.policy, mdp.num_actions, dtype=estimate.q.dtype),
        constant=estimate.endless,
        valid=estimate.converged,
    )
    values, q = differentiable(mdp, temperature, known)
    return estimate.replace(values=values, q=q)
