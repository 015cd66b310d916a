"""The tables of a state that a step only reads, such as a given policy's in a learner's memory.

A loop that carries one has a copy for each run. Beside the loop, `vmap` keeps it once for all.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax

from jaxrl_tabular.core import checks
from jaxrl_tabular.engines.scan import Step

_SMALLEST_TABLE = 64  # Elements


@functools.cache
def traced_once(step: Step) -> Any:
    return jax.jit(step, inline=True)


def constant_leaves(step: Step, fixed: Any, state: Any) -> tuple[bool, ...]:
    """A flag for each leaf of the state."""
    if checks.is_eager():  # The step may then branch on its numbers, and cannot be traced.
        return (False,) * len(jax.tree.leaves(state))
    jaxpr = traced_once(step).trace(fixed, state).jaxpr.jaxpr
    pairs = zip(jaxpr.invars[-len(jaxpr.outvars) :], jaxpr.outvars, strict=True)
    return tuple(old is new and old.aval.size >= _SMALLEST_TABLE for old, new in pairs)


@dataclass(frozen=True)
class WithConstants:
    """A step that takes its constants with what is fixed. The state has None in their place."""

    step: Step
    structure: Any
    constant: tuple[bool, ...]

    def __call__(self, given: Any, state: Any) -> Any:
        return self.parted(traced_once(self.step)(given[0], self.joined(given[1], state)))[1]

    def parted(self, state: Any) -> tuple[list[Any], Any]:
        pairs = list(zip(jax.tree.leaves(state), self.constant, strict=True))
        rest = self.structure.unflatten(None if flag else x for x, flag in pairs)
        return [x for x, flag in pairs if flag], rest

    def joined(self, constants: list[Any], rest: Any) -> Any:
        sources = iter(jax.tree.leaves(rest)), iter(constants)
        return self.structure.unflatten(next(sources[flag]) for flag in self.constant)


def hoisted(step: Step, fixed: Any, state: Any) -> tuple[WithConstants, Any, Any]:
    """The same loop: its step, what is fixed, and its state."""
    new = WithConstants(step, jax.tree.structure(state), constant_leaves(step, fixed, state))
    constants, rest = new.parted(state)
    return new, (fixed, constants), rest
