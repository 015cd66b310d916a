"""Goes back over a run one segment at a time, each of which is taped again from a saved state.

The saved states and the tape take about equal room, which grows as the root of the steps.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxrl_tabular.core import machine
from jaxrl_tabular.engines.graph import Graph, Node, zeros
from jaxrl_tabular.engines.operations import Arrays, Flags, chosen
from jaxrl_tabular.engines.reverse.plan import Plan
from jaxrl_tabular.engines.reverse.recording import Recorder, Tape
from jaxrl_tabular.engines.reverse.tape import Layout
from jaxrl_tabular.engines.reverse.unwinding import Unwinder

Repeat = Callable[..., Any]  # Of a step, what is fixed, the state, a count, and any blank arrays
_SHORT_TAPE = 2**15  # Bytes. One run's tape may be this long, however small its state is.
_FILLING = 0.75  # Of a loop's room on the tape, which the next steps are expected to take


class _Recording(NamedTuple):
    tracks: Arrays
    turns: Arrays  # Of each `while`
    state: Arrays
    steps: Array
    paused: Array | None


class _Unwinding(NamedTuple):
    cotangents: Arrays  # Of the state, and then of what is fixed
    steps: Array  # Those left on the tape
    paused: Array | None


class _Retreat(NamedTuple):
    cotangents: Arrays
    end: Array  # The steps that are left
    window: Array  # How many of them to tape next


@custom_vmap
def _largest_in_batch(x: Array) -> Array:
    """The lanes take the same steps. No result depends on how those are divided."""
    return x


@_largest_in_batch.def_vmap
def _(size: int, batched: Any, x: Array) -> tuple[Array, bool]:
    return _largest_in_batch(x.max(axis=0, initial=0)), False


class Reversal:
    """Reverse mode for the loop whose step, with tangents, is `jaxpr`.

    Args:
        jaxpr: From what is fixed and the state, to the state.
        is_tangent: For each input.
        varied: For each tangent, whether its cotangent is wanted.
        seeded: For each tangent of the state, whether it has a cotangent at the end.
        pauses: Whether the state's last leaf stops a run.
    """

    def __init__(
        self, jaxpr: Any, is_tangent: Flags, varied: Flags, seeded: Flags, pauses: bool
    ) -> None:
        graph = Graph(jaxpr)
        tangents, step = chosen(graph.inputs, is_tangent), graph.step
        self._primals = [x for x in graph.inputs if x not in tangents]
        self._varied = chosen(tangents, varied)
        self._seeded = chosen([x for x in step.inputs if x in tangents], seeded)
        self._pauses, watched = pauses, step.inputs[-1:] if pauses else []
        self._plan = plan = Plan(graph, self._varied, self._seeded, watched)
        self._layout = Layout(plan)
        self._fixed = [x for x in graph.fixed if x not in tangents]
        self._state = [x for x in step.inputs if x in plan.live]
        self._adjoints = [x for x in (*step.inputs, *graph.fixed) if x in plan.active]
        self._next = dict(zip(step.inputs, step.outputs, strict=True))

    def pulled(
        self, repeat: Repeat, primals: Arrays, cotangents: Arrays, count: Array, longest: int
    ) -> Arrays:
        """It is NaN if one step's `while` takes more turns than the tape has room for."""
        values = dict(zip(self._primals, primals, strict=True))
        totals = dict(zip(self._seeded, cotangents, strict=True))
        last = [totals[x] if x in totals else zeros(x) for x in self._adjoints]
        if last:
            fixed, state = ([values[x] for x in nodes] for nodes in (self._fixed, self._state))
            segments = _Segments(self, repeat, fixed, self._length(state, longest))
            first = segments.gone_back(state, last, jnp.asarray(count, jnp.int32), longest)
            totals.update(zip(self._adjoints, first, strict=True))
        return [totals[x] if x in self._plan.active else zeros(x) for x in self._varied]

    def _length(self, state: Arrays, longest: int) -> int:
        """The steps of a segment."""
        each = self._layout.usual_bytes(self._plan.graph.step) + 1
        balanced = math.isqrt(longest * machine.size_in_bytes(state) // each)
        segments = max(round(longest / max(balanced, _SHORT_TAPE // each, 1)), 1)
        return max(-(-longest // segments), 1)

    def record(self, given: tuple[Arrays, Array], now: _Recording) -> _Recording:
        (fixed, count), layout = given, self._layout
        values: dict[Node, Any] = dict(
            zip([*self._fixed, *self._state], [*fixed, *now.state], strict=True)
        )
        tape: Tape = dict(
            zip([*layout.tracks, *layout.loops], [*now.tracks, *now.turns], strict=True)
        )
        recorder = Recorder(self._plan, layout, values, tape, now.steps)
        recorder.run(self._plan.graph.step)
        state = [*map(jnp.asarray, recorder.read(self._next[x] for x in self._state))]
        return _Recording(
            tracks=[tape[x] for x in layout.tracks],
            turns=[tape[x] for x in layout.loops],
            state=state,
            steps=now.steps + 1,
            paused=self.paused(state, now.steps + 1 >= count),
        )

    def paused(self, state: Arrays, is_over: Array) -> Array | None:
        return state[-1] | is_over if self._pauses else None

    def unwind(self, given: tuple[Arrays, Arrays], now: _Unwinding) -> _Unwinding:
        values = dict(zip(self._fixed, given[0], strict=True))
        tape, index = dict(zip(self._layout.tracks, given[1], strict=True)), now.steps - 1
        later = [self._next.get(x, x) for x in self._adjoints]
        unwinder = Unwinder(self._plan, self._layout, values, tape, index)
        earlier = unwinder.run(self._plan.graph.step, later, now.cotangents, self._adjoints)
        return _Unwinding(earlier, index, index == 0 if self._pauses else None)


class _Segments:
    """One run, or a batch of them, in segments of `length` steps."""

    def __init__(self, reversal: Reversal, repeat: Repeat, fixed: Arrays, length: int) -> None:
        self._reversal, self._repeat, self._fixed, self._length = reversal, repeat, fixed, length
        self._layout = reversal._layout

    def _recorded(self, state: Arrays, count: Array) -> _Recording:
        reversal, tracks, none = self._reversal, self._layout.blank(self._length), jnp.uint32(0)
        turns = [none for _ in self._layout.loops]
        first = _Recording(tracks, turns, state, none, reversal.paused(state, count == 0))
        given = self._fixed, count.astype(jnp.uint32)
        return self._repeat(reversal.record, given, first, count, len(tracks))

    def _unwound(self, recorded: _Recording, cotangents: Arrays, count: Array) -> Arrays:
        paused = None if recorded.paused is None else (recorded.steps == 0) | (count == 0)
        given, last = (self._fixed, recorded.tracks), _Unwinding(cotangents, recorded.steps, paused)
        return self._repeat(self._reversal.unwind, given, last, count).cotangents

    def _saved(self, state: Arrays, count: Array, segments: int) -> tuple[Arrays, Array]:
        """The state before each segment, and the step by which all runs have ended."""

        def has_more(carry: Any) -> Array:
            number, state, _ = carry
            remains, paused = (
                number < (count - 1) // self._length,
                self._reversal.paused(state, False),
            )
            return remains if paused is None else remains & _largest_in_batch(~paused)

        def save_next(carry: Any) -> Any:
            number, state, saved = carry
            state = self._recorded(state, jnp.int32(self._length)).state
            pairs = zip(saved, state, strict=True)
            return (
                number + 1,
                state,
                [lax.dynamic_update_index_in_dim(*x, number + 1, 0) for x in pairs],
            )

        saved = [jnp.broadcast_to(x, (segments, *x.shape)) for x in state]
        last, _, saved = lax.while_loop(has_more, save_next, (jnp.int32(0), state, saved))
        start = last * self._length
        return saved, start + jnp.minimum(count - start, self._length)

    def gone_back(self, state: Arrays, cotangents: Arrays, count: Array, longest: int) -> Arrays:
        length, segments = self._length, -(-longest // self._length)
        if segments <= 1 and not self._layout.loops:
            return self._unwound(self._recorded(state, count), cotangents, count)
        saved, end = (
            self._saved(state, count, segments)
            if segments > 1
            else ([x[None] for x in state], count)
        )

        def retreat(now: _Retreat) -> _Retreat:
            number = (now.end - 1) // length
            state = [lax.dynamic_index_in_dim(x, number, keepdims=False) for x in saved]
            if self._layout.loops:
                return self._retreat_as_far_as_fits(state, number * length, now)
            steps = now.end - number * length
            cotangents = self._unwound(self._recorded(state, steps), now.cotangents, steps)
            return _Retreat(cotangents, now.end - steps, now.window)

        last = _Retreat(cotangents, end, jnp.int32(length))
        return lax.while_loop(lambda now: now.end > 0, retreat, last).cotangents

    def _retreat_as_far_as_fits(self, state: Arrays, start: Array, now: _Retreat) -> _Retreat:
        """Steps whose loops overflow the tape are taped again, fewer at a time."""
        steps = jnp.minimum(now.window, now.end - start)
        recorded = self._recorded(self._recorded(state, now.end - steps - start).state, steps)
        room = self._layout.lengths(self._length)
        pairs = [
            *zip(recorded.turns, (np.uint32(room[x]) for x in self._layout.loops), strict=True)
        ]
        overflows = jnp.stack([turns > most for turns, most in pairs]).any()
        fullness = _largest_in_batch(jnp.stack([turns / most for turns, most in pairs]).max())
        window = jnp.clip(_FILLING * steps / fullness, 1, self._length).astype(jnp.int32)
        is_hopeless = overflows & (steps == 1)
        steps = jnp.where(_largest_in_batch(overflows) & (steps > 1), 0, steps)
        cotangents = self._unwound(recorded, now.cotangents, steps)
        return _Retreat(
            [jnp.where(is_hopeless, jnp.nan, x) for x in cotangents], now.end - steps, window
        )
