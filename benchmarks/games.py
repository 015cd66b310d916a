"""The pricing game of Calvano et al. (2020), played to convergence, beside Numba's loops.

python benchmarks/games.py [runs] [numpy] [inlined]
"""

import sys
import time

import numba
import numpy as np
from numba_peers import inline, numpy_uniform, parallel, seeded, splitmix_uniform
from reporting import print_table

import jaxrl_tabular as jt

PRICES, DISCOUNT, STEP_SIZE, DECAY, PATIENCE, CAP = 15, 0.95, 0.15, 4e-6, 100_000, 10**7
NASH, MONOPOLY = 0.22293, 0.33749  # A firm's profits
GENERATORS = {"numpy": numpy_uniform, "inlined": splitmix_uniform}

prices = np.linspace(1.47293 - 0.045205, 1.92498 + 0.045205, PRICES)
demand = np.exp((2 - prices) / 0.25)
PROFIT = np.float32(((prices - 1) * demand)[:, None] / (demand[:, None] + demand + 1))
FIRST = np.tile(PROFIT.mean(axis=1) / np.float32(1 - DISCOUNT), (PRICES**2, 1))


def ours(runs, cap):
    """Like its peers, it gives the steps of each run, and its greedy prices."""
    game = jt.from_payoffs([PROFIT, PROFIT.T], discount=DISCOUNT)
    exploration = jt.EpsilonGreedy(epsilon=jt.Exponential(half_life=np.log(2) / DECAY))
    firm = jt.QLearning(step_size=STEP_SIZE, initial=FIRST, exploration=exploration)
    options = {"seeds": runs, "steps": cap, "until": jt.StablePolicy(steps=PATIENCE)}
    results = jt.sweep(lambda: (game, [firm, firm]), {}, tables=True, **options)
    return results["stopped_at"].values, results["q"].values.argmax(axis=-1)


def by_hand(uniform):
    """It keeps each state's greedy price, and searches a row only when that price's value falls."""

    @inline
    def choose(rng, greedy, state, epsilon):
        rng, u = uniform(rng)
        return rng, int(u / epsilon * PRICES) if u < epsilon else greedy[state]

    @inline
    def learn(q, greedy, state, price, profit, after):
        old, best = q[state, price], greedy[state]
        target = profit + np.float32(DISCOUNT) * q[after, greedy[after]]
        q[state, price] = top = old + np.float32(STEP_SIZE) * (target - old)
        if price != best:
            if top > q[state, best]:
                greedy[state] = price
        elif top < old:
            for other in range(PRICES):
                if q[state, other] > top:
                    top, greedy[state] = q[state, other], other
        return greedy[state] != best

    @parallel
    def play(runs, cap):
        lengths, greedy = np.zeros(runs), np.full((runs, 2, PRICES**2), FIRST[0].argmax())
        for run in numba.prange(runs):
            rng, q, other_q = seeded(run), FIRST.copy(), FIRST.copy()
            own, other = greedy[run, 0], greedy[run, 1]
            state, epsilon, step, changed_at = np.random.randint(PRICES**2), 1.0, 0, 0
            while step < cap and step - changed_at < PATIENCE:
                rng, a = choose(rng, own, state, epsilon)
                rng, b = choose(rng, other, state, epsilon)
                after, step = a * PRICES + b, step + 1
                first = learn(q, own, state, a, PROFIT[a, b], after)
                if learn(other_q, other, state, b, PROFIT[b, a], after) or first:
                    changed_at = step
                state, epsilon = after, epsilon * np.exp(-DECAY)
            lengths[run] = step
        return lengths, greedy

    return play


def profit_gains(greedy):
    """Of each run, over the cycle that greedy play enters from the lowest prices."""
    after, runs = PRICES * greedy[:, 0] + greedy[:, 1], np.arange(len(greedy))
    path = [np.zeros_like(runs)]
    for _ in range(PRICES**2 + 840):
        path.append(after[runs, path[-1]])
    profits = (PROFIT + PROFIT.T).ravel()[path[-840:]].mean(axis=0) / 2
    return (profits - NASH) / (MONOPOLY - NASH)


def rows(runs, generators):
    contenders = {"Ours, with the default metrics": ours}
    contenders |= {f"Numba, {name} generator": by_hand(GENERATORS[name]) for name in generators}
    own_rate = None
    for name, play in contenders.items():
        play(runs, 25)  # To compile
        started = time.perf_counter()
        lengths, greedy = play(runs, CAP)
        took = time.perf_counter() - started
        gains, rate = profit_gains(greedy), lengths.sum() / took
        own_rate = own_rate or rate
        yield [
            name,
            f"{took:.1f}",
            f"{lengths.mean() / 1e6:.2f}",
            f"{gains.mean():.3f} ({gains.std() / np.sqrt(runs):.3f})",
            f"{rate / 1e6:.0f}",
            f"{own_rate / rate:.2f}",
        ]


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 1000
    header = "Seconds", "Million steps a run", "Profit gain (s.e.)", "Million steps a second"
    print_table(
        f"Two Q-learners in the pricing game, {runs:,} runs to convergence",
        ["Contender", *header, "Our speed-up"],
        rows(runs, sys.argv[2:] or GENERATORS),
    )
