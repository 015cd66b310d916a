"""Finds a policy within the limits, and then improves it, one deterministic policy at a time.

A master problem mixes the policies found so far, and puts a price on each cost. The best policy at
those prices joins them. Its value there is also a bound on the optimum, by weak duality.
"""

import functools
from dataclasses import dataclass

import numpy as np

from jaxrl_tabular.contract.estimate import Status
from jaxrl_tabular.contract.goal import LENIENT, SLACK, STRICT, Goal
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.planning.constrained import master
from jaxrl_tabular.planning.constrained.master import Mixture
from jaxrl_tabular.planning.constrained.pricing import Bounded, Column, Pricing

_MOST_AIMS = 4
_ROOM = 1.25  # In errors of a cost: how far below its limit the next aim is
_NEGLIGIBLE = 10 * master.PRECISION  # Of a cost's unit
_SMOOTHING = 0.8  # The share of the best prices so far in the next ones (Wentges, 1997)


@dataclass(frozen=True)
class Found:
    status: Status
    policy: np.ndarray  # [S, A]. If the limits cannot be met, it comes nearest.
    value: float
    costs: np.ndarray
    multipliers: np.ndarray
    error_bound: float


class _Stop(Exception):
    """With the status of a search that has no policy to show."""


def constrained_optimum(pricing: Pricing, limits: np.ndarray, goal: Goal, actions: int) -> Found:
    """The `limits` are finite."""
    search = _Search(pricing, limits, goal, actions)
    try:
        return search.run()
    except _Stop as stop:
        unknown = np.full(len(limits), np.nan)
        policy = np.full((len(search.greedy), actions), np.nan)
        return Found(stop.args[0], policy, np.nan, unknown, unknown, np.inf)


class _Search:
    def __init__(self, pricing: Pricing, limits: np.ndarray, goal: Goal, actions: int) -> None:
        self.pricing, self.limits, self.goal, self.actions = pricing, limits, goal, actions
        self.columns: list[Column] = []
        self.known: dict[bytes, Column] = {}
        # The least bound on the optimum so far; the prices that gave it; and their best policy
        self.centre = np.append(1, np.zeros(len(limits)))
        self.greedy, self.ceiling = pricing.best(self.centre)

    def run(self) -> Found:
        """It aims below each limit by as much as rounding could add to that cost."""
        if self.ceiling == -np.inf:
            raise _Stop(Status.REACHES_DEAD_END)
        first, limits, aims = self._column(self.greedy), self.limits, self.limits
        mixture = Mixture(np.ones(1), first.totals, first.sizes, self.centre)
        mixture = self._nearest(mixture, aims)
        has_room = self._is_within(mixture, aims)
        if not has_room:
            costs = self.pricing.costs(policy := self._policy(mixture))
            if not self._may_be_within(mixture, costs):
                return Found(Status.OVER_THE_LIMITS, policy, np.nan, costs.value, aims, np.inf)
            aims = np.maximum(aims, mixture.totals[1:])
        for _ in range(_MOST_AIMS):
            mixture = self._best(mixture, aims)
            costs = self.pricing.costs(policy := self._policy(mixture))
            errors = np.where(mixture.sizes[1:] > 0, costs.error, 0)  # Never paid is exactly 0.
            if (costs.value + errors <= limits).all() or not has_room:
                break
            unforeseen = np.maximum(costs.value - aims, 0)
            aims = np.minimum(aims, limits - _ROOM * (errors + unforeseen))
            if not self._is_within(self._nearest(mixture, aims), aims):
                break
        return self._reported(mixture, policy, costs)

    def _reported(self, mixture: Mixture, policy: np.ndarray, costs: Bounded) -> Found:
        value, multipliers = self.pricing.value(policy), 0 - mixture.prices[1:] / mixture.prices[0]
        excess = np.maximum(costs.value + costs.error - self.limits, 0)
        bound = SLACK * max(self.ceiling - value.value, value.error + multipliers @ excess)
        scale = max(mixture.sizes[0] + multipliers @ mixture.sizes[1:], self.pricing.least_sizes[0])
        is_exhausted = self.pricing.solves > self.goal.limit
        status = Status.OUT_OF_ITERATIONS if is_exhausted else Status.FELL_SHORT
        is_met = self.goal.is_met(bound, scale, STRICT if is_exhausted else LENIENT)
        if is_met and self._may_be_within(mixture, costs):
            status = Status.CONVERGED
        return Found(status, policy, value.value, costs.value, multipliers, bound)

    def _units(self, mixture: Mixture) -> np.ndarray:
        return master.units_of(mixture.sizes, self.limits, self.pricing.least_sizes)

    def _is_within(self, mixture: Mixture, aims: np.ndarray) -> bool:
        """To within what HiGHS overlooks."""
        room = master.PRECISION / 10 * self._units(mixture)[1:]
        return bool((mixture.totals[1:] - aims <= room).all())

    def _may_be_within(self, mixture: Mixture, costs: Bounded) -> bool:
        """Whether rounding could explain all that is above the limits."""
        room = 2 * costs.error + _NEGLIGIBLE * self._units(mixture)[1:]
        return bool((costs.value - self.limits <= room).all())

    def _nearest(self, mixture: Mixture, aims: np.ndarray) -> Mixture:
        """One that is within the aims, or else comes nearest."""
        while not self._is_within(mixture, aims):
            mixture = _solved(
                master.nearest(self.columns, aims, mixture.sizes, self.pricing.least_sizes)
            )
            if self._is_within(mixture, aims):
                break
            if self.pricing.solves > self.goal.limit:
                raise _Stop(Status.OUT_OF_ITERATIONS)
            count = len(self.columns)
            column = self._column(self.pricing.best(mixture.prices)[0])
            if len(self.columns) == count or _gain(column, mixture) <= master.PRECISION:
                break
        return mixture

    def _best(self, mixture: Mixture, aims: np.ndarray) -> Mixture:
        """Prices that a master gives swing widely, so they are first tried nearer to the best."""
        smoothing = _SMOOTHING if len(aims) > 1 else 0.0
        while True:
            mixture = _solved(
                master.best(self.columns, aims, mixture.sizes, self.pricing.least_sizes)
            )
            if self.pricing.solves > self.goal.limit:
                return mixture
            improves = functools.partial(self._improves, mixture)
            if not (smoothing and improves(smoothing)) and not improves(0.0):
                return mixture

    def _improves(self, mixture: Mixture, smoothing: float) -> bool:
        """Whether the best policy at such prices is new, and would add enough to the mixture."""
        own = mixture.prices / mixture.prices[0]
        prices = smoothing * self.centre + (1 - smoothing) * own
        policy, most = self.pricing.best(prices)
        charges = prices[1:] * self.limits
        rounding = len(prices) * np.finfo(float).eps * (abs(most) + abs(charges).sum())
        if (ceiling := most - charges.sum() + rounding) < self.ceiling:
            self.ceiling, self.centre, self.greedy = ceiling, prices, policy
        count = len(self.columns)
        gain = _gain(self._column(policy), mixture) / mixture.prices[0]
        enough = self.goal.tolerance / 4 or self.goal.relative * self._units(mixture)[0]
        return len(self.columns) > count and gain > enough

    def _column(self, policy: np.ndarray) -> Column:
        if (key := policy.tobytes()) not in self.known:
            self.known[key] = column = self.pricing.column(policy)
            if not np.isfinite(column.sizes).all():
                raise _Stop(Status.FELL_SHORT)
            self.columns.append(column)
        return self.known[key]

    def _policy(self, mixture: Mixture) -> np.ndarray:
        """The stationary one that has the mixture's occupancy. Where that is 0, it is greedy."""
        counts, states = np.zeros((len(self.greedy), self.actions)), np.arange(len(self.greedy))
        for number in np.flatnonzero(mixture.weights):
            policy = self.columns[number].policy
            counts[states, policy] += mixture.weights[number] * self.pricing.visits(policy)
        unvisited = ~counts.any(axis=1)
        counts[unvisited, self.greedy[unvisited]] = 1
        return (counts / counts.sum(axis=1, keepdims=True)).astype(float_type())


def _gain(column: Column, mixture: Mixture) -> float:
    """No mixture of all policies is better than this one by more, if the column is the best."""
    return mixture.prices @ (column.totals - mixture.totals)


def _solved(mixture: Mixture | None) -> Mixture:
    if mixture is None:
        raise _Stop(Status.FELL_SHORT)
    return mixture
