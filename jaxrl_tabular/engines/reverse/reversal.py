"""Tapes some steps and goes back over them. An engine takes all that as a single step.

So the tape is the kernel's own scratch, and is read while it is still in the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.compiler import hints
from jaxrl_tabular.engines.graph import Graph, Node
from jaxrl_tabular.engines.operations import Arrays, Flags, chosen
from jaxrl_tabular.engines.reverse.plan import TapePlan
from jaxrl_tabular.engines.reverse.recording import Recorder, Tape
from jaxrl_tabular.engines.reverse.tape import Layout
from jaxrl_tabular.engines.reverse.unwinding import Unwinder

MOST_NARROW_STEPS = 2**16


class Reversal:
    """Reverse mode for the loop whose step, with tangents, is `jaxpr`.

    The whole run takes at most `total` steps, in one loop or several.

    Attributes:
        primals: The inputs that are not tangents.
        varied: The tangents whose cotangents are wanted.
        seeded: The tangents of the state that have a cotangent after the last step.
        fixed, state: The primal inputs that the tape is made from.
        adjoints: The inputs that have cotangents on the way.
        pauses: Whether the state's last leaf stops a run.
        is_wide: Whether cotangents go back through a segment in float64. Within a long run, what
            a small step size adds to one would be rounded away at every step.
    """

    def __init__(
        self, jaxpr: Any, is_tangent: Flags, varied: Flags, seeded: Flags, pauses: bool, total: int
    ) -> None:
        graph = Graph(jaxpr)
        tangents, step = chosen(graph.inputs, is_tangent), graph.step
        self.primals = [x for x in graph.inputs if x not in tangents]
        self.varied = chosen(tangents, varied)
        self.seeded = chosen([x for x in step.inputs if x in tangents], seeded)
        self.pauses, watched = pauses, step.inputs[-1:] if pauses else []
        self.plan = TapePlan(graph, self.varied, self.seeded, watched)
        self.layout = Layout(self.plan, is_in_step=not pauses, total=total)
        self.fixed = [x for x in graph.fixed if x not in tangents]
        self.state = [x for x in step.inputs if x in self.plan.live]
        self.adjoints = [x for x in (*step.inputs, *graph.fixed) if x in self.plan.active]
        is_narrow = any(x.type.dtype != np.float64 for x in self.adjoints)
        self.is_wide = is_narrow and total > MOST_NARROW_STEPS

    def following(self, nodes: list[Node]) -> list[Node]:
        """What stands in the place of these inputs after a step."""
        step = self.plan.graph.step
        outputs = dict(zip(step.inputs, step.outputs, strict=True))
        return [outputs.get(x, x) for x in nodes]


class Segment(NamedTuple):
    fixed: Arrays
    steps: Array  # The same for all runs. One that pauses takes fewer.
    goes_back: Array  # Or else the state only advances.


class Progress(NamedTuple):
    state: Arrays
    cotangents: Arrays
    turns: Arrays  # Those that each `while` has taken


class _Recording(NamedTuple):
    steps: Array
    state: Arrays
    tape: Arrays


@dataclass(frozen=True)
class ThereAndBack:
    reversal: Reversal
    length: int  # The most steps

    def __call__(self, request: Segment, progress: Progress) -> Progress:
        reversal, layout = self.reversal, self.reversal.layout
        fixed = dict(zip(reversal.fixed, request.fixed, strict=True))
        taped = self._recorded(fixed, progress.state, request.steps)
        tracks, turns = taped.tape[: len(layout.tracks)], taped.tape[len(layout.tracks) :]
        tape, later = dict(zip(layout.tracks, tracks, strict=True)), reversal.following

        def step_back(carry: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
            index, adjoints, step = carry[0] - 1, reversal.adjoints, reversal.plan.graph.step
            unwinder = Unwinder(reversal.plan, layout, fixed, tape, index, reversal.is_wide)
            return index, unwinder.run(step, later(adjoints), carry[1], adjoints)

        end, given = jnp.where(request.goes_back, taped.steps, 0), progress.cotangents
        with jax.enable_x64(reversal.is_wide or jax.enable_x64.value):
            last = [x.astype(np.float64) for x in given] if reversal.is_wide else given
            _, first = self._while(lambda carry: carry[0] > 0, step_back, (end, last))
            cotangents = [new.astype(old.dtype) for new, old in zip(first, given, strict=True)]
        return Progress(taped.state, cotangents, turns)

    def _recorded(self, fixed: dict[Node, Array], state: Arrays, steps: Array) -> _Recording:
        reversal, layout = self.reversal, self.reversal.layout

        def goes_on(now: _Recording) -> Array:
            return (now.steps < steps) & ~now.state[-1] if reversal.pauses else now.steps < steps

        def step(now: _Recording) -> _Recording:
            values = fixed | dict(zip(reversal.state, now.state, strict=True))
            tape: Tape = dict(zip([*layout.tracks, *layout.loops], now.tape, strict=True))
            recorder = Recorder(reversal.plan, layout, values, tape, now.steps)
            recorder.run(reversal.plan.graph.step)
            state = recorder.read(reversal.following(reversal.state))
            return _Recording(now.steps + 1, state, [*tape.values()])

        tape = [*layout.blank(self.length), *(jnp.uint32(0) for _ in layout.loops)]
        return self._while(goes_on, step, _Recording(jnp.uint32(0), state, tape))

    def _while(self, test: Callable[[Any], Array], body: Callable[[Any], Any], first: Any) -> Any:
        if self.reversal.pauses:
            return lax.while_loop(test, body, first)
        return lax.while_loop(lambda carry: hints.alike(test(carry)), body, first)
