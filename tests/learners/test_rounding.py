"""Rounding must not pass for a property of an algorithm."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from oracles import Model, control, loop

import jaxrl_tabular as jt

THOROUGH = pytest.mark.thorough


def rounded(number):
    return float(np.float32(number))


def final(mdp, learner, steps, **options):
    run = jt.train(mdp, learner, steps=steps, metrics=(), **options)
    return np.asarray(run.values)


@pytest.mark.parametrize(
    ("discount", "size", "reward"),
    [
        (0.999, 0.01, 1),
        (0.999, 0.001, 1),
        (0.99, 1e-5, 1),
        (0.9999, 1, 1.03),  # Only the target's own rounding is left.
        (0.99, 0.09, 1.3),  # Just large enough for plain arithmetic, with V just past 128
        (0, 1e-5, 1.03),
    ],
)
def test_a_constant_step_reaches_the_fixed_point(discount, size, reward):
    steps = int(13 / size / (1 - discount))  # It leaves exp(-13), or 2e-6.
    found = final(loop(discount, reward), jt.QLearning(step_size=size), steps)
    np.testing.assert_allclose(found, reward / (1 - rounded(discount)), rtol=1e-4)


def ring(discount, **options):
    """Three states in turn, with three equal actions each."""
    outcomes = [[[(1, (s + 1) % 3, pay, False)]] * 3 for s, pay in enumerate([0.7, 1.1, 1.3])]
    onward = rounded(discount) * np.roll(np.eye(3), 1, axis=1)
    values = np.linalg.solve(np.eye(3) - onward, [0.7, 1.1, 1.3])
    return jt.from_outcomes(outcomes, discount=discount, **options), values


ANY = {"exploration": jt.EpsilonGreedy(epsilon=0.7)}
LEARNERS = {
    jt.ExpectedSarsa: ANY,
    jt.MonteCarloControl: ANY,
    jt.SarsaLambda: ANY,
    jt.TD: {"policy": [0] * 3},
    jt.Sarsa: ANY,
    jt.DoubleQLearning: ANY,
    jt.DynaQ: ANY,
    jt.NStepSarsa: ANY,
    jt.QLambda: ANY,
    jt.SynchronousQLearning: {},
}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "make", [pytest.param(x, marks=[THOROUGH] * (i > 2)) for i, x in enumerate(LEARNERS)]
)
def test_every_learner_of_a_table_reaches_its_fixed_point(make):
    mdp, values = ring(0.999, time_limit=5)
    learner = make(step_size=0.005, initial=1000, **LEARNERS[make])
    np.testing.assert_allclose(final(mdp, learner, 50_000_000), values, rtol=3e-5)


def test_a_schedule_is_not_stopped_by_the_rounding_of_its_target():
    mdp, values = ring(0.9999)
    found = final(mdp, jt.TD(policy=[0] * 3, step_size=jt.Constant(start=0.5)), 2_000_000)
    np.testing.assert_allclose(found, values, rtol=1e-5)


@pytest.mark.thorough
def test_long_episodes_at_discount_1_reach_their_fixed_point():
    """Each of 2,000 states pays the same, and leads to the next."""
    line = [[[(1, min(s + 1, 1999), 0.53, s == 1999)]] for s in range(2000)]
    mdp = jt.from_outcomes(line, discount=1, start=0)
    found = final(mdp, jt.QLearning(step_size=0.05), 100_000_000)
    np.testing.assert_allclose(found, 0.53 * np.arange(2000, 0, -1), rtol=0, atol=1e-2)


@pytest.mark.thorough
def test_a_critic_and_a_policy_go_on_learning_at_a_small_step():
    """The gap d between the preferences follows d' = 2 size gap p (1 - p), so d + sinh d grows."""
    bandit = jt.from_outcomes([[[(1, 0, 100.01, True)], [(1, 0, 100, True)]]], discount=0.9)
    steps, size, gap = 200_000_000, 1e-5, rounded(100.01) - 100
    run = jt.train(bandit, jt.ActorCritic(step_size=size), steps=steps, metrics=())
    difference = np.subtract(*np.log(np.float64(run.action_probability[0])))
    # The critic follows the last few rewards, which does not bias the gradient.
    np.testing.assert_allclose(difference + np.sinh(difference), size * gap * steps, rtol=0.02)

    run = jt.train(loop(0.999), jt.ActorCritic(critic_step_size=0.01), steps=2e6, metrics=())
    np.testing.assert_allclose(run.memory.critic.values, 1 / (1 - rounded(0.999)), rtol=1e-5)


@pytest.mark.thorough
def test_differential_q_learning_reaches_the_gain_beside_large_values():
    learner = jt.DifferentialQLearning(step_size=1e-4, initial=1000)
    run = jt.train(ring(0.5)[0], learner.replace(**ANY), steps=20_000_000, metrics=())
    np.testing.assert_allclose(learner.gain(run.memory), 3.1 / 3, rtol=1e-4)


@pytest.mark.parametrize(
    "make", [jt.QLearning, *(pytest.param(x, marks=THOROUGH) for x in list(LEARNERS)[:3])]
)
def test_a_run_has_the_same_bits_whether_or_not_its_neighbours_are_compensated(make, engine):
    mdp, sizes = Model.random(0, shape=(20, 3, 3)).mdp(), [0.2, 0.001]
    options = {"steps": 2000, "metrics": ()}
    alone = [jt.train(mdp, control(make, size), engine="fused", **options).q for size in sizes]

    options["engine"] = engine
    swept = jt.sweep(
        lambda size: (mdp, control(make, size)), {"size": sizes}, seeds=3, tables=True, **options
    )
    np.testing.assert_array_equal(swept["q"].sel(seed=0), alone)
    mapped = jax.vmap(lambda size: jt.train(mdp, control(make, size), **options).q)
    np.testing.assert_array_equal(mapped(np.float32(sizes)), alone)


def assert_regret(mdp, gaps, learner=None, transform=lambda function: function):
    """The regret of uniform play must be the gaps of the pairs that it visited."""
    learner = learner or jt.QLearning(exploration=jt.EpsilonGreedy(epsilon=1))

    def regret_and_visits(mdp):
        run = jt.train(mdp, Counting(inner=learner), steps=3000, metrics=["regret"], log_points=1)
        return run.metrics["regret"][-1], run.memory[1]

    regret, visits = transform(regret_and_visits)(mdp)
    expected = (np.where(visits > 0, gaps, 0) * visits).sum()
    assert expected > 0
    np.testing.assert_allclose(regret, expected, rtol=1e-3)


class Counting(jt.Wrapper):
    """Acts uniformly, and counts the visits to each pair."""

    def init(self, task, key):
        return self.inner.init(task, key), np.zeros(task.legal.shape, np.int32)

    def inner_memory(self, memory):
        return memory[0]

    def act(self, memory, observation, key):
        return jax.random.categorical(key, jax.numpy.log(observation.legal))

    def update(self, memory, transition, key):
        return memory[0], memory[1].at[transition.state, transition.action].add(1)


@pytest.mark.parametrize("discount", [0.99, 0.999])
@pytest.mark.parametrize("less", [999.99, float(np.nextafter(np.float32(1000), 0))])
def test_regret_keeps_a_gap_below_the_last_digit_of_the_values(discount, less):
    mdp = jt.from_outcomes([[[(1, 0, less, False)], [(1, 0, 1000, False)]]], discount=discount)
    assert_regret(mdp, [[1000 - rounded(less), 0]])


def close_choices(discount, ending=0.0):
    """Mean rewards near 1,000 that differ by about 0.001, with probabilities that are exact."""
    rng, model = np.random.default_rng(1), Model.random(1, rounded(discount), (9, 3, 3), 0, None)
    model.probability = rng.permuted(np.broadcast_to([0.5, 0.375, 0.125], (9, 3, 3)), axis=2)
    model.terminated = (model.probability == 0.125) & bool(ending)
    model.reward = np.float64(np.float32(1000 + 0.001 * model.reward))
    model.reward += np.select([model.probability == 0.5, model.probability == 0.125], [64, -256])
    model.reward = np.float64(np.float32(model.reward))
    return model


def centred(model):
    """The same gaps from values that are small, so that float64 has digits to spare."""
    return replace(model, reward=model.reward - 1000)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("discount", "transform"),
    [
        (0.999, lambda function: function),
        (1, lambda function: function),
        (0.999, jax.jit),
        (1, jax.jit),
    ],
)
def test_regret_is_right_where_close_actions_lead_to_different_states(discount, transform):
    model = close_choices(discount, ending=discount == 1)
    values = centred(model).optimal_values()
    gaps = values[:, None] - centred(model).q_of(values)
    assert_regret(model.mdp(), gaps, transform=transform)


@pytest.mark.thorough
def test_regret_is_right_for_average_reward():
    model = close_choices(0.5)
    values = replace(centred(model), discount=1 - 1e-7).optimal_values()
    q = replace(centred(model), discount=1).q_of(values - values[0])
    assert_regret(model.mdp(), q.max(axis=1, keepdims=True) - q, jt.DifferentialQLearning())


def test_regret_is_right_over_a_horizon():
    mdp = jt.from_outcomes([[[(1, 0, 999.99, False)], [(1, 0, 1000, False)]]], discount=1)
    assert_regret(mdp, [[1000 - rounded(999.99), 0]], jt.UCBVI(horizon=500))


def test_regret_at_discount_1_counts_idling_as_worth_0():
    """State 0 may idle, or pay to reach state 1, which may idle or end for one of two rewards."""
    stay, close = [(1, 1, 0, False)], rounded(999.99)
    outcomes = [
        [[(1, 0, 0, False)], [(1, 1, -1000.5, False)], []],
        [stay, [(1, 1, 1000, True)], [(1, 1, 999.99, True)]],
    ]
    mdp = jt.from_outcomes(outcomes, discount=1, start=0)
    assert_regret(mdp, [[0, 0.5, 0], [0, 0, 1000 - close]])
