"""From users' arguments to what an engine is asked: a goal, a rule and a request."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_tabular.contract.goal import AIM, Goal
from jaxrl_tabular.contract.request import MAX_ITERATIONS, Method, Request
from jaxrl_tabular.contract.rule import Choice, Rule
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type

_LEFT_BY_ITERATION = 1e-6  # Of a state's scale. The rest of the aim is for rounding.
_NO_STATES = np.zeros(1, np.int32)


def goal_of(
    tolerance: Any = None,
    max_iterations: Any = MAX_ITERATIONS,
    relative: float = _LEFT_BY_ITERATION,
) -> Goal:
    limit = checks.whole_number("max_iterations", max_iterations, least=1, most=2**31 - 1)
    number, info = float_type().type, np.finfo(float_type())
    if tolerance is None:
        return Goal(tolerance=number(0), aim=number(AIM), relative=number(relative), limit=limit)
    # Zero would mean no tolerance, so a tiny one must not round to it.
    tolerance = checks.positive("tolerance", tolerance)
    xp = checks.namespace_for(tolerance)
    tolerance = xp.asarray(xp.clip(tolerance, float(info.tiny), float(info.max)), info.dtype)
    return Goal(tolerance=tolerance, aim=number(0), relative=number(relative), limit=limit)


def rule_of(
    *, policy: Any = None, per_step: bool = False, temperature: Any = None, epsilon: Any = None
) -> Rule:
    """From a checked policy, a temperature, or a chance above 0 of exploring; or else greedy."""
    number = float_type().type
    rule = Rule(
        choice=Choice.GREEDY,
        per_step=per_step,
        actions=_NO_STATES,
        probabilities=np.zeros(1, number),
        temperature=number(0),
        epsilon=number(0),
    )
    if policy is not None and policy.dtype == np.int32:
        rule.choice, rule.actions = Choice.ACTIONS, policy
    elif policy is not None:
        rule.choice, rule.probabilities = Choice.PROBABILITIES, policy
    elif temperature is not None:
        temperature = checks.positive("temperature", temperature)
        rule.choice, rule.temperature = Choice.SOFT, _one(temperature)
    elif epsilon is not None:
        rule.choice, rule.epsilon = Choice.EXPLORING, _one(epsilon)
    return rule


def _one(value: Any) -> Any:
    return jnp.asarray(value, float_type()) if checks.is_traced(value) else float_type().type(value)


def request_of(
    method: Method = Method.ADAPTIVE,
    *,
    sweeps: int = 0,
    values: Any = None,
    policy: Any = None,
    order: Any = None,
    keeps_advantage: bool = False,
) -> Request:
    return Request(
        method=method,
        sweeps=sweeps,
        has_values=values is not None,
        values=np.zeros(1, float_type()) if values is None else values,
        has_policy=policy is not None,
        policy=_NO_STATES if policy is None else policy,
        order=_NO_STATES if order is None else order,
        keeps_advantage=keeps_advantage,
    )
