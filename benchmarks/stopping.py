"""What `StablePolicy` adds to a step, and how time follows the steps that runs really take.

python benchmarks/stopping.py [--only ROW ...]
"""

import argparse
import functools
import logging

import numpy as np
from problems import EPSILON, SEED, STEP_SIZE, classic, garnet
from reporting import in_turns, print_table, ratio

import jaxrl_tabular as jt

RUNS, NEVER = 128, jt.StablePolicy(steps=10**9)


class Own(jt.Learner):
    def init(self, task, key):
        return task.q_table()

    def act(self, q, observation, key):
        return jt.EpsilonGreedy(epsilon=EPSILON).select(q[observation.state], key)

    def update(self, q, step, key):
        error = step.reward + step.discount * q[step.next_state].max() - q[step.state, step.action]
        return q.at[step.state, step.action].add(STEP_SIZE * error)


def duopoly():
    payoffs = np.random.default_rng(SEED).random((2, 15, 15))
    return jt.from_payoffs(payoffs, discount=0.95), [jt.QLearning(), jt.QLearning()]


STEPS = {
    "Q-learning, lake": lambda: (classic("FrozenLake8x8-v1"), jt.QLearning(), 400_000),
    "Q-learning, Taxi": lambda: (classic("Taxi-v4"), jt.QLearning(), 400_000),
    "A user's, Garnet": lambda: (garnet(200), Own(), 400_000),
    "Two players": lambda: (*duopoly(), 100_000),
    "Sarsa, Taxi": lambda: (classic("Taxi-v4"), jt.Sarsa(), 200_000),
    "Double Q, Taxi": lambda: (classic("Taxi-v4"), jt.DoubleQLearning(), 200_000),
    "n-step Sarsa, Taxi": lambda: (classic("Taxi-v4"), jt.NStepSarsa(), 50_000),
    "Dyna-Q, Taxi": lambda: (classic("Taxi-v4"), jt.DynaQ(), 20_000),
}


def with_a_rule(name):
    """No run stops, so both take the same steps."""
    mdp, learner, steps = STEPS[name]()
    options = {"seeds": RUNS, "steps": steps, "metrics": ()}
    sweep = functools.partial(jt.sweep, lambda: (mdp, learner), {}, **options)
    plain, ruled = in_turns({"plain": sweep, "ruled": lambda: sweep(until=NEVER)}).values()
    return [name, f"{1e9 * np.median(plain) / (RUNS * steps):.1f}", ratio(ruled / plain)]


def settling(patience):
    """Runs with falling step sizes, which settle each in its own time."""
    mdp, learner = garnet(20), jt.QLearning(step_size=jt.Polynomial(power=0.8))
    return lambda: (mdp, learner), {}, 1024, jt.StablePolicy(steps=patience), 10**8


def with_stragglers():
    """One point in 32 has too large a step size to settle, and runs to the cap."""
    mdp, initial = garnet(20), np.arange(80.0).reshape(20, 4)

    def setup(number):
        return mdp, jt.QLearning(step_size=0.9 if number % 32 == 7 else 1e-6, initial=initial)

    return setup, {"number": range(64)}, 16, jt.StablePolicy(steps=20_000), 10**6


STOPS = {
    "Short patience": lambda: settling(5_000),
    "Long patience": lambda: settling(50_000),
    "A few never stop": with_stragglers,
}


def uneven(name):
    setup, grid, seeds, until, cap = STOPS[name]()
    sweep = functools.partial(jt.sweep, setup, grid, seeds=seeds, metrics=())
    stopping = functools.partial(sweep, steps=cap, until=until)
    steps = stopping()["stopped_at"].fillna(cap)
    mean, longest = int(steps.mean()), int(steps.max())
    times = in_turns({"stopping": stopping, "plain": lambda: sweep(steps=mean)})
    return [name, f"{mean:,}", f"{longest:,}", ratio(times["stopping"] / times["plain"])]


if __name__ == "__main__":
    logging.getLogger("jaxrl_tabular").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*STEPS, *STOPS])
    wanted = parser.parse_args().only or [*STEPS, *STOPS]
    header = ["", "A plain step, ns", "With `StablePolicy`, over that"]
    print_table("The cost of the rule", header, (with_a_rule(x) for x in STEPS if x in wanted))
    header = ["", "Mean steps", "Longest run", "Time over as many steps in equal runs"]
    print_table("Runs that stop", header, (uneven(x) for x in STOPS if x in wanted))
