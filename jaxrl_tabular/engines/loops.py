"""A repeated step as an `Operation`. Forward mode is a loop too, whose step has tangents."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.compiler.backends.cpu import Processor
from jaxrl_tabular.compiler.ir import Unsupported
from jaxrl_tabular.compiler.launch import kernel
from jaxrl_tabular.core.float64 import in_float64
from jaxrl_tabular.core.randomness import as_numbers, like
from jaxrl_tabular.engines import scan
from jaxrl_tabular.engines.constants import traced_once
from jaxrl_tabular.engines.graph import Graph
from jaxrl_tabular.engines.operations import (
    Arrays,
    Flags,
    applied,
    chosen,
    in_each_direction,
    of_chosen,
)
from jaxrl_tabular.engines.reverse.reversal import Reversal, ThereAndBack
from jaxrl_tabular.engines.reverse.segments import gone_back
from jaxrl_tabular.engines.scan import Step

MOST_DIRECTIONS = 4  # In one step. More get a lane each, and repeat the primal work.
_log = logging.getLogger("jaxrl_tabular")


class _Extended(NamedTuple):
    """What is fixed, or the state, with the tangents of its varied leaves for each direction."""

    tangents: Arrays
    primal: Any

    @property
    def paused(self) -> Array | None:
        return kernel.pause_of(self.primal)


@dataclass(frozen=True)
class _WithTangents:
    step: Step
    varied: Flags  # For the leaves of what is fixed, and then of the state
    has_directions: bool  # Whether the tangents have an axis of them

    def __call__(self, fixed: _Extended, state: _Extended) -> _Extended:
        structure: Any
        leaves, structure = jax.tree.flatten((fixed.primal, state.primal))
        carried = self.varied[len(jax.tree.leaves(fixed.primal)) :]

        def step(leaves: Arrays) -> tuple[Arrays, Any]:
            new = traced_once(self.step)(*structure.unflatten(leaves))
            return chosen(jax.tree.leaves(new), carried), new

        def push(tangents: Arrays) -> _Extended:
            function, some = of_chosen(step, leaves, self.varied), chosen(leaves, self.varied)
            return _Extended(*jax.jvp(function, [some], [tangents], has_aux=True)[1:])

        pushing = jax.vmap(push, out_axes=_Extended(0, None)) if self.has_directions else push  # type: ignore[arg-type]
        return pushing([*fixed.tangents, *state.tangents])


@dataclass(frozen=True)
class Loop:
    """Its inputs are the count, the flag `active`, and the leaves of `(fixed, state)`."""

    backend: kernel.Backend | None
    step: Step
    structure: Any
    longest: int  # A bound on the count
    total: int  # One on the steps of the whole run
    share: kernel.CpuShare

    def run(self, fixed: Any, state: Any, count: Any, active: Any, *, is_forward: bool) -> Any:
        inputs = [jnp.asarray(x) for x in (count, active, *jax.tree.leaves((fixed, state)))]
        return self.structure.children()[1].unflatten(applied(self, is_forward, inputs))

    def __call__(self, inputs: Arrays) -> Arrays:
        count, active, *leaves = inputs
        fixed, state = self.structure.unflatten(leaves)
        return jax.tree.leaves(self._repeat(active, self.step, fixed, state, count))

    def _repeat(self, active: Array, step: Step, fixed: Any, state: Any, count: Array) -> Any:
        """The step itself is known to fuse, if there is a backend. Those derived may not."""
        if self.backend is not None:
            try:
                return kernel.repeat(
                    step, fixed, state, count, self._backend_for(step), active, self.share
                )
            except Unsupported as reason:
                _log.warning(
                    "Using the scan engine for a derivative, since the fused engine does not "
                    "support %s",
                    reason,
                )
        if isinstance(step, ThereAndBack) and step.reversal.is_wide:
            return _repeat_in_float64(step, fixed, state, count, active)
        return scan.repeat(step, fixed, state, count, active)

    def _backend_for(self, step: Step) -> Any:
        """A derived step keeps fewer lanes busy enough, and those compile much sooner."""
        if not isinstance(self.backend, Processor) or not isinstance(
            step, _WithTangents | ThereAndBack
        ):
            return self.backend
        is_light = isinstance(step, _WithTangents) and not step.has_directions
        return replace(self.backend, width=max(self.backend.width // (2 if is_light else 4), 1))

    def like_outputs(self, inputs: Any) -> Any:
        return inputs[len(inputs) - self.structure.children()[1].num_leaves :]

    def reached(self, inputs: Arrays, varied: Flags) -> Flags:
        jaxpr = traced_once(self.step).trace(*self.structure.unflatten(inputs[2:])).jaxpr
        return self.like_outputs(_spread(jaxpr, varied[2:]))

    def _extended(self, inputs: Arrays, varied: Flags, tangents: Arrays, *directions: int) -> Any:
        """The step with tangents, and its arguments. A tangent that is not given starts at 0."""
        reached, leaves = self.reached(inputs, varied), inputs[2:]
        spread, given = (*varied[2 : len(varied) - len(reached)], *reached), iter(tangents)
        every = [
            next(given) if is_given else jnp.zeros((*directions, *x.shape), x.dtype)
            for x, is_given in chosen(zip(leaves, varied[2:], strict=True), spread)
        ]
        (fixed, state), count = self.structure.unflatten(leaves), len(every) - sum(reached)
        step = _WithTangents(self.step, spread, has_directions=bool(directions))
        return step, _Extended(every[:count], fixed), _Extended(every[count:], state)

    def pushed(self, inputs: Arrays, varied: Flags, tangents: Arrays) -> tuple[Arrays, Arrays]:
        def push(tangents: Arrays, *directions: int) -> tuple[Arrays, Arrays]:
            step, fixed, state = self._extended(inputs, varied, tangents, *directions)
            loop = replace(self, step=step, structure=jax.tree.structure((fixed, state)))
            last = loop.run(fixed, state, *inputs[:2], is_forward=False)
            return jax.tree.leaves(last.primal), last.tangents

        directions = len(tangents[0])
        if 1 < directions <= MOST_DIRECTIONS:
            return push(tangents, directions)
        outputs, changes = in_each_direction(push, tangents)
        return [x[0] for x in outputs], changes

    def pulled(self, inputs: Arrays, varied: Flags, seeded: Flags, cotangents: Arrays) -> Arrays:
        count, active, *leaves = inputs
        step, fixed, state = self._extended(inputs, varied, chosen(inputs, varied))
        reversal = _reversal(
            traced_once(step).trace(fixed, state).jaxpr,
            tuple(jax.tree.leaves(tuple(map(_marked, (fixed, state))))),
            tuple(chosen(varied[2:], step.varied)),
            tuple(chosen(seeded, self.like_outputs(step.varied))),
            kernel.pause_of(state) is not None,
            self.total,
        )
        repeat = functools.partial(self._repeat, active)
        return gone_back(reversal, repeat, leaves, cotangents, count, self.longest)


def _repeat_in_float64(step: Step, fixed: Any, state: Any, count: Array, active: Array) -> Any:
    """On `scan`, for a step that takes and gives narrower floats."""
    last = in_float64(
        lambda _, *x: jax.tree.map(as_numbers, scan.repeat(step, *x)), fixed, state, count, active
    )
    return jax.tree.map(lambda new, old: like(new.astype(as_numbers(old).dtype), old), last, state)


def _marked(extended: _Extended) -> list[bool]:
    """Which of its leaves are tangents."""
    return [*(True for _ in extended.tangents), *(False for _ in jax.tree.leaves(extended.primal))]


_reversal = functools.lru_cache(maxsize=64)(Reversal)


@functools.lru_cache(maxsize=256)
def _spread(jaxpr: Any, varied: Flags) -> Flags:
    """The inputs of a step that have tangents after any number of steps."""
    graph = Graph(jaxpr)
    reached = graph.reached_from(chosen(graph.inputs, varied))
    return tuple(node in reached for node in graph.inputs)
