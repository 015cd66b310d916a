import itertools

import jax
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


def test_a_subclass_sees_the_state_in_which_an_episode_terminates():
    class Shaped(jt.QLearning):
        def update(self, memory, transition, key):
            reward = transition.reward + transition.next_state
            return super().update(memory, transition.replace(reward=reward), key)

    mdp = jt.from_outcomes([[[(1, 1, 0, True)]]] * 2, discount=0.5, start=0)
    assert jt.train(mdp, Shaped(step_size=1), steps=3, metrics=()).q[0, 0] == 1


def test_a_row_of_numpy_numbers_gets_no_illegal_action():
    keys, rule = jax.random.split(jax.random.key(0), 50), jt.EpsilonGreedy(epsilon=1)
    assert set(
        jax.vmap(lambda key: rule.select(np.array([1, -np.inf, 0]), key))(keys).tolist()
    ) == {0, 2}
    assert jt.EpsilonGreedy(epsilon=0).select(np.array([1, 3, 0]), keys[0]) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jt.QLearning(alpha=0.1), "takes these keywords: step_size, initial, exploration"),
        (lambda: jt.EpsilonGreedy(0.1), "takes these keywords: epsilon"),
        (lambda: jt.TD(policy=np.full((4, 50), 0.25)), "so transpose it"),
    ],
)
def test_a_newcomers_mistake_gets_a_hint(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.thorough
@pytest.mark.parametrize("make", [jt.TD, jt.NStepTD, jt.TDLambda, jt.MonteCarloPrediction])
def test_a_learner_made_before_x64_mode_began_predicts_in_float64(make):
    def values(learner):
        return jt.train(MODEL.mdp(), learner, steps=300, metrics=()).values

    early = make(policy=MODEL.uniform_policy(), step_size=0.5)
    with jax.enable_x64(True):
        found = values(early)
        assert found.dtype == np.float64
        np.testing.assert_array_equal(found, values(make(policy=early.policy, step_size=0.5)))
