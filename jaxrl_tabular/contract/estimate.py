"""What an engine finds."""

import enum
from typing import Any

from jaxrl_tabular.compiler.routines import Record


class Status(enum.IntEnum):
    CONVERGED = enum.auto()
    FELL_SHORT = enum.auto()  # Another engine might not.
    OUT_OF_ITERATIONS = enum.auto()
    INVALID = enum.auto()  # Traced numbers make no model, or no policy.
    UNBOUNDED = enum.auto()  # At discount 1, the first culprit's value is +inf or has no limit.
    TERMINATES = enum.auto()  # The first culprit can, so there is no average reward.
    REACHES_DEAD_END = enum.auto()
    DISCOUNT_TOO_COARSE = enum.auto()
    OVER_THE_LIMITS = enum.auto()  # No policy meets those on its costs.


class Estimate(Record):
    """For any criterion, which leaves None what it has no use for.

    Over a horizon the arrays have an axis of steps in front. For average reward, `values` is the
    bias and `error_bound` that of the gains.
    """

    values: Any
    q: Any
    policy: Any  # Actions
    error_bound: Any
    state_bounds: Any = None
    iterations: Any = None
    method: Any = None
    culprits: Any = None  # [2] states, as the status says
    endless: Any = None  # Where the policy idles for ever or stops, or the value is -inf
    advantage: Any = None  # Q - V, from unrounded values; or the log of a soft policy
    probabilities: Any = None  # Of a soft policy over a horizon
    factors: Any = None  # Of the policy's equations, if the engine keeps them for a derivative
    gains: Any = None
    bias_error_bound: Any = None
