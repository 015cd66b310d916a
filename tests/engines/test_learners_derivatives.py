"""Both modes of every learner on `fused`, beside JAX's own on `scan` and finite differences."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiling import quickly_jitted
from oracles import Model, PlainQ

import jaxrl_tabular as jt
from jaxrl_tabular.compiler.launch import ffi

# Even a table of V is too large to be unrolled.
STATES, ACTIONS = 130, 2
MODEL = Model.random(3, shape=(STATES, ACTIONS, 3), time_limit=9)
ENDLESS = Model.random(3, shape=(STATES, ACTIONS, 3), ending=0, time_limit=None)
SMALL = Model.random(3, shape=(10, ACTIONS, 3))
MODELS = {"differential": ENDLESS, "ucbvi": SMALL, "psrl": SMALL}
UNIFORM = MODEL.uniform_policy()
TILTED = MODEL.legal * [1, 2] / (MODEL.legal * [1, 2]).sum(axis=1, keepdims=True)
FEATURES = np.random.default_rng(0).normal(0, 0.3, (STATES, 3))
EXPLORING, SOFT = jt.EpsilonGreedy(epsilon=0.4), jt.Softmax(temperature=1.0)


def control(kind, second=None, exploration=EXPLORING, **options):
    """A learner from a step size, a fraction for its `second` field, and a first table."""

    def make(size, fraction, table):
        own = {second: fraction} if second else {}
        return kind(step_size=size, initial=table, exploration=exploration, **own, **options)

    return make


def prediction(kind, second=None, entries=np.s_[:, 0], **options):
    def make(size, fraction, table):
        own = {second: fraction} if second else {}
        return kind(policy=TILTED, step_size=size, initial=table[entries], **own, **options)

    return make


def linear(kind, second):
    return prediction(kind, second, np.s_[:3, 0], features=FEATURES, behaviour=UNIFORM)


def averaged(*numbers):
    return jt.PolyakAveraging(inner=control(jt.QLearning)(*numbers))


LEARNERS = {
    "q-learning": control(jt.QLearning),
    "ucb, with a schedule": lambda size, fraction, table: jt.QLearning(
        step_size=jt.Polynomial(start=size, power=fraction), initial=table, exploration=jt.UCB()
    ),
    "sarsa": control(jt.Sarsa),
    "expected sarsa": control(jt.ExpectedSarsa, exploration=SOFT),
    "td": prediction(jt.TD),
    "double": control(jt.DoubleQLearning),
    "maxmin": control(jt.MaxminQLearning),
    "differential": control(jt.DifferentialQLearning, "gain_rate"),
    "synchronous": lambda size, _, table: jt.SynchronousQLearning(step_size=size, initial=table),
    "speedy": lambda size, _, table: jt.SpeedyQLearning(step_size=size, initial=table),
    "dyna": control(jt.DynaQ, planning_steps=2),
    "dyna-q+": control(jt.DynaQPlus, planning_steps=2),
    "n-step td": prediction(jt.NStepTD, n=3, behaviour=UNIFORM),
    "n-step sarsa": control(jt.NStepSarsa, n=3),
    "td(lambda)": prediction(jt.TDLambda, "trace_decay"),
    "sarsa(lambda)": control(jt.SarsaLambda, "trace_decay", replacing=True),
    "q(lambda)": control(jt.QLambda, "trace_decay"),
    "tree backup": prediction(jt.TreeBackup, "trace_decay", ..., behaviour=UNIFORM),
    "retrace": prediction(jt.Retrace, "trace_decay", ..., behaviour=UNIFORM),
    "monte carlo prediction": prediction(jt.MonteCarloPrediction, buffer_size=4),
    "monte carlo control": control(jt.MonteCarloControl, first_visit=False),
    "linear td": linear(jt.LinearTD, "trace_decay"),
    "emphatic td": linear(jt.EmphaticTD, "trace_decay"),
    "gtd2": linear(jt.GTD2, "step_ratio"),
    "tdc": linear(jt.TDC, "step_ratio"),
    "tdrc": linear(jt.TDRC, "step_ratio"),
    "averaged": averaged,
    "reinforce": lambda size, fraction, _: jt.Reinforce(step_size=size, critic_step_size=fraction),
    "actor-critic": lambda size, fraction, _: jt.ActorCritic(
        step_size=size / 10, critic_step_size=fraction, optimizer=optax.adam
    ),
    "optimistic": lambda *_: jt.OptimisticQLearning(horizon=3),
    "ucbvi": lambda *_: jt.UCBVI(horizon=3, bonus=0.01),
    "psrl": lambda *_: jt.PSRL(horizon=3),
    "a user's": lambda size, *_: PlainQ(step_size=size, exploration=EXPLORING),
}

WITHOUT_FIRST_TABLE = {"reinforce", "actor-critic", "optimistic", "ucbvi", "psrl", "a user's"}
OVER_WHOLE_TABLES = {"synchronous", "speedy", "actor-critic", "ucbvi", "psrl"}


@pytest.fixture
def kernels(monkeypatch):
    """The IR of those that are launched."""
    texts, call = [], ffi.call
    monkeypatch.setattr(ffi, "call", lambda loop, *x: texts.append(loop.text) or call(loop, *x))
    return texts


def passes_over_a_table(text):
    return any(int(end) >= STATES for end in re.findall(r"icmp ult i32 %\w+, (\d+)", text))


def last_table(name, engine, point):
    (size, fraction, discount), table = point
    mdp = MODELS.get(name, MODEL).mdp()
    if name in WITHOUT_FIRST_TABLE:  # By a few numbers alone, `grad` would take forward mode.
        mdp = mdp.replace(reward=mdp.reward + table[..., None], discount=discount)
    learner = LEARNERS[name](size, fraction, table)
    run = jt.train(mdp, learner, steps=150, metrics=(), engine=engine)
    return next(x for x in (run.q, run.values, run.action_probability) if x is not None)


def weighted(table):
    weights = np.random.default_rng(0).normal(size=table.shape)
    return jnp.where(table == -jnp.inf, 0, weights * table).sum()


@pytest.mark.parametrize(
    "name",
    [x if x == "q-learning" else pytest.param(x, marks=pytest.mark.thorough) for x in LEARNERS],
)
def test_both_modes_are_right_and_fused_with_no_pass_over_the_table(name, x64, caplog, kernels):
    fused, scan = (functools.partial(last_table, name, engine) for engine in ("fused", "scan"))
    forward = quickly_jitted(lambda x, dx: jax.jvp(fused, [x], [dx]))
    defined = quickly_jitted(lambda x, dx: jax.jvp(scan, [x], [dx])[1])
    gradient = quickly_jitted(jax.grad(lambda x: weighted(fused(x))))
    rng, tied = np.random.default_rng(1), np.ones(MODELS.get(name, MODEL).legal.shape)
    for table in rng.normal(size=tied.shape), tied:
        point = np.array([0.2, 0.6, 0.9]), table
        direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)
        expected = defined(point, direction)
        assert np.isfinite(expected).all() and np.abs(expected).max() > 1e-3
        tolerance = 1e-5 if name == "psrl" else 1e-10  # Its normal draws are rounded to float32.
        np.testing.assert_allclose(forward(point, direction)[1], expected, atol=tolerance)
        pulled = sum(map(np.vdot, gradient(point), direction))
        np.testing.assert_allclose(pulled, weighted(expected), atol=tolerance)

        if table is tied:  # A difference must not break the ties.
            direction = direction[0], tied
        below, above = (
            forward(jax.tree.map(lambda x, dx, h=h: x + h * dx, point, direction), direction)[0]
            for h in (-1e-7, 1e-7)
        )
        slope = (weighted(above) - weighted(below)) / 2e-7
        np.testing.assert_allclose(weighted(forward(point, direction)[1]), slope, rtol=1e-5)
    assert "scan engine" not in caplog.text and len(kernels) >= 3
    assert any(map(passes_over_a_table, kernels)) == (name in OVER_WHOLE_TABLES)
