"""Models for the tests, and their answers by methods that share no code with the library."""

from dataclasses import asdict, dataclass, fields
from fractions import Fraction

import numpy as np
from scipy.sparse.csgraph import shortest_path

import jaxrl_tabular as jt


def loop(discount, reward=1.0, **options):
    """One state and one action, worth reward / (1 - discount)."""
    return jt.from_outcomes([[[(1.0, 0, reward, False)]]], discount=discount, **options)


def control(learner=jt.QLearning, step_size=0.2, epsilon=0.3):
    return learner(step_size=step_size, exploration=jt.EpsilonGreedy(epsilon=epsilon))


class PlainQ(jt.Learner):
    """Q-learning as a user would write it, with one table for a memory."""

    step_size: float = 0.1
    exploration: jt.Exploration = jt.EpsilonGreedy()

    def init(self, task, key):
        return task.q_table()

    def act(self, memory, observation, key):
        return self.exploration.select(memory[observation.state], key)

    def update(self, memory, transition, key):
        pair = transition.state, transition.action
        target = transition.reward + transition.discount * memory[transition.next_state].max()
        return memory.at[pair].add(self.step_size * (target - memory[pair]))


@dataclass
class Model:
    """An MDP in float64."""

    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    legal: np.ndarray
    start: np.ndarray
    discount: float
    time_limit: int | None

    @classmethod
    def random(cls, seed, discount=0.9, shape=(7, 3, 3), ending=0.1, time_limit=6):
        """With illegal actions, padding and repeated next states. Probabilities are 1/45ths."""
        rng = np.random.default_rng(seed)
        states, actions, outcomes = shape
        legal = rng.random((states, actions)) < 0.7
        legal[np.arange(states), rng.integers(actions, size=states)] = True
        shares = rng.multinomial(45, rng.dirichlet(np.full(outcomes, 0.5), (states, actions)))
        return cls(
            next_state=rng.integers(states, size=shape),
            probability=shares / 45 * legal[..., None],
            reward=rng.normal(size=shape),
            terminated=rng.random(shape) < ending,
            legal=legal,
            start=rng.multinomial(3, np.ones(states) / states) / 3,
            discount=discount,
            time_limit=time_limit,
        )

    @classmethod
    def of(cls, mdp, discount):
        named = ((field.name, getattr(mdp, field.name)) for field in fields(cls))
        arrays = {name: np.array(x) for name, x in named if x is not None}
        probability = arrays["probability"].astype(float)
        arrays["probability"] = probability / np.maximum(probability.sum(-1, keepdims=True), 0.5)
        return cls(**{"time_limit": None, **arrays, "discount": discount})

    def mdp(self):
        return jt.MDP(**asdict(self))

    def uniform_policy(self):
        return self.legal / self.legal.sum(1, keepdims=True)

    def greedy_policy(self, q):
        q = np.where(self.legal, q, -np.inf)
        best = q == q.max(1, keepdims=True)
        return best / best.sum(1, keepdims=True)

    def q_of(self, values):
        returns = self.reward + self.discount * ~self.terminated * values[self.next_state]
        return np.where(self.legal, (self.probability * returns).sum(-1), -np.inf)

    def chain(self, policy):
        """The matrix of steps that go on, and the mean rewards."""
        states = len(policy)
        weight, onward = policy[..., None] * self.probability, np.zeros((states, states))
        np.add.at(
            onward, (np.arange(states)[:, None, None], self.next_state), weight * ~self.terminated
        )
        return onward, (weight * self.reward).sum((1, 2))

    def values_of(self, policy):
        onward, reward = self.chain(policy)
        return np.linalg.solve(np.eye(len(policy)) - self.discount * onward, reward)

    def total_values_of(self, policy):
        """At discount 1, where no loop has a positive reward."""
        onward, reward = self.chain(policy)
        reaches = np.isfinite(shortest_path(onward > 0))
        ends = (policy[..., None] * self.probability * self.terminated).any((1, 2))
        recurrent = (reaches <= reaches.T).all(1) & ~reaches[:, ends].any(1)
        doomed = reaches[:, recurrent & (reward != 0)].any(1)
        rest, values = ~recurrent & ~doomed, np.where(doomed, -np.inf, 0)
        values[rest] = np.linalg.solve(
            np.eye(rest.sum()) - onward[np.ix_(rest, rest)], reward[rest]
        )
        return values

    def gains_of(self, policy):
        onward, reward = self.chain(policy)
        limit = (onward + np.eye(len(policy))) / 2
        for _ in range(50):
            limit = limit @ limit
            limit /= limit.sum(1, keepdims=True)
        return limit @ reward

    def optimal_values(self, epsilon=0.0):
        """Policy iteration over the epsilon-greedy policies."""
        values = self.values_of(self.uniform_policy())
        for _ in range(50):
            greedy = self.greedy_policy(self.q_of(values))
            before, values = (
                values,
                self.values_of((1 - epsilon) * greedy + epsilon * self.uniform_policy()),
            )
            if np.abs(values - before).max() <= 1e-12 * np.abs(values).max():
                return values
        raise AssertionError("policy iteration did not settle")

    def exact_values_of(self, actions):
        """Gaussian elimination in fractions, for a random model with its true probabilities."""
        states, discount = len(actions), Fraction(str(self.discount))
        rows = [[Fraction(i == j) for j in range(states + 1)] for i in range(states)]
        for state, action in enumerate(actions):
            for k, share in enumerate(self.probability[state, action]):
                chance = Fraction(round(45 * share), 45)
                rows[state][-1] += chance * Fraction(self.reward[state, action, k])
                if not self.terminated[state, action, k]:
                    rows[state][self.next_state[state, action, k]] -= discount * chance
        for i in range(states):
            rows[i] = [x / rows[i][i] for x in rows[i]]
            for j in set(range(states)) - {i}:
                rows[j] = [x - rows[j][i] * y for x, y in zip(rows[j], rows[i], strict=True)]
        return [row[-1] for row in rows]

    def reachable(self, taken):
        """The states in which a step can begin."""
        states = set(np.flatnonzero(self.start))
        for _ in range((self.time_limit or len(taken)) - 1):
            onward = taken[..., None] & (self.probability > 0) & ~self.terminated
            states |= set(self.next_state[sorted(states)][onward[sorted(states)]])
        return np.isin(np.arange(len(taken)), sorted(states))
