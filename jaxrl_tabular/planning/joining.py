"""Backward induction over several stretches. Each ends in the values with which the next begins."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_tabular.contract.estimate import Estimate, Status
from jaxrl_tabular.contract.goal import SLACK, Goal
from jaxrl_tabular.core import checks
from jaxrl_tabular.core.machine import aligned_empty
from jaxrl_tabular.model.stretches import Stretch
from jaxrl_tabular.planning.engines import Attempt

_BY_STEP = "q", "policy", "advantage", "probabilities"


def over_stretches(
    induct: Callable[[Stretch, Any], Attempt[Estimate]],
    stretches: list[Stretch],
    final: Any,
    goal: Goal,
) -> Attempt[Estimate]:
    """`induct` takes a stretch and its final values."""
    if len(stretches) == 1:
        return induct(stretches[0], final)
    attempts: list[Attempt[Estimate]] = []
    for stretch in reversed(stretches):
        try:
            attempt = induct(stretch, final)
        except ValueError as error:
            error.add_note(f"counting from step {stretch.first} of the list")
            raise
        if not checks.is_traced(attempt.status) and not attempt.converged:
            return attempt
        attempts, final = [attempt, *attempts], attempt.answer.values[0]
    return _joined(attempts, stretches, goal)


def _joined(
    attempts: list[Attempt[Estimate]], stretches: list[Stretch], goal: Goal
) -> Attempt[Estimate]:
    answers, statuses = [x.answer for x in attempts], [x.status for x in attempts]
    discounts = [x.model.discount for x in stretches]
    xp = checks.namespace_for(statuses, discounts)
    bound = _error_bound(xp, [x.error_bound for x in answers], discounts)
    is_short = (goal.tolerance > 0) & ~(bound <= goal.tolerance)
    status = xp.where(is_short, Status.FELL_SHORT, Status.CONVERGED)
    for own in statuses:
        status = xp.where(own == Status.CONVERGED, status, own)
    arrays = {
        name: end_to_end([getattr(x, name) for x in answers])
        for name in _BY_STEP
        if getattr(answers[0], name) is not None
    }
    values = end_to_end([*(x.values[:-1] for x in answers), answers[-1].values[-1:]])
    longest = attempts[np.argmax([x.length for x in stretches])]
    answer = Estimate(values=values, error_bound=bound, **arrays)
    return dataclasses.replace(longest, status=status, answer=answer)


def _error_bound(xp: Any, bounds: list[Any], discounts: list[Any]) -> Any:
    """A backup passes on the error of the later values, times its discount."""
    later, largest = bounds[-1], bounds[-1]
    for own, each in zip(bounds[-2::-1], discounts[-2::-1], strict=True):
        each = lax.stop_gradient(each) if checks.is_traced(each) else xp.asarray(each)
        carried = SLACK * later * xp.cumprod(each[::-1])
        later, largest = own + carried[-1], xp.maximum(largest, own + carried.max())
    return xp.asarray(xp.where(xp.isnan(largest), np.inf, largest), bounds[0].dtype)


def end_to_end(arrays: Sequence[Any]) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    if checks.is_traced(arrays):
        return jnp.concatenate(arrays)
    whole = aligned_empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    return np.concatenate(arrays, out=whole)
