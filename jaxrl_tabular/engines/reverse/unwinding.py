"""The transposed linear program of a step, which reads the tape."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_tabular.engines.graph import Apply, Block, Cond, Node, Scan, While, value_of
from jaxrl_tabular.engines.reverse.cotangents import Cotangents
from jaxrl_tabular.engines.reverse.plan import TapePlan
from jaxrl_tabular.engines.reverse.tape import Layout, Track


class Unwinder:
    """One pass back through a block, whose values are in row `index` of the tape."""

    def __init__(
        self,
        plan: TapePlan,
        layout: Layout,
        values: Mapping[Node, Any],
        tape: Mapping[Track, Array],
        index: Array,
        is_wide: bool,
    ) -> None:
        self._plan, self._layout, self._tape, self._index = plan, layout, tape, index
        self._values, self._is_wide = dict(values), is_wide
        self._cotangents = Cotangents(plan.linear, self._values, is_wide)

    def run(
        self, block: Block, given: Sequence[Node], cotangents: Sequence[Array], wanted: list[Node]
    ) -> list[Array]:
        """From the cotangents of the `given` nodes to those of the `wanted` ones."""
        self._restore(block)
        for node, cotangent in zip(given, cotangents, strict=True):
            self._cotangents.add(node, cotangent)
        for equation in reversed(self._plan.active_in(block)):
            if isinstance(equation, Apply):
                self._cotangents.transpose(equation)
            elif isinstance(equation, Cond):
                self._cond(equation)
            elif isinstance(equation, While):
                self._while(equation)
            else:
                self._scan(equation)
        return self._take(wanted)

    def _restore(self, block: Block) -> None:
        residuals = self._plan.residuals[block]
        for track in [*self._layout.rows[block], *(self._layout.alone[x] for x in residuals.large)]:
            self._values.update(track.read(self._tape[track], self._index))
        for equation in residuals.recomputed:
            results = equation(*(value_of(x, self._values) for x in equation.inputs))
            self._values.update(zip(equation.outputs, results, strict=True))

    def _inner(self, index: Array) -> "Unwinder":
        return Unwinder(self._plan, self._layout, self._values, self._tape, index, self._is_wide)

    def _active(self, nodes: Sequence[Node], *others: Sequence[Node]) -> list[list[Node]]:
        """The active nodes, and those of each other list that stand in their places."""
        numbers = [i for i, node in enumerate(nodes) if node in self._plan.active]
        return [[each[i] for i in numbers] for each in (nodes, *others)]

    def _take(self, nodes: Sequence[Node]) -> list[Array]:
        return [*map(self._cotangents.take, nodes)]

    def _add(self, nodes: Sequence[Node], cotangents: Sequence[Array]) -> None:
        for node, cotangent in zip(nodes, cotangents, strict=True):
            self._cotangents.add(node, cotangent)

    def _cond(self, cond: Cond) -> None:
        outer, outputs = self._plan.outer_tangents(cond), self._active(cond.outputs)[0]
        totals = {x: self._cotangents.take(x) for x in outer if self._cotangents.has_table(x)}

        def take(branch: Block, cotangents: list[Array]) -> list[Array]:
            given = [*self._active(cond.outputs, branch.outputs)[1], *totals]
            return self._inner(self._index).run(branch, given, cotangents, outer)

        branches = [functools.partial(take, branch) for branch in cond.branches]
        index, cotangents = value_of(cond.index, self._values), self._take(outputs)
        self._add(outer, lax.switch(index, branches, [*cotangents, *totals.values()]))

    def _while(self, loop: While) -> None:
        body, outer = loop.body, self._plan.outer_tangents(loop)
        old, new, initial, last = self._active(
            body.inputs, body.outputs, loop.initial, loop.outputs
        )

        def turn(carry: Any) -> Any:
            index = carry[0] - 1
            return index, self._inner(index).run(body, [*new, *outer], carry[1], [*old, *outer])

        before, first = self._values[loop.before], self._take([*last, *outer])
        _, found = lax.while_loop(lambda x: x[0] > before, turn, (self._values[loop.after], first))
        self._add([*initial, *outer], found)

    def _scan(self, scan: Scan) -> None:
        body, outer, count = scan.body, self._plan.outer_tangents(scan), len(scan.initial)
        old, new, initial, last = self._active(
            body.inputs[:count], body.outputs, scan.initial, scan.outputs
        )
        rows, sliced = self._active(body.inputs[count:], scan.sliced)
        stacks, stacked = self._active(scan.outputs[count:], body.outputs[count:])

        def turn(carry: list[Array], given: Any) -> Any:
            inner = self._inner(self._index * np.uint32(scan.length) + given[0])
            found = inner.run(
                body, [*new, *outer, *stacked], [*carry, *given[1]], [*old, *outer, *rows]
            )
            return found[: len(carry)], found[len(carry) :]

        given = jnp.arange(scan.length, dtype=jnp.uint32), self._take(stacks)
        found, of_rows = lax.scan(
            turn, self._take([*last, *outer]), given, reverse=not scan.reverse
        )
        self._add([*initial, *outer, *sliced], [*found, *of_rows])
