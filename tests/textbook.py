"""The learners as the textbook writes them, in float64 NumPy, over episodes that are given.

Each function takes a table, which it changes, and lists of steps. `size(entry)` is the step size.
"""

from collections import Counter

import numpy as np


def constant(step_size):
    return lambda entry: step_size


def by_visits(power):
    visits = Counter()

    def size(entry):
        visits[entry] += 1
        return visits[entry] ** -power

    return size


def entry_of(table, step):
    return step.state if table.ndim == 1 else (step.state, step.action)


def following(table, step):
    return table[step.next_state] if table.ndim == 1 else table[step.next_state, step.next_action]


def best(table, step):
    return table[step.next_state].max()


def epsilon_greedy(epsilon):
    def chances(q):
        legal, greedy = np.isfinite(q), q == q.max()
        return epsilon * legal / legal.sum() + (1 - epsilon) * greedy / greedy.sum()

    return chances


def softmax(q, temperature=1.0):
    weights = np.exp((q - q.max()) / temperature)
    return weights / weights.sum()


def mean_under(chances):
    def value(table, step):
        q = table[step.next_state]
        return chances(q) @ np.nan_to_num(q, neginf=0)

    return value


def returns(steps, after):
    """From each step on. The last one's discount is 0 if it terminates."""
    totals = []
    for step in reversed(steps):
        totals.append(after := step.reward + step.discount * after)
    return totals[::-1]


def n_step(table, episodes, size, value=following, n=1):
    for steps in episodes:
        for first in range(len(steps)):
            window, entry = steps[first : first + n], entry_of(table, steps[first])
            if first + n <= len(steps) or first == 0:  # Those due at the end share one estimate.
                after = value(table, window[-1])
            table[entry] += size(entry) * (returns(window, after)[0] - table[entry])


def pieces(episodes, length):
    return [steps[i : i + length] for steps in episodes for i in range(0, len(steps), length)]


def monte_carlo(table, episodes, size, value=following, first_visit=True):
    for steps in episodes:
        entries = [entry_of(table, step) for step in steps]
        totals = returns(steps, value(table, steps[-1]))
        for time, entry in reversed(list(enumerate(entries))):
            if not first_visit or entry not in entries[:time]:
                table[entry] += size(entry) * (totals[time] - table[entry])


def traces(table, episodes, size, trace_decay, value=following, replacing=False):
    for steps in episodes:
        trace = np.zeros(table.shape)
        for step in steps:
            entry = entry_of(table, step)
            if value is best and table[entry] < table[step.state].max():
                trace[:] = 0
            trace[entry] = size(entry) + (0 if replacing else trace[entry])
            table += trace * (step.reward + step.discount * value(table, step) - table[entry])
            trace *= step.discount * trace_decay


def double_q(table, episodes, size, coins):
    both = np.stack([table, table])
    for step, side in zip((step for steps in episodes for step in steps), coins, strict=True):
        own, other, entry = both[side], both[1 - side], entry_of(table, step)
        greedy = own[step.next_state] == own[step.next_state].max()
        target = step.reward + step.discount * other[step.next_state][greedy].mean()
        own[entry] += size((side, entry)) * (target - own[entry])
    table[:] = both.mean(axis=0)


def dyna_q(table, episodes, size, draws):
    """`draws` has, for each step, a fraction for each of its planning updates."""
    model = {}
    for step, fractions in zip((step for steps in episodes for step in steps), draws, strict=True):
        outcome = step._replace(time=0, truncated=False, next_action=0)
        model.setdefault(entry_of(table, step), Counter())[outcome] += 1
        imagined = []
        for fraction in fractions:
            row, rest = divmod(fraction * len(model), 1)
            seen = list(list(model.values())[int(row)].elements())
            imagined.append([seen[int(rest * len(seen))]])
        n_step(table, [[step], *imagined], size, best)


def differential_q(table, episodes, size, gain_rate):
    gain = 0.0
    for step in (step for steps in episodes for step in steps):
        entry = entry_of(table, step)
        change = size(entry) * (step.reward - gain + best(table, step) - table[entry])
        table[entry] += change
        gain += gain_rate * change
    return gain


def adam(rate):
    moments, count = [0.0, 0.0], [0]

    def change(gradient):
        count[0] += 1
        moments[:] = 0.9 * moments[0] + 0.1 * gradient, 0.999 * moments[1] + 0.001 * gradient**2
        mean, square = moments[0] / (1 - 0.9 ** count[0]), moments[1] / (1 - 0.999 ** count[0])
        return rate * mean / (np.sqrt(square) + 1e-8)

    return change


def policy_gradient(table, episodes, change, critic_size, fading=1.0):
    """REINFORCE, which on `pieces` of one step is actor-critic. Leaves the probabilities."""
    critic = np.zeros(len(table))
    for steps in episodes:
        gradient, totals = np.zeros(table.shape), returns(steps, following(critic, steps[-1]))
        for step, total in zip(steps, totals, strict=True):
            score = np.eye(table.shape[1])[step.action] - softmax(table[step.state])
            gradient[step.state] += fading**step.time * (total - critic[step.state]) * score
        monte_carlo(critic, [steps], constant(critic_size), first_visit=False)
        table += change(gradient)
    table[:] = [softmax(row) for row in table]
