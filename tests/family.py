"""Every learner of a table on one model, with the table that it should reach."""

from dataclasses import replace

import numpy as np
import textbook as book
from oracles import Model

import jaxrl_tabular as jt

MODEL = Model.random(5, discount=0.8, shape=(12, 3, 3), time_limit=5)
MODEL.start = np.full(12, 1 / 12)
ENDLESS = replace(MODEL, terminated=np.zeros_like(MODEL.terminated), time_limit=None)
UNIFORM, EPSILON, TEMPERATURE = MODEL.uniform_policy(), 0.4, 1.0
GREEDY, SOFT = jt.EpsilonGreedy(epsilon=EPSILON), jt.Softmax(temperature=TEMPERATURE)
SLOWING = jt.Polynomial(power=0.7)
PREDICT, CONTROL = (
    {"policy": UNIFORM, "step_size": 0.008},
    {"step_size": 0.008, "exploration": GREEDY},
)


def boltzmann_q():
    q = MODEL.q_of(np.zeros(12))
    for _ in range(500):
        q = MODEL.q_of(MODEL.values_of(np.array([book.softmax(row, TEMPERATURE) for row in q])))
    return q


TARGETS = {
    "optimal": lambda: MODEL.q_of(MODEL.optimal_values()),
    "epsilon-greedy": lambda: MODEL.q_of(MODEL.optimal_values(EPSILON)),
    "uniform": lambda: MODEL.values_of(UNIFORM),
    "boltzmann": boltzmann_q,
}
FAMILY = {
    "q-learning": (jt.QLearning(**CONTROL), "optimal"),
    "sarsa": (jt.Sarsa(**CONTROL), "epsilon-greedy"),
    "td": (jt.TD(**PREDICT), "uniform"),
    "behaviour policy": (jt.QLearning(step_size=SLOWING, behaviour=UNIFORM), "optimal"),
    "ucb": (jt.QLearning(step_size=SLOWING, exploration=jt.UCB(bonus=100)), "optimal"),
    "softmax sarsa": (jt.Sarsa(step_size=0.008, exploration=SOFT), "boltzmann"),
    "expected sarsa": (jt.ExpectedSarsa(**CONTROL), "epsilon-greedy"),
    "double": (jt.DoubleQLearning(**CONTROL), "optimal"),
    "synchronous": (jt.SynchronousQLearning(step_size=SLOWING), "optimal"),
    "dyna": (jt.DynaQ(**CONTROL, planning_steps=3), "optimal"),
    "n-step td": (jt.NStepTD(**PREDICT, n=3), "uniform"),
    "n-step sarsa": (jt.NStepSarsa(**CONTROL, n=3), "epsilon-greedy"),
    "td(lambda)": (jt.TDLambda(**PREDICT), "uniform"),
    "sarsa(lambda)": (jt.SarsaLambda(**CONTROL), "epsilon-greedy"),
    "q(lambda)": (jt.QLambda(**CONTROL), "optimal"),
    "monte carlo prediction": (jt.MonteCarloPrediction(**PREDICT), "uniform"),
    "monte carlo control": (jt.MonteCarloControl(**CONTROL), "epsilon-greedy"),
    "exploring starts": (
        jt.MonteCarloControl(
            step_size=0.008, exploration=jt.EpsilonGreedy(epsilon=0), exploring_starts=True
        ),
        "optimal",
    ),
    "differential": (jt.DifferentialQLearning(**CONTROL), None),
    "ucrl2": (jt.UCRL2(), None),
}


def tables(learner, steps, seeds=64, **options):
    mdp = (ENDLESS if isinstance(learner.target(), jt.AverageRewardQ) else MODEL).mdp()
    results = jt.sweep(
        lambda: (mdp, learner), {}, seeds=seeds, steps=steps, metrics=(), tables=True, **options
    )
    assert not results["diverged"].any()
    return next(iter(results.data_vars.values())).values


def assert_engines_agree(names=tuple(FAMILY)):
    for name in names:
        scan, fused = (tables(FAMILY[name][0], 400, 40, engine=e) for e in ("scan", "fused"))
        assert scan.tobytes() == fused.tobytes(), name
