"""Models of the kinds that people bring, in float64 and in no library's own form.

`scale` multiplies a model's number of outcomes, or of states where that is all it has.
"""

from dataclasses import dataclass

import numpy as np
from problems import DISCOUNT, SEED, slippery_grid
from scipy import sparse, stats

import jaxrl_tabular as jt


@dataclass
class Problem:
    P: object  # [S * A, S], sparse or dense
    R: np.ndarray  # [S, A], -inf if the action is illegal
    discount: float | None  # None for the average reward
    terminal: tuple = ()  # States whose rows are empty

    def mdp(self):
        options = {
            "layout": "SAS",
            "discount": self.discount or 1,
            "terminal": self.terminal or None,
        }
        if sparse.issparse(self.P):
            return jt.from_sparse(self.P, self.R, **options)
        return jt.from_dense(self.P.reshape(*self.R.shape, -1), self.R, **options)


def from_lists(next_state, probability, states=None):
    """A matrix from arrays whose last axis lists the outcomes of a pair."""
    next_state, probability = np.broadcast_arrays(next_state, probability)
    offsets = np.arange(0, next_state.size + 1, next_state.shape[-1])
    shape = len(offsets) - 1, states or len(next_state)
    P = sparse.csr_array(
        (probability.ravel().astype(float), next_state.ravel().copy(), offsets), shape
    )
    P.sum_duplicates()
    P.eliminate_zeros()
    return P


def growth(scale=1, curvature=3):
    """The action is the next capital, and utility has constant relative risk aversion."""
    capital = np.linspace(1e-6, 2, count := round(500 * scale**0.5))
    consumption = capital[:, None] ** 0.65 - capital[None]
    utility = np.abs(consumption) ** (1 - curvature) / (1 - curvature)
    P = from_lists(np.arange(count)[None, :, None], (consumption > 0)[..., None])
    return Problem(P, np.where(consumption > 0, utility, -np.inf), 0.95)


def inventory(scale=1):
    """Any order, Poisson demand, lost sales, and a huge cost for overfilling."""
    stock, mean = np.arange(count := round(100 * scale ** (1 / 3)) + 1), 10
    sold = stock[:, None] - stock[None]
    after = stats.poisson.pmf(sold, mean)
    after[:, 0] = stats.poisson.sf(stock - 1, mean)
    left = after @ stock
    cost, wanted = left + 9 * (mean - stock + left), stock[:, None] + stock[None]
    level = np.minimum(wanted, count - 1)
    R = -(64 * (stock > 0)[None] + cost[level] + 1e9 * (wanted >= count))
    return Problem(after[level].reshape(-1, count), R, DISCOUNT)


def queue(scale=1):
    """Three rates of service, for the average reward."""
    length, service = np.arange(round(5000 * scale)), np.array([0.4, 0.7, 1])
    moves = np.clip(length[:, None, None] + np.array([1, -1, 0])[None, None], 0, length[-1])
    chances = np.stack([0.6 + 0 * service, service, 1 - service], -1)[None] / 1.6
    return Problem(from_lists(moves, chances), -(length[:, None] + np.array([[0.0, 4, 12]])), None)


def renewal(scale=1):
    """A machine wears or is renewed, and from its last state it can go to any."""
    wear = np.arange(count := round(100_000 * scale))
    rows = np.r_[2 * wear[:-1], 2 * wear[:-1], np.full(count, 2 * count - 2), 2 * wear + 1]
    chances = np.r_[np.full(2 * count - 2, 0.5), np.full(count, 1 / count), np.ones(count)]
    P = sparse.csr_array((chances, (rows, np.r_[wear[:-1], wear[1:], wear, 0 * wear])))
    return Problem(P, np.stack([-10 * wear / count, np.full(count, -20.0)], 1), 0.95)


def clinical(scale=1):
    """Rows of up to 300 outcomes. The last two states are survival, which pays, and death."""
    rng, states = np.random.default_rng(SEED), round(716 * scale)
    lengths = np.minimum(rng.lognormal(3, 1.2, (states - 2) * 25).astype(int) + 1, 300)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    popular = rng.dirichlet(np.ones(states - 2))
    weights = rng.exponential(size=len(rows))
    weights /= np.bincount(rows, weights)[rows]
    ending = rng.dirichlet([4, 1, 60], len(lengths))
    going = sparse.csr_array(
        (weights * ending[rows, 2], (rows, rng.choice(states - 2, len(rows), p=popular))),
        (len(lengths), states - 2),
    )
    P = sparse.vstack(
        [sparse.hstack([going, ending[:, :2]]), sparse.csr_array((50, states))], "csr"
    )
    return Problem(
        P, np.r_[ending[:, 0], np.zeros(50)].reshape(-1, 25), 1, (states - 2, states - 1)
    )


def protocol(scale=1):
    """Stages of ten states. A try moves within its stage, or on to one of the next fifty."""
    rng, states = np.random.default_rng(SEED), round(4000 * scale) * 10
    stage = (np.arange(states) // 10)[:, None, None]
    within = 10 * stage + rng.integers(10, size=(states, 3, 2))
    onward = np.minimum(10 * (stage + 1) + rng.integers(500, size=(states, 3, 1)), states - 1)
    chances = rng.dirichlet([3, 3, 1], (states, 3))
    costs = rng.integers(1, 10, (states, 3)).astype(float)
    chances[-1] = costs[-1] = 0
    return Problem(
        from_lists(np.concatenate([within, onward], -1), chances), -costs, 1, (states - 1,)
    )


def random_moves(draw, states):
    rng = np.random.default_rng(SEED)
    P = from_lists(draw(rng, (states, 4, 5)) % states, rng.dirichlet(np.ones(5), (states, 4)))
    return Problem(P, rng.random((states, 4)), DISCOUNT)


def garnet(scale=1):
    return random_moves(
        lambda rng, shape: rng.integers(shape[0], size=shape), round(100_000 * scale)
    )


def ring(scale=1):
    def near(rng, shape):
        return np.arange(shape[0])[:, None, None] + rng.integers(-200, 201, shape)

    return random_moves(near, round(100_000 * scale))


def dense(scale=1):
    rng, states = np.random.default_rng(SEED), round(1000 * scale**0.5)
    return Problem(rng.dirichlet(np.ones(states), 10 * states), rng.random((states, 10)), DISCOUNT)


def from_mdp(mdp):
    """For a model whose terminal states lead only to themselves, for nothing."""
    probability = np.asarray(mdp.probability, float)
    probability /= probability.sum(-1, keepdims=True)
    P = from_lists(np.asarray(mdp.next_state), probability)
    return Problem(P, (probability * np.asarray(mdp.reward)).sum(-1), DISCOUNT)


def grid(scale=1):
    return from_mdp(slippery_grid(round(300 * scale**0.5)))


def maze(scale=1):
    return from_mdp(slippery_grid(round(200 * scale**0.5), walls=0.2))


MODELS = {
    build.__name__: build
    for build in (
        growth,
        inventory,
        queue,
        renewal,
        clinical,
        protocol,
        garnet,
        ring,
        dense,
        grid,
        maze,
    )
}
