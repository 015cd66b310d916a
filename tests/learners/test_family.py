"""Whole runs of every learner: where they end up, and that both engines take them there alike."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from family import CONTROL, ENDLESS, FAMILY, MODEL, PREDICT, TARGETS, assert_engines_agree, tables
from oracles import loop

import jaxrl_tabular as jt


@pytest.fixture(autouse=True)
def one_batch(monkeypatch):
    """So that every sweep here runs the same kernel, and one that has spare lanes."""
    monkeypatch.setenv("JAXRL_TABULAR_THREADS", "1")


target = cache(lambda name: TARGETS[name]())


@pytest.mark.parametrize("name", [name for name in FAMILY if FAMILY[name][1]])
@pytest.mark.thorough
def test_the_mean_table_reaches_the_learners_own_target(name):
    learner, goal = FAMILY[name]
    steps = {"synchronous": 20_000, "double": 600_000}.get(name, 300_000)
    mean = tables(learner, steps, seeds=40, engine="fused").mean(axis=0)
    np.testing.assert_allclose(mean, target(goal), atol=0.06)


def test_the_targets_lie_far_apart():
    q = [target(name)[MODEL.legal] for name in ("optimal", "epsilon-greedy", "boltzmann")]
    assert min(np.abs(q[i] - q[i - 1]).max() for i in range(3)) > 0.3


SIBLINGS = (
    "td",
    "n-step td",
    "td(lambda)",
    "q(lambda)",
    "monte carlo prediction",
    "exploring starts",
)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.thorough] * (x in SIBLINGS)) for x in FAMILY]
)
def test_the_engines_give_the_same_bits(name):
    assert_engines_agree([name])


@pytest.mark.parametrize(
    ("limit", "plain"),
    [
        (jt.TDLambda(**PREDICT, trace_decay=0), "td"),
        (jt.SarsaLambda(**CONTROL, trace_decay=0), "sarsa"),
        (jt.QLambda(**CONTROL, trace_decay=0), "q-learning"),
        (jt.NStepTD(**PREDICT, n=1), "td"),
        (jt.NStepSarsa(**CONTROL, n=1), "sarsa"),
        (jt.DynaQ(**CONTROL, planning_steps=0), "q-learning"),
    ],
)
def test_the_limiting_cases_are_the_one_step_learners(limit, plain):
    np.testing.assert_array_equal(tables(limit, 2000, 40), tables(FAMILY[plain][0], 2000, 40))


def test_a_run_with_loops_does_not_depend_on_its_neighbours():
    learner = FAMILY["sarsa(lambda)"][0]
    among_many = tables(learner, 2000, 40)
    for seeds in [39], range(30, 40):
        np.testing.assert_array_equal(tables(learner, 2000, seeds), among_many[list(seeds)])


@pytest.mark.parametrize(
    "make",
    [
        jt.QLearning,
        jt.Sarsa,
        jt.MonteCarloControl,
        partial(jt.MonteCarloControl, buffer_size=4),
        jt.NStepSarsa,
        jt.SarsaLambda,
    ],
)
def test_a_cut_episode_is_not_taken_for_a_complete_one(make):
    run = jt.train(loop(0.99, time_limit=10), make(step_size=0.2), steps=60_000, metrics=())
    np.testing.assert_allclose(run.values, 100, rtol=1e-4)


@pytest.mark.thorough
def test_differential_q_learning_finds_the_gain_and_is_scored_by_it():
    learner, mdp = FAMILY["differential"][0], ENDLESS.mdp()
    metrics = [*jt.METRICS, {"gain": lambda run: run.learner.gain(run.memory)}]
    options = {"steps": 400_000, "log_points": [0, 100], "tables": "all", "metrics": metrics}
    results = jt.sweep(lambda: (mdp, learner), {}, seeds=40, **options)

    values = replace(ENDLESS, discount=1 - 1e-7).optimal_values()
    best_q = replace(ENDLESS, discount=1).q_of(values - values[0])
    best = ENDLESS.gains_of(ENDLESS.greedy_policy(best_q))[0]
    np.testing.assert_allclose(results["gain"][:, -1].mean(), best, atol=0.01)
    for q, value, error in zip(
        *(
            results[name].values[:5].reshape(15, -1)
            for name in ("q", "policy_value", "value_error")
        ),
        strict=True,
    ):
        q = q.reshape(12, 3)
        expected = ENDLESS.start @ ENDLESS.gains_of(ENDLESS.greedy_policy(q))
        np.testing.assert_allclose(value, expected, atol=1e-4 * best)
        difference = q[MODEL.legal] - best_q[MODEL.legal]
        np.testing.assert_allclose(error, np.abs(difference - difference.mean()).max(), atol=1e-4)
    # Regret is what the best gain would have paid beyond the reward, up to the bias and noise.
    final = results.isel(step=-1).mean("seed")
    np.testing.assert_allclose(final["regret"], best * 400_000 - final["reward"], rtol=0.02)


@pytest.mark.thorough
def test_policy_gradients_reach_the_best_value_and_have_no_table_error():
    mdp, grid = MODEL.mdp(), {"learner": [jt.Reinforce, jt.ActorCritic]}
    options = {"seeds": 40, "steps": 100_000, "log_points": 1, "tables": True}
    results = jt.sweep(lambda learner: (mdp, learner(step_size=0.02)), grid, **options)
    assert set(results) == {"policy_value", "regret", "reward", "episodes", "action_probability"}
    best = MODEL.start @ MODEL.optimal_values()
    np.testing.assert_allclose(results["policy_value"].mean("seed"), best, rtol=0.02)
    assert (results["action_probability"].values[..., ~MODEL.legal] == 0).all()


def test_a_finite_horizon_learner_is_scored_against_that_horizon():
    horizon, steps = 4, 2000
    run = jt.train(MODEL.mdp(), jt.UCBVI(horizon=horizon), steps=steps, log_points=[1])
    assert set(run.metrics) == {"policy_value", "regret", "reward", "episodes"}
    assert run.metrics["episodes"][-1] >= steps / horizon
    values, best = np.zeros(12), np.zeros(12)
    for q in np.asarray(run.q)[::-1]:
        values = (MODEL.greedy_policy(q) * np.nan_to_num(MODEL.q_of(values), neginf=0)).sum(1)
        best = (best_q := MODEL.q_of(best)).max(axis=1)
    np.testing.assert_allclose(run.metrics["policy_value"][-1], MODEL.start @ values, rtol=1e-5)
    assert np.abs(best[:, None] - best_q - run.metrics["regret"][0]).min() < 1e-5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: jt.SarsaLambda(trace_decay=1.1),
            r"trace_decay \(lambda\) must be between 0 and 1",
        ),
        (lambda: jt.NStepSarsa(n=0), "n must be at least 1"),
        (lambda: jt.DynaQ(planning_steps=2.5), "planning_steps must be a whole number"),
        (lambda: jt.MonteCarloControl(first_visit="no"), "first_visit must be True or False"),
        (lambda: jt.MonteCarloControl(buffer_size=0), "buffer_size must be at least 1"),
        (lambda: jt.MonteCarloPrediction(policy=[[0.5, 0.4]]), "sum to 0.9"),
        (lambda: jt.QLearning(behaviour=[[0.5, 0.6]]), "sum to 1.1"),
        (lambda: jt.QLearning(behaviour=np.full((12, 3), 1 / 3)), "which is illegal"),
        (lambda: jt.QLearning(initial=np.zeros(12)), r"table of shape \(12, 3\)"),
        (lambda: jt.QLearning(initial=np.inf), "initial must be finite"),
        (lambda: jt.DifferentialQLearning(), "never ends, but this one can terminate"),
        (lambda: jt.PSRL(horizon=6), "the horizon, 6, is longer than the MDP's time limit, 5"),
        (lambda: jt.UCBVI(horizon=5, bonus=-1), "bonus must be finite and at least 0"),
        (lambda: jt.Reinforce(optimizer="adam"), "optimizer must be one of optax's"),
        (lambda: jt.ActorCritic(step_size=jt.Harmonic()), "one step_size for all states"),
        (lambda: jt.SynchronousQLearning(step_size=jt.Harmonic(over="episodes")), "no episodes"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jt.train(MODEL.mdp(), make(), steps=1, metrics=())
