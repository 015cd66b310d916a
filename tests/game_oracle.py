"""Games for the tests, and their players' scores by methods that share no code with the library."""

from dataclasses import asdict, dataclass, replace

import numpy as np
from oracles import Model

import jaxrl_tabular as jt


@dataclass
class GameModel:
    """A game in float64, with the arguments of `Game`."""

    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    legal: list
    start: np.ndarray
    discount: float
    time_limit: int | None = None

    @classmethod
    def random(cls, seed, counts=(2, 3), outcomes=2, ending=0.1, time_limit=6, states=5):
        """With illegal actions, whose rows hold NaN, and padding. Probabilities are 1/8ths."""
        rng, shape = np.random.default_rng(seed), (states, *counts, outcomes)
        legal = [rng.random((states, count)) < 0.7 for count in counts]
        reward = rng.normal(size=(len(counts), *shape)).astype(np.float32).astype(float)
        for player, own in enumerate(legal):
            own[np.arange(states), rng.integers(own.shape[1], size=states)] = True
            np.moveaxis(reward, (1, 2 + player), (0, 1))[~own] = np.nan
        return cls(
            next_state=rng.integers(states, size=shape),
            probability=rng.multinomial(8, np.ones(outcomes) / outcomes, shape[:-1]) / 8,
            reward=reward,
            terminated=rng.random(shape) < ending,
            legal=legal,
            start=rng.multinomial(4, np.ones(states) / states) / 4,
            discount=0.75,
            time_limit=time_limit,
        )

    @classmethod
    def repeated(cls, payoffs, memory, discount=0.75, time_limit=None):
        counts = payoffs.shape[1:]
        histories = list(np.ndindex(counts * memory))
        next_state = np.zeros((len(histories), *counts, 1), int)
        for state, history in enumerate(histories):
            for actions in np.ndindex(counts):
                next_state[state, *actions] = histories.index((history + actions)[len(counts) :])
        return cls(
            next_state=next_state,
            probability=np.ones(next_state.shape),
            reward=np.repeat(payoffs[:, None, ..., None], len(histories), axis=1),
            terminated=np.zeros(next_state.shape, bool),
            legal=[np.ones((len(histories), count), bool) for count in counts],
            start=np.full(len(histories), 1 / len(histories)),
            discount=discount,
            time_limit=time_limit,
        )

    def game(self):
        return jt.Game(**asdict(self))

    def greedy_policy(self, player, table):
        """From a table as results show it, which may have another player's actions too."""
        legal = self.legal[player]
        table = np.where(legal, np.asarray(table)[..., : legal.shape[1]], -np.inf)
        best = table == table.max(-1, keepdims=True)
        return best / best.sum(-1, keepdims=True)

    def faced_by(self, player, policies):
        """Outcome k of a pair leads to state k, and the one after those ends the episode."""
        states, count = self.legal[player].shape
        probability, mean = np.zeros((states, count, states + 1)), np.zeros((states, count, 1))
        for place in np.ndindex(self.probability.shape):
            state, *actions, _ = place
            others = [x[state, actions[i]] for i, x in enumerate(policies) if i != player]
            chance = np.prod(others) * self.probability[place]
            if chance > 0 and self.legal[player][state, actions[player]]:
                reached = states if self.terminated[place] else self.next_state[place]
                probability[state, actions[player], reached] += chance
                mean[state, actions[player]] += chance * self.reward[player][place]
        outcomes = np.broadcast_to(np.arange(states + 1), probability.shape)
        return Model(
            next_state=outcomes % states,
            probability=probability,
            reward=np.broadcast_to(mean, probability.shape),
            terminated=outcomes == states,
            legal=self.legal[player],
            start=self.start,
            discount=self.discount,
            time_limit=self.time_limit,
        )

    def scores(self, policies):
        """[2, N]: each one's value, and what its best response would add."""
        models = [self.faced_by(player, policies) for player in range(len(policies))]
        own = np.array([x.start @ x.values_of(y) for x, y in zip(models, policies, strict=True)])
        return np.array([own, [x.start @ x.optimal_values() for x in models] - own])

    def gains(self, policies):
        """Likewise for the reward per step, which is the limit of (1 - discount) times a value."""
        return 1e-8 * replace(self, discount=1 - 1e-8).scores(policies)

    def scores_within(self, horizon, policies):
        """Likewise over a horizon, where a policy may have a table for each step."""
        found = []
        for player, legal in enumerate(self.legal):
            own = best = np.zeros(len(legal))
            for step in reversed(range(horizon)):
                now = [x[step] if x.ndim == 3 else x for x in policies]
                model = self.faced_by(player, now)
                own = (now[player] * np.where(legal, model.q_of(own), 0)).sum(axis=1)
                best = model.q_of(best).max(axis=1)
            found.append([self.start @ own, self.start @ (best - own)])
        return np.transpose(found)
