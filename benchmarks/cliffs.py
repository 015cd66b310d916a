"""Learners whose steps work on long vectors: the time to compile, and for a step, on each engine.

JAXRL_TABULAR_CACHE=off python benchmarks/cliffs.py [--only LEARNER ...]
"""

import argparse

import jax
import jax.numpy as jnp
from problems import SEED, classic, garnet
from reporting import print_table

import jaxrl_tabular as jt


class Distributional(jt.Learner):
    """Predicts the return of the uniform policy, as so many numbers for each state."""

    size: int = jt.static()

    def init(self, task, key):
        return jnp.full((task.num_states, self.size), 1 / self.size)

    def act(self, memory, observation, key):
        return jax.random.choice(key, len(observation.legal))

    def table(self, memory):
        return memory.mean(axis=1)

    def target(self):
        return jt.PolicyValues(policy=jnp.full((64, 4), 0.25))


class QuantileTD(Distributional):
    def update(self, memory, step, key):
        own, targets = memory[step.state], step.reward + step.discount * memory[step.next_state]
        levels = (jnp.arange(self.size) + 0.5) / self.size
        push = (levels[:, None] - (targets[None] < own[:, None])).mean(axis=1)
        return memory.at[step.state].set(own + 0.1 * push)


class SortedQuantileTD(Distributional):
    def update(self, memory, step, key):
        targets = jnp.sort(step.reward + step.discount * memory[step.next_state])
        return memory.at[step.state].add(0.1 * (targets - memory[step.state]))


class CategoricalTD(Distributional):
    def projected(self, chances, places):
        atoms = jnp.arange(self.size)
        return jnp.maximum(1 - jnp.abs(places[None] - atoms[:, None]), 0) @ chances

    def update(self, memory, step, key):
        atoms = jnp.linspace(0, 1, self.size)
        places = jnp.clip(step.reward + step.discount * atoms, 0, 1) * (self.size - 1)
        target = self.projected(memory[step.next_state], places)
        return memory.at[step.state].add(0.1 * (target - memory[step.state]))


class ScatteredCategoricalTD(CategoricalTD):
    def projected(self, chances, places):
        below = jnp.minimum(places.astype(jnp.int32), self.size - 2)
        upper = chances * (places - below)
        return jnp.zeros(self.size).at[below].add(chances - upper).at[below + 1].add(upper)


class MatrixProduct(Distributional):
    def update(self, memory, step, key):
        return memory + 1e-6 * (memory @ memory.T @ memory)


def actions(count):
    return jt.envs.garnet(SEED, 30, count, 3), jt.QLearning()


def on_lake(learner):
    return classic("FrozenLake8x8-v1"), learner


CASES = {
    "Q-learning, 4 actions": lambda: (garnet(30), jt.QLearning()),
    **{f"Q-learning, {n} actions": lambda n=n: actions(n) for n in (32, 64, 128, 200, 1000)},
    "Quantile TD, 32": lambda: on_lake(QuantileTD(size=32)),
    "Quantile TD, 200": lambda: on_lake(QuantileTD(size=200)),
    "Sorting, 50": lambda: on_lake(SortedQuantileTD(size=50)),
    "Categorical TD, 51": lambda: on_lake(CategoricalTD(size=51)),
    "The same, by scatter": lambda: on_lake(ScatteredCategoricalTD(size=51)),
    "Products of 64 x 32": lambda: on_lake(MatrixProduct(size=32)),
    **{
        f"{learner.__name__}, Taxi": lambda learner=learner: (classic("Taxi-v4"), learner())
        for learner in (jt.QLearning, jt.ActorCritic, jt.Reinforce)
    },
    **{
        learner.__name__: lambda learner=learner: on_lake(learner())
        for learner in (jt.MonteCarloControl, jt.NStepSarsa, jt.SarsaLambda)
    },
}


def row(name):
    report = jt.check_learner(*CASES[name](), steps=20)
    compiling, stepping = report.compile_seconds, report.step_seconds
    cells = (
        [f"{compiling[x]:.1f}", f"{1e9 * stepping[x]:,.1f}"] if x in stepping else ["", ""]
        for x in ("fused", "scan")
    )
    return [name, *(cell for pair in cells for cell in pair)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of their names")
    parts = parser.parse_args().only
    header = ["learner", "fused: compiling, s", "a step, ns", "scan: compiling, s", "a step, ns"]
    print_table("On one core", header, (row(x) for x in CASES if any(y in x for y in parts)))
