"""Careful Numba loops: `prange` over runs, float32, and by default an inlined generator.

They do the library's work: random ties, the start distribution, termination and the time limit.
"""

import numba
import numpy as np

inline = numba.njit(inline="always", fastmath=True, error_model="numpy")
parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy")
ZERO, ONE, ROUNDING = np.float32(0), np.float32(1), np.float32(2**-24)


@inline
def numpy_uniform(state):
    return state, np.random.random()


@inline
def splitmix_uniform(state):
    state += np.uint64(0x9E3779B97F4A7C15)
    z = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state, np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@inline
def seeded(run):
    np.random.seed(run)
    return np.uint64(np.random.randint(2**62))


@inline
def best_value(q, state):
    best = q[state, 0]
    for action in range(1, q.shape[1]):
        best = max(best, q[state, action])
    return best


def draws(uniform):
    @inline
    def start(rng, starts):
        rng, u = uniform(rng)
        return rng, starts[int(u * len(starts))]

    @inline
    def choose(rng, q, state, epsilon):
        rng, u = uniform(rng)
        if u < epsilon:
            return rng, int(u / epsilon * q.shape[1])
        action, best, ties = 0, q[state, 0], 1
        for other in range(1, q.shape[1]):
            if q[state, other] > best:
                action, best, ties = other, q[state, other], 1
            elif q[state, other] == best:
                ties += 1
                rng, u = uniform(rng)
                if u * ties < 1:
                    action = other
        return rng, action

    @inline
    def outcome(rng, cumulative, state, action):
        k = 0
        if cumulative.shape[2] > 1:
            rng, u = uniform(rng)
            for j in range(cumulative.shape[2] - 1):
                k += u >= cumulative[state, action, j]
        return rng, k

    return start, choose, outcome


def q_learning(uniform=splitmix_uniform):
    start, choose, outcome = draws(uniform)

    @parallel
    def loop(
        cumulative, successor, reward, ends, starts, discount, limit, alpha, epsilon, tables, steps
    ):
        for run in numba.prange(len(tables)):
            q, time = tables[run], 0
            rng, state = start(seeded(run), starts)
            for _ in range(steps):
                rng, action = choose(rng, q, state, epsilon)
                rng, k = outcome(rng, cumulative, state, action)
                reached, ended = successor[state, action, k], ends[state, action, k]
                target = reward[state, action, k]
                if not ended:
                    target += discount * best_value(q, reached)
                q[state, action] += alpha * (target - q[state, action])
                state, time = reached, time + 1
                if ended or time >= limit:
                    (rng, state), time = start(rng, starts), 0

    return loop


def monte_carlo():
    """First-visit, with a constant step. An episode that is cut bootstraps."""
    start, choose, outcome = draws(splitmix_uniform)

    @parallel
    def loop(
        cumulative, successor, reward, ends, starts, discount, limit, alpha, epsilon, tables, steps
    ):
        for run in numba.prange(len(tables)):
            q, time, length, episode = tables[run], 0, 0, 1
            flat, last_seen = q.ravel(), np.zeros(q.size, np.int32)
            capacity = min(limit, steps)
            firsts, rewards = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
            rng, state = start(seeded(run), starts)
            for _ in range(steps):
                rng, action = choose(rng, q, state, epsilon)
                rng, k = outcome(rng, cumulative, state, action)
                pair = state * q.shape[1] + action
                firsts[length] = pair if last_seen[pair] != episode else -1
                last_seen[pair], rewards[length] = episode, reward[state, action, k]
                ended, state = ends[state, action, k], successor[state, action, k]
                time, length = time + 1, length + 1
                if ended or time >= limit:
                    total = ZERO
                    if not ended:
                        total = (1 - epsilon) * best_value(q, state) + epsilon * q[state].mean()
                    for t in range(length - 1, -1, -1):
                        total = rewards[t] + discount * total
                        if firsts[t] >= 0:
                            flat[firsts[t]] += alpha * (total - flat[firsts[t]])
                    length, episode = 0, episode + 1
                    (rng, state), time = start(rng, starts), 0

    return loop


def sarsa_lambda(trace_decay, dense):
    """Accumulating traces: a whole vectorised table, or a list of those not yet negligible."""
    start, choose, outcome = draws(splitmix_uniform)

    @parallel
    def loop(
        cumulative, successor, reward, ends, starts, discount, limit, alpha, epsilon, tables, steps
    ):
        fading = np.float32(discount * trace_decay)
        for run in numba.prange(len(tables)):
            q, time, count = tables[run], 0, 0
            flat, traces = q.ravel(), np.zeros(q.size, np.float32)
            traced = np.empty(q.size, np.uint32)
            rng, state = start(seeded(run), starts)
            rng, action = choose(rng, q, state, epsilon)
            for _ in range(steps):
                rng, k = outcome(rng, cumulative, state, action)
                reached, ended = successor[state, action, k], ends[state, action, k]
                rng, following = choose(rng, q, reached, epsilon)
                target, pair = reward[state, action, k], state * q.shape[1] + action
                if not ended:
                    target += discount * q[reached, following]
                change, time = alpha * (target - flat[pair]), time + 1
                done = ended or time >= limit
                factor = ZERO if done else fading
                if not dense and traces[pair] == 0:
                    traced[count], count = pair, count + 1
                traces[pair] += ONE
                if dense:
                    for i in range(len(flat)):
                        flat[i] += change * traces[i]
                        traces[i] = traces[i] * factor if traces[i] > ROUNDING else ZERO
                else:
                    kept = 0
                    for position in range(count):
                        entry = traced[position]
                        flat[entry] += change * traces[entry]
                        trace = traces[entry] * factor
                        traces[entry], traced[kept] = trace if trace > ROUNDING else ZERO, entry
                        kept += trace > ROUNDING
                    count = kept
                state, action = reached, following
                if done:
                    (rng, state), time = start(rng, starts), 0
                    rng, action = choose(rng, q, state, epsilon)

    return loop


def dyna_q(planning_steps):
    """The model counts each pair's outcomes, and so is right on stochastic problems too."""
    start, choose, outcome = draws(splitmix_uniform)

    @parallel
    def loop(
        cumulative, successor, reward, ends, starts, discount, limit, alpha, epsilon, tables, steps
    ):
        outcomes = cumulative.shape[2]
        for run in numba.prange(len(tables)):
            q, time, rows = tables[run], 0, 0
            flat, row_of = q.ravel(), np.full(q.size, -1, np.int32)
            pairs, counts = np.empty(q.size, np.uint32), np.zeros((q.size, outcomes), np.int32)
            goes_to = np.full((q.size, outcomes), -2, np.int32)  # -1 for the end
            pays = np.empty((q.size, outcomes), np.float32)
            rng, state = start(seeded(run), starts)
            for _ in range(steps):
                rng, action = choose(rng, q, state, epsilon)
                rng, k = outcome(rng, cumulative, state, action)
                reached, ended = successor[state, action, k], ends[state, action, k]
                paid, pair = reward[state, action, k], state * q.shape[1] + action
                target = paid if ended else paid + discount * best_value(q, reached)
                flat[pair] += alpha * (target - flat[pair])

                if row_of[pair] < 0:
                    row_of[pair], pairs[rows], rows = rows, pair, rows + 1
                row, slot, destination = row_of[pair], 0, -1 if ended else reached
                while slot < outcomes - 1 and not (
                    goes_to[row, slot] == -2
                    or (goes_to[row, slot] == destination and pays[row, slot] == paid)
                ):
                    slot += 1
                goes_to[row, slot], pays[row, slot] = destination, paid
                for j in range(outcomes):
                    counts[row, j] += j >= slot

                for _ in range(planning_steps):
                    rng, u = splitmix_uniform(rng)
                    row, slot = int(u * rows), 0
                    if outcomes > 1:
                        drawn = (u * rows - row) * counts[row, outcomes - 1]
                        for j in range(outcomes - 1):
                            slot += counts[row, j] <= drawn
                    target = pays[row, slot]
                    if goes_to[row, slot] >= 0:
                        target += discount * best_value(q, goes_to[row, slot])
                    flat[pairs[row]] += alpha * (target - flat[pairs[row]])

                state, time = reached, time + 1
                if ended or time >= limit:
                    (rng, state), time = start(rng, starts), 0

    return loop
