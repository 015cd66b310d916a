"""The rules that `until=` takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core import checks

STOPPED_AT = "stopped_at"


@dataclass(frozen=True, kw_only=True)
class StablePolicy:
    """Stops a run once no greedy action has changed for `steps` steps in a row.

    A state's greedy action is the first of its legal ones that the learner's table ranks highest.
    In a game, every player's count. A run is checked after each of its steps.
    """

    steps: int

    def __post_init__(self) -> None:
        vars(self)["steps"] = checks.whole_number("steps", self.steps, least=1, most=2**32 - 1)


Until = StablePolicy | Callable[..., Any] | None


def checked_until(until: Any) -> Until:
    if isinstance(until, type) or not (isinstance(until, StablePolicy | None) or callable(until)):
        raise TypeError(
            "until must be a rule such as StablePolicy(steps=10_000), or a function of a "
            f"Snapshot, not {until!r:.60}"
        )
    return until


def verdict(function: Callable[..., Any], snapshot: Any) -> Array:
    answer = function(snapshot)
    if not isinstance(answer, bool) and (
        getattr(answer, "dtype", None) != jnp.bool_ or answer.shape
    ):
        found = jax.typeof(answer) if hasattr(answer, "dtype") else f"{answer!r:.60}"
        raise TypeError(f"until must give one bool, which says whether to stop, not {found}")
    return jnp.asarray(answer)


def described(until: Until) -> int | str | None:
    """As a result stores it. A function's program is among the sweep's code."""
    if isinstance(until, StablePolicy):
        return until.steps
    return None if until is None else "a function"


def require_same_rule(old: int | str | None, new: int | str | None) -> None:
    """Both are `described`."""
    if old != new:
        before, now = (f"StablePolicy(steps={x})" if isinstance(x, int) else x for x in (old, new))
        raise ValueError(
            f"a run must go on with the rule that it began with, but until was {before}, "
            f"and is now {now}"
        )
