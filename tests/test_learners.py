import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, control, loop
from recording import record
from scipy import stats

import jaxrl_tabular as jt

MODEL = Model.random(5)
LEARNERS = {
    "q-learning": lambda size: control(jt.QLearning, size),
    "sarsa": lambda size: control(jt.Sarsa, size),
    "td": lambda size: jt.TD(policy=MODEL.uniform_policy(), step_size=size),
}


def textbook_table(name, steps, step_size):
    table = np.zeros(7, np.float32) if name == "td" else np.where(MODEL.legal, 0, -np.inf)
    table, step_size, discount = (
        np.float32(table),
        np.float32(step_size),
        np.float32(MODEL.discount),
    )
    for step in steps:
        entry = step.state if name == "td" else (step.state, step.action)
        following = table[step.next_state]
        if name != "td":
            following = following[step.next_action] if name == "sarsa" else following.max()
        target = step.reward if step.terminated else step.reward + discount * following
        table[entry] += step_size * (target - table[entry])
    return table


@pytest.mark.parametrize("name", LEARNERS)
def test_a_numpy_loop_over_the_same_transitions_gives_the_same_table(name, engine):
    run, steps = record(MODEL.mdp(), LEARNERS[name](0.3), steps=3000, engine=engine)
    table = run.values if name == "td" else run.q
    np.testing.assert_array_equal(table, textbook_table(name, steps, 0.3))

    assert any(step.truncated for step in steps) and any(step.terminated for step in steps)
    for step, following in itertools.pairwise(steps):
        assert MODEL.legal[step.state, step.action]
        assert step.truncated == (step.time == MODEL.time_limit - 1)
        if step.terminated or step.truncated:
            assert following.time == 0 and MODEL.start[following.state] > 0
        else:
            assert (following.state, following.time) == (step.next_state, step.time + 1)
            assert name != "sarsa" or following.action == step.next_action


@pytest.mark.parametrize("name", LEARNERS)
def test_the_mean_table_reaches_the_learners_own_target(name):
    expected = {
        "q-learning": MODEL.q_of(MODEL.optimal_values()),
        "sarsa": MODEL.q_of(MODEL.optimal_values(epsilon=0.3)),
        "td": MODEL.values_of(MODEL.uniform_policy()),
    }[name]
    setup = lambda: (MODEL.mdp(), LEARNERS[name](0.002))  # noqa: E731
    results = jt.sweep(setup, {}, seeds=64, steps=2_000_000, metrics=(), tables=True)
    mean = results["values" if name == "td" else "q"].mean("seed").values
    reached = MODEL.reachable(MODEL.legal)
    # The three targets lie over ten times this far apart.
    np.testing.assert_allclose(mean[reached], expected[reached], atol=0.04)


@pytest.mark.parametrize("epsilon", [0.0, 0.3, 1.0])
def test_epsilon_greedy_shares_ties_and_never_takes_an_illegal_action(epsilon):
    q = jnp.array([-jnp.inf, 2.0, 1.0, -jnp.inf, 2.0, -jnp.inf])
    expected = (
        epsilon * np.array([0, 1, 1, 0, 1, 0]) / 3
        + (1 - epsilon) * np.array([0, 1, 0, 0, 1, 0]) / 2
    )
    keys = jax.vmap(jax.random.key)(jnp.arange(30_000))
    actions = jax.vmap(jt.EpsilonGreedy(epsilon=epsilon).select, (None, 0))(q, keys)
    counts = np.bincount(actions, minlength=6)[expected > 0]
    assert counts.sum() == 30_000
    assert stats.chisquare(counts, 30_000 * expected[expected > 0]).pvalue > 1e-4


def test_epsilon_greedy_stays_legal_in_a_table_that_has_diverged():
    keys = jax.random.split(jax.random.key(0), 100)
    q = jnp.array([-jnp.inf, jnp.nan, 1.0, -jnp.inf])
    assert set(jax.vmap(jt.EpsilonGreedy().select, (None, 0))(q, keys).tolist()) == {1, 2}


def test_random_ties_let_every_seed_find_the_goal():
    mdp = jt.from_gymnasium("FrozenLake-v1", discount=0.99, is_slippery=False)
    results = jt.sweep(
        lambda: (mdp, control(step_size=0.5, epsilon=0.1)),
        {},
        seeds=40,
        steps=8000,
        metrics=(),
        tables=True,
    )
    assert (results["q"].sel(state=0).max("action") > 0).all()


@pytest.mark.parametrize(
    "learner", [control(), control(jt.Sarsa), jt.TD(policy=[0], step_size=0.2)]
)
def test_a_time_limit_does_not_stop_the_bootstrap(learner):
    run = jt.train(loop(0.99, time_limit=10), learner, steps=20_000, metrics=["episodes"])
    assert run.metrics["episodes"][-1] == 2000
    np.testing.assert_allclose(run.values, 100, rtol=1e-4)


def test_exploring_and_slipping_are_independent():
    def slippery(pay):
        return [(1 / 3, 0, pay + 0.5, True), (2 / 3, 0, pay, True)]

    mdp = jt.from_outcomes([[slippery(9), slippery(-9)]], discount=0.9)
    _, steps = record(mdp, control(epsilon=0.1), steps=60_000)
    slips = [step.reward == -8.5 for step in steps if step.action == 1]
    assert stats.binomtest(len(slips), 60_000, 0.05).pvalue > 1e-3
    assert stats.binomtest(sum(slips), len(slips), 1 / 3).pvalue > 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jt.QLearning(step_size=-0.1), "step_size must be between 0 and 1"),
        (lambda: jt.Sarsa(step_size=1.5), "step_size must be between 0 and 1"),
        (lambda: jt.TD(policy=[0], step_size=np.nan), "step_size must be between 0 and 1"),
        (lambda: jt.EpsilonGreedy(epsilon=1.1), "epsilon must be between 0 and 1"),
        (lambda: jt.QLearning(exploration=0.1), "such as EpsilonGreedy"),
        (lambda: jt.TD(policy=[[0.5, 0.4]]), "sum to 0.9"),
        (lambda: jt.train(loop(0.9), jt.TD(policy=[0, 0]), steps=1), "there are 1 states"),
        (lambda: jt.train(loop(0.9), jt.QLearning, steps=1), "expected a learner"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
