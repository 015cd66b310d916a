"""The arrays that hold what the steps leave for the way back, and how a row is packed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxrl_tabular.compiler import hints
from jaxrl_tabular.compiler.arrays import FEW
from jaxrl_tabular.core.numerics import lookup, stored
from jaxrl_tabular.engines.graph import Block, Cond, Equation, Node, Scan, While, blocks_of
from jaxrl_tabular.engines.reverse.plan import TapePlan

_USUAL_TURNS = 8  # Of a `while` in a step. Where it takes more, fewer steps are taped at a time.
_MOST_TURNS = 2**14  # In one step, unless the step has a larger array to loop over
_LARGEST_STACK = 2**24  # Bytes, for the turns of one step
_WORD = np.dtype(np.uint32)


def _word_type(node: Node) -> np.dtype:
    dtype = node.type.dtype
    return _WORD if dtype in (np.bool_, np.float32, np.int32) else dtype


@dataclass(eq=False)
class Track:
    """One array of the tape. It has a row for each turn of the nearest loop, or each step."""

    nodes: list[Node]  # One large value; or small ones, in which booleans take a bit each
    is_in_step: bool = False  # Whether all runs are at the same row

    @property
    def _flags(self) -> list[Node]:
        return [x for x in self.nodes if x.type.dtype == bool]

    @property
    def _numbers(self) -> list[Node]:
        return [x for x in self.nodes if x.type.dtype != bool]

    @property
    def _is_packed(self) -> bool:
        return 0 < self.nodes[0].size <= FEW

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        if not self._is_packed:
            return self.nodes[0].type
        words = sum(x.size for x in self._numbers) + (1 if self._flags else 0)
        return jax.ShapeDtypeStruct((words,), _word_type(self.nodes[0]))

    def has_room_for(self, node: Node) -> bool:
        wider = Track([*self.nodes, node])
        fits = wider.row.size <= FEW and sum(x.size for x in wider._flags) <= 8 * _WORD.itemsize
        return fits and _word_type(node) == self.row.dtype

    def _hinted(self, index: Array) -> Array:
        return hints.alike(index) if self.is_in_step else index

    def written(self, array: Array, index: Array, values: Mapping[Node, Any]) -> Array:
        if not self._is_packed:
            return stored(array, values[self.nodes[0]], index)
        words = [_cast(lax.reshape(values[x], (x.size,)), array.dtype) for x in self._numbers]
        if self._flags:
            flags = lax.concatenate([lax.reshape(values[x], (x.size,)) for x in self._flags], 0)
            bits = lax.select(flags, _bits(len(flags)), np.zeros(len(flags), _WORD))
            words.append(lax.reshape(lax.reduce_or(bits, (0,)), (1,)))
        return stored(array, lax.concatenate(words, 0), self._hinted(index))

    def read(self, array: Array, index: Array) -> dict[Node, Array]:
        row = lookup(array, self._hinted(index))
        if not self._is_packed:
            return {self.nodes[0]: row}
        values = {x: _cast(part, x.type.dtype) for x, part in _parts(row, self._numbers)}
        if count := sum(x.size for x in self._flags):
            values.update(_parts(row[-1:] & _bits(count) != 0, self._flags))
        return values


def _bits(count: int) -> np.ndarray:
    return np.left_shift(1, np.arange(count)).astype(_WORD)


def _cast(x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def _parts(row: Array, nodes: Sequence[Node]) -> Iterator[tuple[Node, Array]]:
    start = 0
    for node in nodes:
        yield node, lax.reshape(lax.slice(row, (start,), (start + node.size,)), node.type.shape)
        start += node.size


def _packed(nodes: Sequence[Node], is_in_step: bool) -> list[Track]:
    tracks: list[Track] = []
    for node in nodes:
        if track := next((x for x in tracks if x.has_room_for(node)), None):
            track.nodes.append(node)
        else:
            tracks.append(Track([node], is_in_step))
    return tracks


class Layout:
    """Which tracks there are, and how long.

    Attributes:
        rows: The tracks of small values, for the step and for each loop's body.
        alone: The track of each large value.
        loops: The `while` loops. Each counts its turns, which number its body's rows.
    """

    def __init__(self, plan: TapePlan, is_in_step: bool, total: int) -> None:
        self._plan, self._total = plan, total
        self.rows: dict[Block, list[Track]] = {}
        self.alone: dict[Node, Track] = {}
        self._lay_out(plan.graph.step, is_in_step, is_branch=False)
        parts = self._parts_in(plan.graph.step)
        self.tracks = [x for x in parts if isinstance(x, Track)]
        self.loops = [x for x in parts if isinstance(x, While)]

    def _lay_out(self, block: Block, is_in_step: bool, is_branch: bool) -> None:
        residuals = self._plan.residuals[block]
        self.rows[block] = [] if is_branch else _packed(residuals.small, is_in_step)
        self.alone.update((x, Track([x])) for x in residuals.large)
        for equation in self._plan.active_in(block):
            for inner in blocks_of(equation):
                stays_in_step = is_in_step and isinstance(equation, Scan)
                self._lay_out(inner, stays_in_step, is_branch=isinstance(equation, Cond))

    def _tracks_of(self, block: Block) -> list[Track]:
        return [*self.rows[block], *(self.alone[x] for x in self._plan.residuals[block].large)]

    def _parts_in(self, block: Block) -> list[Track | While]:
        inner = (x for equation in block.equations for x in self.changed_by(equation))
        return [*self._tracks_of(block), *inner]

    def changed_by(self, equation: Equation) -> list[Track | While]:
        """The tracks and the counts of turns."""
        if not self._plan.is_active(equation):
            return []
        inner = [x for block in blocks_of(equation) for x in self._parts_in(block)]
        return [equation, *inner] if isinstance(equation, While) else inner

    def usual_bytes(self, block: Block) -> int:
        """Of one pass through the block."""
        total = sum(x.row.size * x.row.dtype.itemsize for x in self._tracks_of(block))
        for equation in self._plan.active_in(block):
            turns = _USUAL_TURNS if isinstance(equation, While) else 1
            turns = equation.length if isinstance(equation, Scan) else turns
            total += turns * sum(map(self.usual_bytes, blocks_of(equation)))
        return total

    def lengths(self, steps: int) -> dict[Track | While, int]:
        """The rows of each track, and the turns that each loop has room for."""
        graph, lengths = self._plan.graph, dict[Track | While, int]()
        most_turns = max(_MOST_TURNS, *(x.size for x in graph.step.inputs))
        # A loop within another may catch up on every step of the run, as after a long episode.
        most_nested = max(most_turns, self._total)

        def measure(block: Block, rows: int, most: int) -> None:
            lengths.update(dict.fromkeys(self._tracks_of(block), rows))
            for equation in self._plan.active_in(block):
                turns = rows * equation.length if isinstance(equation, Scan) else rows
                if isinstance(equation, While):
                    affordable = math.ceil(_LARGEST_STACK / (self.usual_bytes(equation.body) + 1))
                    turns = max(_USUAL_TURNS * steps, min(most, affordable))
                    lengths[equation] = turns
                for inner in blocks_of(equation):
                    measure(inner, turns, most_nested if isinstance(equation, While) else most)

        measure(graph.step, steps, most_turns)
        return lengths

    def blank(self, steps: int) -> list[Array]:
        """An odd number of rows keeps the runs' tracks out of each other's sets in the cache."""
        lengths = self.lengths(steps)
        return [
            hints.blank((lengths[x] | 1, *x.row.shape), x.row.dtype, interleaved=x.is_in_step)
            for x in self.tracks
        ]
