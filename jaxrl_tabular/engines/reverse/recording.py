"""The primal program of a step, which writes the tape."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.engines.graph import (
    Apply,
    Block,
    Cond,
    Equation,
    Node,
    Scan,
    While,
    value_of,
    zeros,
)
from jaxrl_tabular.engines.reverse.plan import TapePlan
from jaxrl_tabular.engines.reverse.tape import Layout, Track

Tape = dict[Track | While, Array]  # With each loop's count of turns


class Recorder:
    """One pass through a block. It adds to `values` and writes row `index` of `tape`."""

    def __init__(
        self, plan: TapePlan, layout: Layout, values: dict[Node, Any], tape: Tape, index: Array
    ) -> None:
        self._plan, self._layout, self._index = plan, layout, index
        self.values, self.tape = values, tape

    def run(self, block: Block) -> None:
        self._keep_large(block.inputs)
        for equation in block.equations:
            is_taped = self._plan.is_active(equation) and not isinstance(equation, Apply)
            if is_taped or self._live(equation.outputs):
                self._apply(equation)
                self._keep_large(equation.outputs)
        for track in self._layout.rows.get(block, ()):
            self._write(track)

    def read(self, nodes: Iterable[Node]) -> list[Any]:
        return [value_of(node, self.values) for node in nodes]

    def _keep_large(self, nodes: Sequence[Node]) -> None:
        """At once, since the step may go on to overwrite them."""
        for node in nodes:
            if track := self._layout.alone.get(node):
                self._write(track)

    def _write(self, track: Track) -> None:
        self.tape[track] = track.written(self.tape[track], self._index, self.values)

    def _live(self, nodes: Sequence[Node]) -> list[int]:
        return [i for i, node in enumerate(nodes) if node in self._plan.live]

    def _inner(self, given: Iterable[tuple[Node, Any]], tape: Any, index: Array) -> "Recorder":
        return Recorder(self._plan, self._layout, self.values | dict(given), dict(tape), index)

    def _apply(self, equation: Equation) -> None:
        if isinstance(equation, Apply):
            results = equation(*self.read(equation.inputs))
            self.values.update(zip(equation.outputs, results, strict=True))
        elif isinstance(equation, Cond):
            self._cond(equation)
        elif isinstance(equation, While):
            self._while(equation)
        else:
            self._scan(equation)

    def _cond(self, cond: Cond) -> None:
        parts, live = self._layout.changed_by(cond), self._live(cond.outputs)
        planned = filter(None, map(self._plan.residuals.get, cond.branches))
        residuals = [node for each in planned for node in each.small]

        def take(branch: Block, tracks: list[Array]) -> Any:
            inner = self._inner((), zip(parts, tracks, strict=True), self._index)
            inner.run(branch)
            kept = [inner.values[x] if x in inner.values else zeros(x) for x in residuals]
            return [*inner.tape.values()], [*inner.read(_at(branch.outputs, live)), *kept]

        branches = [functools.partial(take, branch) for branch in cond.branches]
        (index,), tracks = self.read([cond.index]), [self.tape[x] for x in parts]
        tracks, results = lax.switch(index, branches, tracks)
        self.tape.update(zip(parts, tracks, strict=True))
        self.values.update(zip([*_at(cond.outputs, live), *residuals], results, strict=True))

    def _while(self, loop: While) -> None:
        parts, live = self._layout.changed_by(loop), self._live(loop.body.inputs)
        carried = _at(loop.body.inputs, live)

        def goes_on(carry: Any) -> Any:
            inner = self._inner(zip(carried, carry[1], strict=True), (), self._index)
            inner.run(loop.test)
            return inner.read(loop.test.outputs)[0]

        def turn(carry: Any) -> Any:
            tape = dict(zip(parts, carry[0], strict=True))
            index = tape.get(loop, self._index)
            inner = self._inner(zip(carried, carry[1], strict=True), tape, index)
            inner.run(loop.body)
            if loop in tape:
                inner.tape[loop] = index + 1
            return [*inner.tape.values()], inner.read(_at(loop.body.outputs, live))

        first = [self.tape[x] for x in parts], self.read(_at(loop.initial, live))
        tracks, results = lax.while_loop(goes_on, turn, first)
        self.values[loop.before] = self.tape.get(loop)
        self.tape.update(zip(parts, tracks, strict=True))
        self.values[loop.after] = self.tape.get(loop)
        self.values.update(zip(_at(loop.outputs, live), results, strict=True))

    def _scan(self, scan: Scan) -> None:
        parts, body, count = self._layout.changed_by(scan), scan.body, len(scan.initial)
        carried, sliced = self._live(body.inputs[:count]), self._live(body.inputs[count:])
        stacked = self._live(scan.outputs[count:])
        inputs = [*_at(body.inputs, carried), *_at(body.inputs[count:], sliced)]

        def turn(carry: Any, rows: Any) -> Any:
            (tracks, state), (number, given) = carry, rows
            index = self._index * np.uint32(scan.length) + number
            values = zip(inputs, [*state, *given], strict=True)
            inner = self._inner(values, zip(parts, tracks, strict=True), index)
            inner.run(body)
            carry = [*inner.tape.values()], inner.read(_at(body.outputs, carried))
            return carry, inner.read(_at(body.outputs[count:], stacked))

        first = [self.tape[x] for x in parts], self.read(_at(scan.initial, carried))
        rows = jnp.arange(scan.length, dtype=jnp.uint32), self.read(_at(scan.sliced, sliced))
        (tracks, last), stacks = lax.scan(turn, first, rows, reverse=scan.reverse)
        self.tape.update(zip(parts, tracks, strict=True))
        outputs = [*_at(scan.outputs, carried), *_at(scan.outputs[count:], stacked)]
        self.values.update(zip(outputs, [*last, *stacks], strict=True))


def _at(nodes: Sequence[Node], numbers: Sequence[int]) -> list[Node]:
    return [nodes[i] for i in numbers]
