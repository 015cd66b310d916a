"""Prediction of V as `features @ weights`, by semi-gradient, gradient and emphatic TD.

In the docstrings x and x' are the features of a transition's two states, rho is its importance
ratio, and delta is r + discount * w.x' - w.x. The trace is z = rho * (discount * lambda * z + x).
"""

from abc import abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.numerics import float_type, lookup, pairwise_sum
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.learners.parts.clock import Clock
from jaxrl_tabular.learners.parts.estimates import Estimates
from jaxrl_tabular.learners.parts.likelihood import log_of_policy
from jaxrl_tabular.learners.parts.schedules import counts_used, scheduled
from jaxrl_tabular.learners.protocol import Learner
from jaxrl_tabular.model.alias import Categorical
from jaxrl_tabular.model.behaviour import acting, require_coverage
from jaxrl_tabular.model.policies import checked_features, checked_policy
from jaxrl_tabular.model.sampler import Observation, Transition
from jaxrl_tabular.model.targets import LinearValues, Target
from jaxrl_tabular.model.task import Task


class LinearMemory(Struct):
    estimates: Estimates
    clock: Clock
    behaviour: Categorical
    ratios: Array | None
    trace: Array | None  # [d], already decayed for the next step
    extra: Any  # The second weights, or the follow-on trace

    @property
    def weights(self) -> Array:
        return self.estimates.values


class _Step(Struct):
    """All that an update rule needs of a transition."""

    here: Array
    ahead: Array
    discount: Array
    error: Array
    trace: Array
    size: Any


class LinearLearner(Learner):
    """`features` is [S, d], and `initial` the first weights.

    With no `trace_decay` it keeps no trace.
    """

    policy: Any
    features: Any
    behaviour: Any = None
    step_size: Any = 0.01
    initial: Any = 0.0
    trace_decay: Any = None

    def __post_init__(self) -> None:
        own, count = vars(self), (features := checked_features(self.features)).shape[1]
        own["features"], own["policy"] = features, checked_policy(self.policy)
        own["step_size"] = scheduled(checks.not_negative, "step_size", self.step_size)
        if "visits" in counts_used(self.step_size):
            raise ValueError('all states share the weights, so give step_size over="steps"')
        if self.behaviour is not None:
            own["behaviour"] = checked_policy(self.behaviour)
        if self.trace_decay is not None:
            own["trace_decay"] = checks.fraction("trace_decay (lambda)", self.trace_decay)
        own["initial"] = initial = checks.numeric_array("initial", self.initial).astype(
            float_type()
        )
        if initial.shape not in ((), (count,)):
            raise ValueError(f"initial must be one number or {count} weights, not {initial.shape}")
        if not checks.is_traced(initial) and not np.isfinite(initial).all():
            raise ValueError("initial must be finite")

    def check(self, task: Task) -> None:
        if len(self.features) != task.num_states:
            checked_features(self.features, task.num_states)
        require_coverage(self.policy, self.behaviour, task)

    def first_extra(self, zeros: Array) -> Any:
        return None

    def init(self, task: Task, key: Array) -> LinearMemory:
        zeros = jnp.zeros(self.features.shape[1], float_type())
        behaviour, ratios = acting(self.policy, self.behaviour, task)
        return LinearMemory(
            estimates=Estimates.of(self.initial + zeros, self.step_size, task),
            clock=Clock.start(task, self),
            behaviour=behaviour,
            ratios=ratios,
            trace=None if self.trace_decay is None else zeros,
            extra=self.first_extra(zeros),
        )

    def act(self, memory: LinearMemory, observation: Observation, key: Array) -> Array:
        return memory.behaviour.sample(key, observation.state.astype(jnp.uint32))

    def log_probabilities(self, memory: LinearMemory, observation: Observation) -> Array:
        return log_of_policy(self.policy if self.behaviour is None else self.behaviour, observation)

    @property
    def _lambda(self) -> Any:
        return 0 if self.trace_decay is None else self.trace_decay

    def emphasised(self, extra: Any, here: Array, onward: Array) -> tuple[Array, Any]:
        """What joins the trace, and the new `extra`. `onward` is rho times the discount, or 0."""
        return here, extra

    @abstractmethod
    def change(self, extra: Any, step: _Step) -> tuple[Array, Any]:
        """That of the weights, and the new `extra`."""

    def update(self, memory: LinearMemory, transition: Transition, key: Array) -> LinearMemory:
        here, ahead = (lookup(self.features, x) for x in (transition.state, transition.next_state))
        ratios, discount = memory.ratios, transition.discount
        ratio = 1 if ratios is None else lookup(ratios, transition.state, transition.action)
        onward, size = jnp.where(transition.done, 0, discount), memory.clock.read(self.step_size)
        joining, extra = self.emphasised(memory.extra, here, ratio * onward)
        trace = ratio * (joining if memory.trace is None else memory.trace + joining)
        error = transition.reward + pairwise_sum(memory.weights * (discount * ahead - here))
        step = _Step(here=here, ahead=ahead, discount=discount, error=error, trace=trace, size=size)
        change, extra = self.change(extra, step)
        return memory.replace(
            estimates=memory.estimates.shifted(None, change, size),
            clock=memory.clock.tick(transition),
            trace=None if memory.trace is None else onward * self.trace_decay * trace,
            extra=extra,
        )

    def values_of(self, weights: Array) -> Array:
        return pairwise_sum(self.features.T * weights[:, None])

    def table(self, memory: LinearMemory) -> Array:
        return self.values_of(memory.weights)

    def target(self) -> Target:
        return LinearValues(policy=self.policy, behaviour=self.behaviour, features=self.features)


class LinearTD(LinearLearner):
    """Semi-gradient TD(lambda) (Sutton, 1988), which can diverge off-policy.

    w += step_size * delta * z
    """

    def change(self, extra: Any, step: _Step) -> tuple[Array, Any]:
        return step.size * step.error * step.trace, extra


class EmphaticTD(LinearTD):
    """Emphatic TD(lambda) (Sutton, Mahmood and White, 2016), with an interest of 1 in every state.

    F = 1 + discount * (the last step's rho * F), and (lambda + (1 - lambda) * F) * x joins the
    trace.
    """

    def first_extra(self, zeros: Array) -> Array:
        return zeros[0]

    def emphasised(self, extra: Array, here: Array, onward: Array) -> tuple[Array, Array]:
        return (1 + (1 - self._lambda) * extra) * here, onward * (1 + extra)


class _GradientTD(LinearLearner):
    """Second weights h learn the expected delta, with a step `step_ratio` times as large."""

    step_ratio: Any = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["step_ratio"] = checks.not_negative("step_ratio", self.step_ratio)

    def first_extra(self, zeros: Array) -> Array:
        return zeros

    @abstractmethod
    def direction(self, sampled: Array, expected: Array) -> Array:
        """From delta * z and (h.x) * x."""

    def second_direction(self, second: Array, error: Array) -> Array:
        return error

    def change(self, extra: Array, step: _Step) -> tuple[Array, Array]:
        sampled, expected = step.error * step.trace, pairwise_sum(extra * step.here) * step.here
        correction = step.discount * (1 - self._lambda) * pairwise_sum(extra * step.trace)
        second = self.second_direction(extra, sampled - expected)
        change = step.size * (self.direction(sampled, expected) - correction * step.ahead)
        return change, extra + step.size * self.step_ratio * second


class GTD2(_GradientTD):
    """GTD2 (Sutton et al., 2009), with Maei's (2011) traces.

    w += step_size * ((h.x) * x - discount * (1 - lambda) * (h.z) * x')
    h += step_size * step_ratio * (delta * z - (h.x) * x)
    """

    def direction(self, sampled: Array, expected: Array) -> Array:
        return expected


class TDC(_GradientTD):
    """TD with gradient correction (Sutton et al., 2009). Its h learns as that of `GTD2` does.

    w += step_size * (delta * z - discount * (1 - lambda) * (h.z) * x')
    """

    def direction(self, sampled: Array, expected: Array) -> Array:
        return sampled


class TDRC(TDC):
    """TD with regularised corrections (Ghiassian et al., 2020): `TDC`, but for

    h += step_size * step_ratio * (delta * z - (h.x) * x - regularisation * h)
    """

    regularisation: Any = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["regularisation"] = checks.not_negative("regularisation", self.regularisation)

    def second_direction(self, second: Array, error: Array) -> Array:
        return error - self.regularisation * second
