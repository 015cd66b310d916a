"""What column generation asks of the planners, for one model whose numbers are known."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxrl_tabular.contract.estimate import Estimate
from jaxrl_tabular.contract.goal import Goal
from jaxrl_tabular.contract.request import Request
from jaxrl_tabular.contract.rule import Rule
from jaxrl_tabular.core.numerics import float_type
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.planning.asking import request_of, rule_of
from jaxrl_tabular.planning.criteria import total_reward
from jaxrl_tabular.planning.engines import chosen
from jaxrl_tabular.planning.equations import visits

# Of a reward that is made of others: its own, those of its inputs, and two for the probabilities
_ROUNDINGS = 5


@dataclass(frozen=True)
class Column:
    """A deterministic policy, and what it earns from the start: the reward, and then each cost."""

    policy: np.ndarray
    totals: np.ndarray  # [1 + C]
    sizes: np.ndarray  # The same sums of magnitudes


class Bounded(NamedTuple):
    value: Any
    error: Any


class Pricing:
    """The model is in NumPy's arrays, so that the native engine needs no computation of JAX."""

    def __init__(self, mdp: MDP, costs: np.ndarray, goal: Goal, engine: str) -> None:
        self._mdp, self._goal, self._engine = mdp, goal, engine
        self._available = np.asarray(mdp.available)
        reward, size = _mean_reward(mdp, self._available)
        costs = np.where(self._available, costs, 0)
        self._tables = np.array([reward, *costs], float).reshape(1 + len(costs), -1)
        self._sizes = np.array([size, *abs(costs)], float).reshape(self._tables.shape)
        self._start = mdp.start / mdp.start.sum(dtype=float)
        self._guess: Any = None
        self.least_sizes = np.array([x[x > 0].min() if x.any() else 1 for x in self._sizes])
        self.engines: set[str] = set()  # Those that have solved
        self.solves = 0

    def best(self, prices: np.ndarray) -> tuple[np.ndarray, float]:
        """The policy that maximises `prices @ totals`, and a number that no policy exceeds."""
        terms = 2 * self._mdp.storage.shape[2] + len(prices)
        rounding = _ROUNDINGS * np.finfo(float_type()).epsneg + terms * np.finfo(float).epsneg
        reward = _combined(prices, self._tables) + _combined(rounding * abs(prices), self._sizes)
        found = self._planned(self._paying(reward), rule_of(), request_of(values=self._guess))
        self._guess, self.solves = found.values, self.solves + 1
        value, error = self._from_start(found)
        return found.policy, value + error

    def column(self, policy: np.ndarray) -> Column:
        counts = self.visits(policy)
        pairs = np.arange(len(policy)) * self._mdp.num_actions + policy
        totals, sizes = (
            np.einsum("cs,s->c", x.take(pairs, axis=1), counts) for x in (self._tables, self._sizes)
        )
        compact = policy.astype(np.min_scalar_type(self._mdp.num_actions))
        return Column(compact, totals, sizes)

    def visits(self, policy: np.ndarray) -> np.ndarray:
        """[S]: the discounted visits of a deterministic policy, or NaN."""
        policy = policy.astype(np.int32)
        mdp, engines = chosen(self._engine, self._mdp, rule_of(policy=policy))
        weights = action_probabilities(policy, mdp.num_actions)
        return np.asarray(visits(engines, mdp, weights, mdp.start)[0], float).clip(min=0)

    def value(self, policy: np.ndarray) -> Bounded:
        return self._from_start(self._planned(self._mdp, rule_of(policy=policy), request_of()))

    def costs(self, policy: np.ndarray) -> Bounded:
        """[C] each."""
        rule, request = rule_of(policy=policy), request_of()
        found = [
            self._from_start(self._planned(self._paying(cost), rule, request))
            for cost in self._tables[1:]
        ]
        return Bounded(*np.reshape(found, (-1, 2)).T)

    def _planned(self, mdp: MDP, rule: Rule, request: Request) -> Estimate:
        """Its bounds are true whether or not they meet the goal."""
        attempt = total_reward(mdp, rule, self._goal, request, self._engine)
        self.engines.update(attempt.engines)
        names = "values", "state_bounds", "policy"
        vars(attempt.answer).update({x: np.asarray(getattr(attempt.answer, x)) for x in names})
        return attempt.answer

    def _from_start(self, found: Estimate) -> Bounded:
        starts = self._start > 0
        chances, values = self._start[starts], found.values[starts].astype(float)
        # Those of the start's probabilities, of the sum, and of the result
        rounding = 3 * np.finfo(float_type()).epsneg + np.log2(len(starts)) * np.finfo(float).eps
        errors = found.state_bounds[starts] + rounding * np.where(values > -np.inf, abs(values), 0)
        return Bounded((chances * values).sum(), (chances * errors).sum())

    def _paying(self, reward: np.ndarray) -> MDP:
        """The model with this reward for each pair that is available."""
        largest, storage = np.finfo(float_type()).max, self._mdp.storage
        reward = reward.reshape(self._available.shape).clip(-largest, largest)
        reward = np.where(self._available, reward, -np.inf).astype(float_type())
        if isinstance(storage, Factored):
            storage = storage.replace(reward=reward)
        else:
            storage = storage.listed().with_reward(reward)
        rounded = self._mdp.rounded.copy()
        rounded[1] = 1
        return self._mdp._changed(storage=storage, rounded=rounded)


def _combined(weights: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Not by BLAS, whose threads would go on spinning while the planner needs the cores."""
    return np.einsum("c,cp->p", weights, tables)


def _mean_reward(mdp: MDP, available: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[S, A] in float64: the mean of the rewards, and that of their magnitudes."""
    if isinstance(mdp.storage, Factored):
        reward = np.where(available, mdp.storage.reward, 0).astype(float)
        return reward, abs(reward)
    lists = mdp.storage.listed()
    weights = np.where(lists.spread(available), lists.probability, 0).astype(float)
    rewards = np.where(weights > 0, lists.reward, 0)
    totals = np.where(available, lists.total(weights), 1)
    return lists.total(weights * rewards) / totals, lists.total(weights * abs(rewards)) / totals
