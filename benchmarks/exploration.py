"""UCBVI and PSRL on DeepSea, and UCRL2 on RiverSwim, beside Numba loops.

python benchmarks/exploration.py [--parts memory deep_sea river] [--sizes N ...] [--only NAME ...]

The peers on DeepSea know that row h of the grid is step h, so they back up each state once.
"""

import argparse
import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import reporting
from numba_peers import inline, splitmix_uniform
from reporting import in_new_process, in_turns, peak_megabytes, print_table, ratio

import jaxrl_tabular as jt

RUNS, BONUS, RIVER_STEPS = 64, 1.0, 1_000_000
FEW_RUNS = 4  # Of PSRL, so that each is long enough for its start not to count
one_run = numba.njit(nogil=True, fastmath=True, error_model="numpy")
F = np.float32


def neighbours(n):
    """[S, A, 2]: where either action leads."""
    following = np.asarray(jt.envs.deep_sea(n).next_state)[:, :, 0]
    return np.stack([following] * 2, axis=1)


def next_row(n):
    """[S, A, n]"""
    states = (np.arange(n * n + 1)[:, None, None] // n + 1) * n + np.arange(n)
    return np.minimum(np.repeat(states, 2, axis=1), n * n)


@inline
def greedy(rng, left, right):
    if left != right:
        return rng, int(right > left)
    rng, u = splitmix_uniform(rng)
    return rng, int(u < 0.5)


@inline
def dived(n, column, action):
    return min(max(column + 2 * action - 1, 0), n - 1), action * ((column == n - 1) - 0.01 / n)


@one_run
def ucbvi(generator, n, episodes, arrivals):
    """It counts `arrivals` in the next row. With None it knows that each pair has one successor."""
    counts = None if arrivals is None else arrivals.copy()
    visits, means, q = np.zeros((n, n, 2), F), np.zeros((n, n, 2), F), np.zeros((n, n, 2), F)
    following, values = np.zeros((n, n, 2), np.uint32), np.zeros((n + 1, n), F)
    rng, least, most = np.uint64(generator.integers(0, 2**62)), F(-0.01 / n), F(1 - 0.01 / n)
    total = 0.0
    for episode in range(episodes):
        spread = F(BONUS * math.sqrt(math.log(1 + episode * n) / 2))
        for h in range(n - 1, -1, -1):
            ceiling = F(n - h) * most
            scale = (ceiling - least) * spread
            for s in range(n):
                for a in range(2):
                    samples, ahead = max(visits[h, s, a], F(1)), F(0)
                    if arrivals is None:
                        ahead = values[h + 1, following[h, s, a]]
                    else:
                        for other in range(n):
                            ahead += counts[h, s, a, other] * values[h + 1, other]
                        ahead /= samples
                    bound = means[h, s, a] + ahead + scale / math.sqrt(samples)
                    q[h, s, a] = min(bound, ceiling) if visits[h, s, a] else ceiling
                values[h, s] = max(q[h, s, 0], q[h, s, 1])
        s = 0
        for h in range(n):
            rng, a = greedy(rng, q[h, s, 0], q[h, s, 1])
            reached, reward = dived(n, s, a)
            visits[h, s, a] += 1
            means[h, s, a] += (reward - means[h, s, a]) / visits[h, s, a]
            if arrivals is not None:
                counts[h, s, a, reached] += 1
            following[h, s, a], s, total = reached, reached, total + reward
    return total


@one_run
def psrl(generator, n, episodes, columns):
    """`columns` is [n, K]: those of the next row that a column's pairs may lead to."""
    visits, paid, q = np.zeros((n, n, 2), F), np.zeros((n, n, 2), F), np.zeros((n, n, 2), F)
    width, values, total = columns.shape[1], np.zeros((n + 1, n), F), 0.0
    shapes, middle = np.full((n, n, 2, width), 1 / width, F), 0.5 - 0.01 / n
    for _ in range(episodes):
        for h in range(n - 1, -1, -1):
            for s in range(n):
                for a in range(2):
                    known, ahead, mass = visits[h, s, a] + 1, 0.0, 0.0
                    for k in range(width):
                        weight = generator.standard_gamma(shapes[h, s, a, k])
                        ahead, mass = ahead + weight * values[h + 1, columns[s, k]], mass + weight
                    noise = 0.5 * generator.standard_normal() / math.sqrt(known)
                    q[h, s, a] = (paid[h, s, a] + middle) / known + noise + ahead / mass
                values[h, s] = max(q[h, s, 0], q[h, s, 1])
        s = 0
        for h in range(n):
            a = int(q[h, s, 1] > q[h, s, 0])
            reached, reward = dived(n, s, a)
            visits[h, s, a] += 1
            paid[h, s, a] += reward
            shapes[h, s, a, a if width == 2 else reached] += 1
            s, total = reached, total + reward
    return total


@one_run
def optimistic_q(arrivals, paid, visits, time, q):
    """Extended value iteration, for rewards from 0 to 1 and a confidence of 0.95."""
    (states, actions), samples = q.shape, np.maximum(visits, 1)
    surprise, values, p = math.log(2 * actions * time / 0.05), np.zeros(states), np.empty(states)
    rewards = np.minimum(paid / samples + np.sqrt(3.5 * (surprise + np.log(states)) / samples), 1)
    budgets = np.sqrt(14 * states * surprise / samples) / 2
    while True:
        order, low, high = np.argsort(values), np.inf, -np.inf
        for s in range(states):
            for a in range(actions):
                left, q[s, a] = budgets[s, a], rewards[s, a]
                for other in order:
                    chance = arrivals[s, a, other] / samples[s, a]
                    taken = min(left, chance)
                    q[s, a] += (chance - taken) * (values[other] - values[order[-1]])
                    left -= taken
            p[s] = q[s].max()
            change = p[s] + values[order[-1]] - values[s]
            low, high = min(low, change), max(high, change)
        values[:] = p
        if high - low <= 1 / math.sqrt(time):
            return


@one_run
def ucrl2(generator, thresholds, following, reward, steps):
    states = len(following)
    arrivals, visits = np.zeros((states, 2, states), np.int32), np.zeros((states, 2), np.int32)
    paid, q, limits = np.zeros((states, 2)), np.zeros((states, 2)), np.ones((states, 2), np.int32)
    rng, s, total = np.uint64(generator.integers(0, 2**62)), 0, 0.0
    for time in range(steps):
        rng, a = greedy(rng, q[s, 0], q[s, 1])
        rng, u = splitmix_uniform(rng)
        k = 0
        for j in range(thresholds.shape[2] - 1):
            k += u >= thresholds[s, a, j]
        reached = following[s, a, k]
        arrivals[s, a, reached] += 1
        visits[s, a] += 1
        paid[s, a] += reward[s, a, k]
        total += reward[s, a, k]
        if visits[s, a] == limits[s, a]:
            optimistic_q(arrivals, paid, visits, time + 2, q)
            limits = np.maximum(2 * visits, 1).astype(np.int32)
        s = reached
    return total


def on_all_cores(runs, run, *arguments):
    def one(seed):
        return run(np.random.Generator(np.random.SFC64(seed)), *arguments)

    threads = int(os.environ.get("JAXRL_TABULAR_THREADS", numba.get_num_threads()))
    with ThreadPoolExecutor(threads) as pool:
        return np.array(list(pool.map(one, range(runs))))


def ours(runs, mdp, learner, steps):
    options = {"seeds": runs, "steps": steps, "metrics": ["reward", "regret"], "progress": False}
    return jt.sweep(lambda: (mdp, learner), {}, **options)["reward"].values[:, -1]


def divers(n):
    """For each name: our learner, the peer and its last arguments, and the episodes to time."""
    near = np.clip(np.arange(n)[:, None] + [-1, 1], 0, n - 1).astype(np.uint32)
    optimist = jt.UCBVI(horizon=n, bonus=BONUS)
    whole = np.tile(np.arange(n, dtype=np.uint32), (n, 1))
    return {
        "UCBVI": (optimist, [ucbvi, np.zeros((n, n, 2, n), F)], 1_500_000 // n**2),
        "UCBVI, peer knows moves are certain": (optimist, [ucbvi, None], 1_500_000 // n**2),
        "PSRL, neighbours": (
            jt.PSRL(horizon=n, support=neighbours(n)),
            [psrl, near],
            1_600_000 // n**2,
        ),
        "PSRL, next row": (
            jt.PSRL(horizon=n, support=next_row(n)),
            [psrl, whole],
            8_000_000 // n**3,
        ),
        "PSRL, all states": (jt.PSRL(horizon=n), None, 2_000_000 // n**3),
    }


def compared(own, peer, count):
    """Microseconds for each of `count`, and the ratio. Both must earn alike."""
    calls = {"ours": own} | ({"peer": peer} if peer else {})
    if peer:
        reporting.require_alike({name: call()[:, None, None] for name, call in calls.items()})
    times = in_turns(calls, repeats=3)
    cells = [f"{np.median(x) / count * 1e6:.3g}" for x in times.values()]
    return [*cells, ratio(times["peer"] / times["ours"])] if peer else [*cells, "", ""]


def compare_on_deep_sea(sizes, only):
    rows = []
    for n in sizes:
        for name, (learner, peer, episodes) in divers(n).items():
            if not only or name in only:
                runs = FEW_RUNS if name.startswith("PSRL") else RUNS
                own = functools.partial(ours, runs, jt.envs.deep_sea(n), learner, n * episodes)
                other = peer and functools.partial(
                    on_all_cores, runs, peer[0], n, episodes, *peer[1:]
                )
                rows.append(
                    [name, str(n), f"{runs} x {episodes}", *compared(own, other, runs * episodes)]
                )
    header = ["", "Size", "Runs x episodes", "Ours", "Numba", "Our speed over Numba's"]
    print_table("Microseconds for an episode of DeepSea", header, rows)


def compare_on_river():
    rows = []
    for states in 6, 12:
        mdp = jt.envs.riverswim_osband(states)
        thresholds, following = np.cumsum(mdp.probability, axis=2), np.uint32(mdp.next_state)
        model = map(np.asarray, (thresholds, following, mdp.reward))
        peer = functools.partial(on_all_cores, RUNS, ucrl2, *model, RIVER_STEPS)
        own = functools.partial(ours, RUNS, mdp, jt.UCRL2(), RIVER_STEPS)
        rows.append([str(states), *compared(own, peer, RUNS * RIVER_STEPS / 1000)])
    header = ["States", "Ours", "Numba", "Our speed over Numba's"]
    print_table(f"Nanoseconds for a step of UCRL2 on RiverSwim, over {RUNS} runs", header, rows)


def added_megabytes(name):
    """By the runs, to the peak of a process that has made one small run, and so loaded all."""
    mdp, (learner, *_) = jt.envs.deep_sea(50), divers(50)[name]
    small = jt.envs.deep_sea(3), jt.UCBVI(horizon=3)
    jt.sweep(lambda: small, {}, seeds=1, steps=3, progress=False)
    before = peak_megabytes()
    jt.sweep(lambda: (mdp, learner), {}, seeds=RUNS, steps=100, log_points=1, progress=False)
    return peak_megabytes() - before


def measure_memory(only):
    rows = []
    for name in only or ["UCBVI", "PSRL, next row"]:
        in_new_process(added_megabytes, name)  # So that the compilers' memory does not count
        rows.append([name, f"{in_new_process(added_megabytes, name):.0f}"])
    print_table(f"Memory of {RUNS} runs on DeepSea 50, with all metrics", ["", "MB"], rows)


if __name__ == "__main__":
    reporting.own_task(globals())
    parser, parts = argparse.ArgumentParser(description=__doc__), ["memory", "deep_sea", "river"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 50])
    parser.add_argument("--only", nargs="+", choices=list(divers(10)))
    arguments = parser.parse_args()
    if "memory" in arguments.parts:
        measure_memory(arguments.only)
    if "deep_sea" in arguments.parts:
        compare_on_deep_sea(arguments.sizes, arguments.only)
    if "river" in arguments.parts:
        compare_on_river()
