"""Eligibility traces, at a cost per step that does not grow with the table.

Following Wiering and Schmidhuber (1998), the errors are summed once for all entries, and a true
estimate is `stored + trace * errors`. The entries with a trace are brought up to date only when the
traces have decayed by a fixed factor, beyond which that difference of sums would lose digits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct, static
from jaxrl_tabular.learners.parts.estimates import Estimates, read, write
from jaxrl_tabular.learners.parts.exploration import best_value
from jaxrl_tabular.learners.parts.tabular import (
    Changes,
    Memory,
    OffPolicy,
    OnPolicy,
    Prediction,
    TableLearner,
)
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.task import Task

_LEAST_DECAY = 1 / 64


class Traces(Struct):
    weights: Array  # Like the table: each trace, step size included, divided by `decay`
    decay: Array  # Since the table was last brought up to date
    errors: Array  # Since then, each times the `decay` of its step
    traced: Array  # uint32, the entries with a weight
    count: Array
    least_step: Array  # A trace is dropped once it is lost in the rounding of this.


@jax.custom_jvp
def _brought_up_to_date(estimates: Estimates, traces: Traces, size: Any, due: Array) -> Any:
    negligible = unit_roundoff(traces.decay) * traces.least_step

    def settle(carry: Any) -> Any:
        estimates, weights, listed, position, kept = carry
        entry = listed[position]
        weight = read(weights, entry)
        estimates = estimates.shifted(entry, weight * traces.errors, size)
        weight *= traces.decay
        stays = weight > negligible
        weights = write(weights, entry, jnp.where(stays, weight, 0))
        return (
            estimates,
            weights,
            listed.at[kept].set(entry, mode="clip"),
            position + 1,
            kept + stays,
        )

    end, zero = jnp.where(due, traces.count, 0), jnp.uint32(0)
    estimates, weights, listed, _, kept = lax.while_loop(
        lambda carry: carry[3] < end, settle, (estimates, traces.weights, traces.traced, zero, zero)
    )
    count = jnp.where(due, kept, traces.count)
    return estimates, _restarted(traces, due).replace(weights=weights, traced=listed, count=count)


def _restarted(traces: Traces, due: Array) -> Traces:
    return traces.replace(
        decay=jnp.where(due, 1, traces.decay), errors=jnp.where(due, 0, traces.errors)
    )


@_brought_up_to_date.defjvp
def _differentiate_all_entries(primals: Any, tangents: Any) -> Any:
    """A trace of 0 is not listed, but it has a derivative where lambda or the step size is 0."""
    due = primals[3]

    def whole_table(estimates: Estimates, traces: Traces) -> Any:
        values = estimates.values + traces.weights * jnp.where(due, traces.errors, 0)
        weights = traces.weights * jnp.where(due, traces.decay, 1)
        return estimates.replace(values=values), _restarted(traces, due).replace(weights=weights)

    return _brought_up_to_date(*primals), jax.jvp(whole_table, primals[:2], tangents[:2])[1]


class WithTraces(TableLearner):
    trace_decay: Any = 0.9
    replacing: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["trace_decay"] = checks.fraction("trace_decay (lambda)", self.trace_decay)
        vars(self)["replacing"] = checks.flag("replacing", self.replacing)

    def first_extra(self, task: Task, table: Array) -> Traces:
        one = jnp.ones((), table.dtype)
        return Traces(
            weights=jnp.zeros_like(table),
            decay=one,
            errors=0 * one,
            traced=jnp.zeros(table.size + 1, jnp.uint32),
            count=jnp.uint32(0),
            least_step=one,
        )

    def estimate(self, memory: Memory, *index: Array) -> Array:
        return memory.estimates.values[index] + memory.extra.weights[index] * memory.extra.errors

    def carried(self, memory: Memory, transition: Transition, decay: Array) -> Array:
        """`decay`, less what the action just taken cuts from the earlier traces."""
        return decay

    def importance(self, memory: Memory, transition: Transition) -> Array | None:
        """What multiplies all traces, the newest too."""
        return memory.ratio(transition)

    def _changes(self, memory: Memory, transition: Transition, key: Array) -> Changes:
        return Changes(everything=True)

    def learn(self, memory: Memory, transition: Transition, key: Array) -> Memory:
        entry, traces = self.entry(transition), memory.extra
        target = self.one_step_target(memory, transition)
        pending = read(traces.weights, entry) * traces.errors
        estimates, size = memory.estimates.counted(entry, self.step_size, memory.clock)
        error = estimates.error(target, read(estimates.values, entry) + pending, size)

        decay, ratio = (
            self.carried(memory, transition, traces.decay),
            self.importance(memory, transition),
        )
        due = (
            decay < _LEAST_DECAY
            if ratio is None
            else (decay < _LEAST_DECAY) | (decay > 1 / _LEAST_DECAY)
        )
        estimates, traces = _brought_up_to_date(estimates, traces.replace(decay=decay), size, due)
        old, added = read(traces.weights, entry), size / traces.decay
        new = jnp.where((added == 0) & (old > 0), old, added) if self.replacing else old + added
        fading = jnp.where(transition.done, 0, transition.discount * self.trace_decay)
        if ratio is not None:
            fading, error = fading * ratio, error * ratio
        return memory.replace(
            estimates=estimates.shifted(entry, (old - new) * traces.errors, size),
            extra=Traces(
                weights=write(traces.weights, entry, new),
                decay=traces.decay * fading,
                errors=traces.errors + traces.decay * error,
                traced=traces.traced.at[traces.count].set(entry, mode="clip"),
                count=traces.count + ((old == 0) & (new > 0)),
                least_step=jnp.minimum(traces.least_step, size),
            ),
        )


class TDLambda(WithTraces, Prediction):
    """TD(lambda) (Sutton, 1988), where lambda is `trace_decay`.

    trace *= discount * lambda;  trace(s) += step_size, or = step_size if `replacing`
    trace *= the action's importance ratio, if there is a `behaviour`
    V += trace * (r + discount * V(s') - V(s))
    """


class SarsaLambda(WithTraces, OnPolicy):
    """SARSA with traces on pairs, as in `TDLambda`."""


class QLambda(WithTraces, OffPolicy):
    """Watkins's Q(lambda): Q-learning with traces, which an action that is not greedy clears."""

    def carried(self, memory: Memory, transition: Transition, decay: Array) -> Array:
        q = self.estimate(memory, transition.state)
        return jnp.where(q[transition.action] == best_value(q), decay, 0)
