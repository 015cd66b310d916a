"""Every planner's answer in 80-digit decimals, by methods that share no code with the library."""

import decimal
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

DIGITS = decimal.Context(prec=80, traps=[decimal.InvalidOperation, decimal.DivisionByZero])
ZERO, ONE, LOST = Decimal(0), Decimal(1), Decimal("-inf")
FAINT = Decimal("1e-45")  # A leak that makes every chain end, and changes no digit that is compared


def decimals(numbers):
    return np.vectorize(lambda x: x if isinstance(x, Decimal) else Decimal(float(x)), [object])(
        np.asarray(numbers)
    )


def mean(weights, numbers):
    """Over the last axis. What has no weight does not count, even if it is -inf."""
    return (weights * np.where(weights > 0, numbers, ZERO)).sum(-1)


def solved(matrix, b):
    rows = np.column_stack([matrix, b])
    for i in range(len(rows)):
        pivot = i + np.argmax(abs(rows[i:, i]))
        rows[[i, pivot]] = rows[[pivot, i]]
        rows[i] /= rows[i, i]
        for j in set(range(len(rows))) - {i}:
            rows[j] -= rows[j, i] * rows[i]
    return rows[:, -1]


def soft_maxima(q, temperature):
    """And the policy, which is 0 where every action is worth -inf."""
    top = q.max(1)
    shift = np.where(top > LOST, top, ZERO)[:, None]
    gaps = np.maximum((q - shift) / temperature, Decimal(-10_000))
    weights = np.where(q > LOST, np.exp(gaps), ZERO)
    totals = np.where(top > LOST, weights.sum(1), ONE)
    return top + temperature * np.array([x.ln() for x in totals]), weights / totals[:, None]


def worst_in_l1(radius, probability, returns):
    order = sorted(np.flatnonzero(probability > 0), key=returns.__getitem__)
    chosen, left = probability.copy(), radius / 2
    for outcome in order[:0:-1]:
        moved = min(left, chosen[outcome])
        chosen[outcome], chosen[order[0]], left = (
            chosen[outcome] - moved,
            chosen[order[0]] + moved,
            left - moved,
        )
    return chosen


def best_tail(level, probability, returns):
    chosen, left = probability.copy(), level
    for outcome in sorted(range(len(returns)), key=returns.__getitem__, reverse=True):
        chosen[outcome] = min(left, probability[outcome])
        left -= chosen[outcome]
    return chosen / level


@dataclass
class Exact:
    P: np.ndarray  # [S, A, S]: the chance of going on in each state
    R: np.ndarray  # [S, A] means, and -inf where the action is not available
    sizes: np.ndarray  # [S, A]: the mean magnitudes of the rewards
    start: np.ndarray
    discount: Decimal
    outcomes: tuple = ()  # The four [S, A, K] columns

    @classmethod
    def of(cls, next_state, probability, reward, terminated, start, discount):
        reward, start = decimals(reward), decimals(start)
        probability = decimals(probability)
        probability /= probability.sum(-1, keepdims=True)
        states, actions, _ = next_state.shape
        P = np.full((states, actions, states), ZERO)
        place = np.arange(states)[:, None, None], np.arange(actions)[:, None], next_state
        np.add.at(P, place, np.where(terminated, ZERO, probability))
        R = mean(probability, reward)
        sizes = np.where(R > LOST, mean(probability, abs(reward)), ZERO)
        outcomes = next_state, probability, reward, terminated
        return cls(P, R, sizes, start / start.sum(), decimals(discount)[()], outcomes)

    def against(self, choose, values):
        """The model in which `choose(probability, returns)` has reweighted each available pair."""
        next_state, probability, reward, terminated = self.outcomes
        onward = np.where(terminated | (self.discount == 0), ZERO, values[next_state])
        returns, chosen = reward + self.discount * onward, probability.copy()
        for pair in zip(*np.nonzero(self.R > LOST), strict=True):
            chosen[pair] = choose(probability[pair], returns[pair])
        return Exact.of(next_state, chosen, reward, terminated, self.start, self.discount)

    def worst(self, choose, weights=None):
        """The model that nature settles on, if the policy always makes its best reply."""
        values = np.where((self.R == LOST).all(1), LOST, ZERO)
        for _ in values:
            q = self.against(choose, values).q(values)
            values = np.where(
                (q.max(1) if weights is None else mean(weights, q)) > LOST, ZERO, LOST
            )
        for _ in range(100):
            model, before = self.against(choose, values), values[values > LOST]
            values = model.optimum()[0] if weights is None else model.values(weights)
            if (abs(values[values > LOST] - before) <= Decimal("1e-38") * (1 + abs(before))).all():
                return self.against(choose, values)
        raise AssertionError("nature did not settle")

    def q(self, values):
        return self.R + mean(self.discount * self.P, np.broadcast_to(values, self.P.shape))

    def weights(self, policy):
        policy = np.asarray(policy)
        if policy.ndim == 1:
            return decimals(np.eye(self.R.shape[1])[policy])
        weights = decimals(policy)
        totals = weights.sum(1, keepdims=True)
        return weights / np.where(totals > 0, totals, ONE)

    def lost(self, weights=None):
        """[S]: under the policy, or else under every policy."""
        lost = (self.R == LOST).all(1)
        for _ in lost:
            risky = self.q(np.where(lost, LOST, ZERO)) == LOST
            lost = lost | (risky.all(1) if weights is None else (risky & (weights > 0)).any(1))
        return lost

    def matrix(self, weights):
        weights = np.where(self.lost(weights)[:, None], ZERO, weights)
        chain = (weights[..., None] * self.P).sum(1)
        return decimals(np.eye(len(chain))) * (1 + FAINT) - self.discount * chain

    def values(self, weights, paid=None):
        """`paid` is by state. By default it is the policy's mean reward."""
        lost = self.lost(weights)
        paid = mean(weights, self.R) if paid is None else paid
        return np.where(lost, LOST, solved(self.matrix(weights), np.where(lost, ZERO, paid)))

    def scales(self, weights):
        return self.values(weights, mean(weights, self.sizes))

    def optimum(self, temperature=None):
        """The values and policy, by policy iteration from a uniform choice of safe actions."""
        lost = self.lost()
        weights = self.weights(self.q(np.where(lost, LOST, ZERO)) > LOST)
        values = np.where(lost, LOST, self.values(weights))
        for _ in range(100):
            q = self.q(values)
            if temperature is None:
                weights, best = self.weights(q.argmax(1)), q.max(1)
            else:
                best, weights = soft_maxima(q, temperature)
            behind = np.where(lost, ZERO, best)[:, None] - np.where(q > LOST, q, ZERO)
            paid = mean(weights, self.R + behind)
            before, values = values, np.where(lost, LOST, self.values(weights, paid))
            change = abs(values[~lost] - before[~lost])
            if (change <= Decimal("1e-38") * (1 + abs(values[~lost]))).all():
                return values, weights
        raise AssertionError("policy iteration did not settle")

    def visits(self, weights):
        return solved(self.matrix(weights).T, self.start)

    def constrained(self, cost, limit, frugal):
        """The best start value within one limit, which the `frugal` weights meet.

        A policy on either side of the limit is replaced by the best at the price where they tie.
        """

        def totals(weights):
            visits = self.visits(weights)
            return mean(visits * (visits > FAINT), mean(weights, self.R)), visits @ mean(
                weights, cost
            )

        over, under = totals(self.optimum()[1]), totals(frugal)
        while over[1] > limit:
            price = (over[0] - under[0]) / (over[1] - under[1])
            value, spent = totals(replace(self, R=self.R - price * cost).optimum()[1])
            tied = under[0] - price * under[1]
            if value - price * spent <= tied + Decimal("1e-36") * (1 + abs(tied)):
                return tied + price * limit
            over, under = ((value, spent), under) if spent > limit else (over, (value, spent))
        return over[0]

    def stationary(self, weights):
        """An episode that ends starts again."""
        ending = 1 - self.P.sum(-1)
        ending = np.where(ending > FAINT, ending, ZERO)
        restarting = replace(self, P=self.P + ending[..., None] * self.start, discount=ONE)
        visits = restarting.visits(weights)
        return visits / visits.sum()

    def gains(self, weights=None):
        """[S]: the best, or the policy's, as the limit of (1 - discount) V."""
        patient = replace(self, discount=1 - Decimal("1e-25"))
        values = patient.optimum()[0] if weights is None else patient.values(weights)
        return values * Decimal("1e-25")

    def bias(self, weights=None):
        """Likewise, as differences from the first feasible state."""
        values = self.gains(weights) * Decimal("1e25")
        return values - values[(values > LOST).argmax()]


def induction(steps, final, temperature=None, policies=None):
    """[H + 1, S] values and scales, and [H, S, A] Q and weights."""
    values, scales, qs, policy = [final], [np.where(final > LOST, abs(final), ZERO)], [], []
    for number, step in reversed([*enumerate(steps)]):
        q = step.q(values[0])
        if policies is not None:
            weights = step.weights(policies[number])
            now = np.where((step.R == LOST).all(1), LOST, mean(weights, q))
        elif temperature is not None:
            now, weights = soft_maxima(q, temperature)
        else:
            now, weights = q.max(1), step.weights(q.argmax(1))
        scale = mean(weights, step.sizes + step.discount * step.P @ scales[0])
        scale = np.where(now > LOST, np.maximum(scale, abs(now)), ZERO)
        values, scales, qs, policy = [now, *values], [scale, *scales], [q, *qs], [weights, *policy]
    return tuple(map(np.array, (values, scales, qs, policy)))


def visits_by_step(steps, policies):
    """[H, S, A], or None if the policy can reach a state in which every action pays -inf."""
    now, found = steps[0].start, []
    for step, policy in zip(steps, policies, strict=True):
        if ((now > 0) & (step.R == LOST).all(1)).any():
            return None
        found.append(now[:, None] * step.weights(policy))
        now = step.discount * (found[-1][..., None] * step.P).sum((0, 1))
    return np.array(found)
