"""Numbers that change as a run goes on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core import checks, elementary
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.core.structs import Struct, static

_COUNTS = "steps", "episodes", "visits"


class Schedule(Struct, ABC):
    """Goes from `start` toward `end` with n, the number of earlier steps, episodes or visits."""

    start: Any = 1.0
    end: Any = 0.0
    over: str = static(default="steps")

    def __post_init__(self) -> None:
        if self.over not in _COUNTS:
            raise ValueError(f"over must be one of {', '.join(_COUNTS)}, not {self.over!r}")
        for name in ("start", "end"):
            vars(self)[name] = checks.not_negative(name, getattr(self, name))

    @abstractmethod
    def remaining(self, n: Array) -> Array:
        """The share of the way that is left, from 1 down to 0."""

    def __call__(self, n: Any) -> Array:
        return self.end + (self.start - self.end) * self.remaining(jnp.asarray(n, float_type()))


class Constant(Schedule):
    """`start` throughout. As a step size it gets a schedule's compensated arithmetic."""

    def remaining(self, n: Array) -> Array:
        return jnp.ones_like(n)


class Linear(Schedule):
    """A straight line that reaches `end` at n = `duration`, and stays there."""

    duration: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["duration"] = checks.positive("duration", self.duration)

    def remaining(self, n: Array) -> Array:
        return jnp.maximum(1 - n / self.duration, 0)


class Exponential(Schedule):
    """end + (start - end) * 2^(-n / half_life)."""

    half_life: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["half_life"] = checks.positive("half_life", self.half_life)

    def remaining(self, n: Array) -> Array:
        return elementary.exp(n / self.half_life * -math.log(2))


class Harmonic(Schedule):
    """end + (start - end) / (1 + n / scale). By default 1, 1/2, 1/3, ...: the sample average."""

    scale: Any = 1.0
    over: str = static(default="visits")

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["scale"] = checks.positive("scale", self.scale)

    def remaining(self, n: Array) -> Array:
        return self.scale / (self.scale + n)


class Polynomial(Harmonic):
    """end + (start - end) / (1 + n / scale)^power."""

    power: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["power"] = checks.not_negative("power", self.power)

    def remaining(self, n: Array) -> Array:
        return elementary.exp(self.power * elementary.log(super().remaining(n)))


def is_schedule(value: Any) -> bool:
    return isinstance(value, Schedule)


def counts_used(*settings: Any) -> set[str]:
    """What the schedules anywhere in these pytrees run over."""
    return {x.over for x in jax.tree.leaves(settings, is_leaf=is_schedule) if is_schedule(x)}


def scheduled(check: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """Check a number, or both ends of its schedule."""
    if callable(value) and not is_schedule(value):
        raise TypeError(
            f"{name} must be a number or a schedule such as Linear(start=1, end=0.1, "
            f"duration=1000), not {value!r:.60}"
        )
    if not is_schedule(value):
        return check(name, value)
    check(f"the start of {name}", value.start)
    check(f"the end of {name}", value.end)
    return value
