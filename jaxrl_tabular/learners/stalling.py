"""Whether runs need the second table of `Estimates`, in which small updates add up.

A run's bits do not depend on having it, so True is always safe. The answer reaches a learner's
`init` as `Task.may_stall`.
"""

import functools
from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.learners.averaging import PolyakAveraging
from jaxrl_tabular.learners.differential_q import DifferentialQLearning
from jaxrl_tabular.learners.linear import LinearLearner
from jaxrl_tabular.learners.parts.estimates import least_plain_step
from jaxrl_tabular.learners.parts.schedules import is_schedule
from jaxrl_tabular.learners.parts.tabular import TableLearner
from jaxrl_tabular.learners.players import Players
from jaxrl_tabular.learners.policy_gradient import ActorCritic, Reinforce
from jaxrl_tabular.learners.protocol import Learner


def may_stall(learner: Learner | Players, discount: Any) -> bool:
    """False only if the numbers are known, and a run will find them safe however it rounds."""
    match learner:
        case Players():
            return any(may_stall(one, discount) for one in learner.learners)
        case PolyakAveraging():
            return may_stall(learner.inner, discount)
        case DifferentialQLearning():
            step_size, discount = learner.step_size, 1
        case TableLearner() | LinearLearner():
            step_size = learner.step_size
        case ActorCritic() | Reinforce():
            step_size = learner.critic_step_size
        case _:
            return True
    if is_schedule(step_size) or checks.is_traced(step_size, discount):
        return True
    return float(step_size) < _least_safe_step(float(discount), float_type())


@functools.lru_cache(maxsize=256)
def _least_safe_step(discount: float, _: np.dtype) -> float:
    """A sweep asks at every point. The answer depends on the precision too."""
    return 1.001 * float(least_plain_step(discount, np))
