"""What the benchmarks run on. The random problems were not used in tuning."""

import os

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import jaxrl_tabular as jt

CLASSICS = "FrozenLake8x8-v1", "Taxi-v4", "CliffWalking-v1"
STEP_SIZE, EPSILON, DISCOUNT = 0.1, 0.1, 0.99
SEED = int(os.environ.get("BENCHMARK_SEED", 3141))


def classic(name, discount=DISCOUNT, **options):
    return jt.from_gymnasium(name, discount=discount, **options)


def lake(size=12, discount=DISCOUNT):
    return classic("FrozenLake-v1", discount, desc=generate_random_map(size, 0.9, SEED))


def garnet(states, seed=SEED):
    return jt.envs.garnet(seed, states, 4, 5, discount=DISCOUNT)


def slippery_grid(size, walls=0.0):
    """Each move costs 1 until the goal, which is the far corner unless there are random walls."""
    rng = np.random.default_rng(SEED)
    cells = np.where(rng.random((size, size)) < walls, "#", ".")
    cells[tuple(rng.integers(size, size=2)) if walls else (-1, -1)] = "G"
    drawing = ["".join(row) for row in cells]
    return jt.from_grid(drawing, step_reward=-1, rewards={}, slip=0.2, discount=DISCOUNT)


def q_learning(mdp, runs, steps, **options):
    learner = jt.QLearning(step_size=STEP_SIZE, exploration=jt.EpsilonGreedy(epsilon=EPSILON))
    return jt.sweep(lambda: (mdp, learner), {}, seeds=runs, steps=steps, progress=False, **options)


def q_tables(mdp, runs, steps, **options):
    return q_learning(mdp, runs, steps, **{"metrics": (), **options}, tables=True)["q"].values
