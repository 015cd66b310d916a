"""Which of a function's inputs each of its results depends on, and in what way."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jaxrl_tabular.core.jaxprs import OWN_DERIVATIVE, STEPWISE, called

RANDOM, LEARNED = "random", "learned"  # The labels of a key, and of what a learner has learned


@dataclass(frozen=True)
class Sources:
    """The labels of the inputs that an array depends on."""

    every: frozenset[Hashable] = frozenset()
    smooth: frozenset[Hashable] = frozenset()  # By a path that a derivative can take
    drawn: frozenset[Hashable] = frozenset()  # By way of a random choice that nothing learned sways

    @classmethod
    def of(cls, label: Hashable) -> Self:
        return cls(every=frozenset([label]), smooth=frozenset([label]))

    def __or__(self, other: "Sources") -> "Sources":
        return Sources(
            self.every | other.every, self.smooth | other.smooth, self.drawn | other.drawn
        )

    def stepwise(self) -> "Sources":
        """After a comparison, or a rounding."""
        is_draw = RANDOM in self.every and LEARNED not in self.every
        return Sources(every=self.every, drawn=self.drawn | self.smooth if is_draw else self.drawn)


def union(sources: Iterable[Sources]) -> Sources:
    return functools.reduce(operator.or_, sources, Sources())


def fixed_point(step: Callable[[list[Sources]], Any], carry: list[Sources]) -> list[Sources]:
    """What a loop's carry depends on, after any number of steps."""
    while (wider := [*map(operator.or_, carry, step(carry))]) != carry:
        carry = wider
    return carry


def flow(function: Callable[..., Any], *example: Any) -> Callable[..., list[Sources]]:
    """From a list of sources for each argument's leaves, to those of the result's leaves."""
    with jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(lambda *arguments: function(*arguments))(*example)
    return lambda *arguments: _through(jaxpr, [x for leaves in arguments for x in leaves])


def _through(jaxpr: Any, inputs: list[Sources]) -> list[Sources]:
    known = dict(zip(getattr(jaxpr, "jaxpr", jaxpr).invars, inputs, strict=True))

    def read(atoms: Any) -> list[Sources]:
        return [Sources() if isinstance(x, Literal) else known.get(x, Sources()) for x in atoms]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=True))
    return read(getattr(jaxpr, "jaxpr", jaxpr).outvars)


def _results(equation: JaxprEqn, inputs: list[Sources]) -> list[Sources]:
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        cases = zip(*(_through(x, inputs[1:]) for x in params["branches"]), strict=True)
        return [inputs[0] | union(case) for case in cases]
    if name == "while":
        return _through_while(inputs, **params)
    if name == "scan":
        return _through_scan(equation, inputs)
    if name not in OWN_DERIVATIVE and (inner := called(equation)) is not None:
        return _through(inner, inputs)
    merged = union(inputs)
    return [
        merged if _is_float(x) and name not in STEPWISE else merged.stepwise()
        for x in equation.outvars
    ]


def _is_float(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.inexact)


def _through_while(
    inputs: list[Sources], cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Sources]:
    fixed = cond_nconsts + body_nconsts

    def step(carry: list[Sources]) -> list[Sources]:
        (goes_on,) = _through(cond_jaxpr, inputs[:cond_nconsts] + carry)
        return [goes_on | x for x in _through(body_jaxpr, inputs[cond_nconsts:fixed] + carry)]

    return fixed_point(step, inputs[fixed:])


def _through_scan(equation: JaxprEqn, inputs: list[Sources]) -> list[Sources]:
    def unstacked(outer: Any, inner: Any) -> int:
        return sum(1 for x, aval in zip(outer, inner, strict=True) if x.aval.ndim == aval.ndim)

    body = equation.params["jaxpr"]
    carried = unstacked(equation.outvars, body.out_avals)
    fixed = unstacked(equation.invars, body.in_avals) - carried

    def step(carry: list[Sources]) -> list[Sources]:
        return _through(body, inputs[:fixed] + carry + inputs[fixed + carried :])

    carry = fixed_point(step, inputs[fixed : fixed + carried])
    return carry + step(carry)[carried:]
