"""Exploration rules, schedules and first tables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import loop
from recording import record
from scipy import stats

import jaxrl_tabular as jt

INF = np.inf


@jax.jit
def choices(rule, q):
    keys = jax.vmap(jax.random.key)(jnp.arange(30_000))
    actions = jax.vmap(rule.select, (None, 0))(q, keys)
    return jnp.bincount(actions, length=len(q)), rule.probabilities(q)


@pytest.mark.parametrize(
    ("rule", "q", "weights"),
    [
        (jt.EpsilonGreedy(epsilon=0), [-INF, 2, 1, 2], [0, 1, 0, 1]),
        (jt.EpsilonGreedy(epsilon=0.3), [-INF, 2, 1, 2], [0, 0.45, 0.1, 0.45]),
        (jt.EpsilonGreedy(epsilon=1), [-INF, 2, 1, 2], [0, 1, 1, 1]),
        (jt.EpsilonGreedy(epsilon=0.1), [-INF, np.nan, 1, -INF], [0, 1, 1, 0]),
        (jt.Softmax(temperature=0), [1, 2, 2, -INF], [0, 1, 1, 0]),
        (jt.Softmax(temperature=1e-6), [1, 2, 2, -INF], [0, 1, 1, 0]),
        (jt.Softmax(temperature=1e-6), [100, 200, 200, -INF], [0, 1, 1, 0]),
        (jt.Softmax(temperature=0.01), [1, 2, 2, -INF], [0, 1, 1, 0]),
        (jt.Softmax(temperature=0.5), [1, 2, -INF, 2], np.exp([2, 4, -INF, 4])),
        (jt.Softmax(temperature=INF), [1, 2, 2, -INF], [1, 1, 1, 0]),
        (jt.Softmax(temperature=1), [-INF, np.nan, 1, -INF], [0, 1, 1, 0]),
    ],
)
def test_rules_share_ties_and_never_take_an_illegal_action(rule, q, weights):
    expected = np.divide(weights, np.sum(weights))
    counts, probabilities = map(np.asarray, choices(rule, np.float32(q)))
    np.testing.assert_allclose(probabilities, expected, rtol=1e-6, atol=1e-30)
    assert counts[expected > 0].sum() == 30_000
    assert stats.chisquare(counts[expected > 0], 30_000 * expected[expected > 0]).pvalue > 1e-4


def test_ucb_tries_each_legal_action_and_then_takes_the_highest_bound():
    arms = [[(0.5, 0, mean + 1, True), (0.5, 0, mean - 1, True)] for mean in (0.1, 0.3, 0.6)]
    learner = jt.QLearning(step_size=jt.Harmonic(), exploration=jt.UCB(bonus=2))
    _, steps = record(jt.from_outcomes([[[], *arms]], discount=0.9), learner, steps=300)
    assert {step.action for step in steps[:3]} == {1, 2, 3}
    visits, paid = np.zeros(3), np.zeros(3)
    for time, step in enumerate(steps):
        if time >= 3:
            bounds = paid / visits + 2 * np.sqrt(np.log(time + 1) / visits)
            assert bounds[step.action - 1] > bounds.max() - 1e-5
        visits[step.action - 1] += 1
        paid[step.action - 1] += step.reward


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (jt.Linear(start=0.9, end=0.1, duration=4), [0.9, 0.7, 0.3, 0.1]),
        (jt.Exponential(end=0.2, half_life=1), [1, 0.6, 0.3, 0.2 + 0.8 / 256]),
        (jt.Harmonic(), [1, 1 / 2, 1 / 4, 1 / 9]),
        (jt.Polynomial(start=0.5, power=2, scale=2), [0.5, 2 / 9, 0.08, 0.02]),
        (jt.Constant(start=0.3), [0.3] * 4),
    ],
)
def test_the_values_of_schedules(schedule, expected):
    np.testing.assert_allclose(
        jax.jit(type(schedule).__call__)(schedule, np.array([0, 1, 3, 8])), expected, 1e-6
    )


@pytest.mark.parametrize(
    ("over", "counts"),
    [("steps", [0, 2, 4]), ("episodes", [0, 0, 1]), ("visits", [0, 1, 2])],
)
def test_a_schedule_counts_what_it_is_told_to(over, counts):
    """Two states take turns, in episodes of three steps. The first state pays 1, 2 and 3."""
    rows = {
        "state": [0, 1, 0, 1, 0],
        "action": [0] * 5,
        "reward": [1, 0, 2, 0, 3],
        "next_state": [1, 0, 1, 0, 1],
        "terminated": [False, False, True, False, False],
    }
    learner, expected = jt.QLearning(step_size=jt.Harmonic(start=0.5, over=over)), 0.0
    for reward, count in zip([1, 2, 3], counts, strict=True):
        expected += 0.5 / (1 + count) * (reward - expected)
    run = jt.replay(learner, rows, shape=(2, 1), discount=0)
    np.testing.assert_allclose(run.q[0, 0], expected, 1e-6)


@pytest.mark.parametrize("over", ["steps", "visits"])
def test_exploration_follows_its_schedule(over):
    """In one state of two, which take turns, the second action loses 1."""
    choice = [[(1, 1, 0, False)], [(1, 1, -1, False)]]
    mdp = jt.from_outcomes([choice, [[(1, 0, 0, False)], []]], discount=0, start=0)
    rule = jt.EpsilonGreedy(epsilon=jt.Linear(duration=1000, over=over))
    results = jt.sweep(
        lambda: (mdp, jt.QLearning(exploration=rule)), {}, seeds=64, steps=4000, metrics=["reward"]
    )
    np.testing.assert_allclose(
        results["reward"][:, -1].mean(), -125 * (1 + (over == "visits")), 0.03
    )


@pytest.mark.parametrize(
    ("rewards", "mean"),
    [(np.tile([100] * 9 + [101], 100_000), 100.1), (np.repeat([100, 101], 500_000), 100.5)],
)
def test_a_sample_average_does_not_stall_in_float32(rewards, mean):
    zeros = np.zeros(len(rewards), int)
    rows = {"state": zeros, "action": zeros, "next_state": zeros, "terminated": zeros + 1}
    for make in jt.TD, jt.MonteCarloPrediction, jt.TDLambda:
        learner = make(policy=[0], step_size=jt.Harmonic())
        run = jt.replay(learner, rows | {"reward": rewards}, loop(0.9))
        np.testing.assert_allclose(run.values, mean, rtol=2e-7)


def test_step_sizes_that_look_like_faults_are_not(precision):
    def setup(power):
        return loop(0.99), jt.QLearning(step_size=jt.Polynomial(power=power))

    results = jt.sweep(setup, {"power": [1, 0.6]}, seeds=1, steps=10**6, metrics=(), tables=True)
    np.testing.assert_allclose(results["q"].values.ravel(), [13.41, 99.81], atol=0.005)


def test_a_constant_step_keeps_its_noise():
    coin = jt.from_outcomes([[[(0.5, 0, 0, True), (0.5, 0, 1, True)]]], discount=0.9)
    options = {"seeds": 4000, "steps": 50, "metrics": (), "tables": True}
    q = jt.sweep(lambda: (coin, jt.QLearning(step_size=0.8)), {}, **options)["q"]
    np.testing.assert_allclose([q.mean(), q.std()], [0.5, (0.8 / 1.2) ** 0.5 / 2], atol=0.02)


def test_a_gradient_survives_a_temperature_that_reaches_zero(x64):
    def total(size):
        rule = jt.Softmax(temperature=jt.Linear(duration=10))
        learner = jt.ExpectedSarsa(step_size=size, exploration=rule)
        rows = {"state": [0] * 20, "action": [0, 1] * 10, "reward": [1, 2] * 10}
        rows |= {"next_state": [0] * 20, "terminated": [False] * 20}
        return jt.replay(learner, rows, shape=(1, 2), discount=0.9).q.sum()

    np.testing.assert_allclose(jax.grad(total)(0.3), (total(0.3001) - total(0.2999)) / 2e-4, 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("point", [(0.5, 0.5, 0.9), (0, 0.5, 0.9), (1e-20, 0.5, 0.9), (0.5, 0, 0)])
def test_the_derivatives_of_traces_are_right_where_a_trace_is_zero(point, replacing, x64):
    """Three steps, of which the last pays 1. Each earlier state gets a share of that error."""

    def values(point):
        decay, size, discount = point
        learner = jt.TDLambda(
            policy=[0] * 3, step_size=size, trace_decay=decay, replacing=replacing
        )
        rows = {"state": [0, 1, 2], "action": [0] * 3, "reward": [0, 0, 1], "next_state": [1, 2, 2]}
        return jt.replay(
            learner, rows | {"terminated": [0, 0, 1]}, shape=(3, 1), discount=discount
        ).values

    def exact(point):
        decay, size, discount = point
        return size * jnp.stack([(decay * discount) ** 2, decay * discount, 1])

    for derivative in jax.jacfwd, jax.jacrev, jax.hessian:
        found, expected = (derivative(f)(np.array(point, float)) for f in (values, exact))
        np.testing.assert_allclose(found, expected, atol=1e-12)


def repeated(count, reward):
    return {"state": [0] * count, "action": [0] * count, "reward": [reward] * count} | {
        "next_state": [0] * count,
        "terminated": [True] * count,
    }


def test_repeated_pairs_are_updated_one_after_another():
    run = jt.replay(jt.QLearning(step_size=0.1), repeated(30, 1), loop(0.9))
    np.testing.assert_allclose(run.q, 1 - 0.9**30, 1e-6)


@pytest.mark.parametrize("initial", [5, np.full((1, 1), 5), [[5]]])
def test_a_whole_number_start_still_learns_fractions(initial):
    assert (
        jt.replay(jt.QLearning(step_size=0.5, initial=initial), repeated(1, 6), loop(0.9)).q == 5.5
    )


def test_a_result_can_be_the_next_runs_first_table():
    mdp = jt.from_outcomes([[[(1, 1, 2, True)], []], [[], []]], discount=0.9, start=0)
    first = [[1.0, -INF], [-INF, -INF]]
    run = jt.train(mdp, jt.QLearning(step_size=0.5, initial=first), steps=1, metrics=())
    np.testing.assert_array_equal(run.q, [[1.5, -INF], [-INF, -INF]])
    assert not run.diverged


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jt.Softmax(temperature=-1), "temperature must be at least 0, not -1"),
        (lambda: jt.Softmax(temperature=np.nan), "temperature must be at least 0"),
        (lambda: jt.EpsilonGreedy(epsilon=jt.Harmonic(start=2)), "the start of epsilon must be"),
        (lambda: jt.QLearning(step_size=lambda n: 1 / n), "a number or a schedule such as"),
        (lambda: jt.Linear(duration=0), "duration must be one positive number"),
        (lambda: jt.Harmonic(over="time"), "over must be one of steps, episodes, visits"),
        (lambda: jt.Exponential(end=-1, half_life=3), "end must be finite and at least 0"),
        (lambda: jt.Reinforce(optimizer=optax.scale_by_adam), "such as optax.adam"),
        (
            lambda: jt.train(loop(0.9), jt.MonteCarloControl(exploring_starts=True), steps=1),
            "need episodes that end",
        ),
        (lambda: jt.UCB().select(jnp.zeros(2), jax.random.key(0)), r"at\(clock, state\)"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
