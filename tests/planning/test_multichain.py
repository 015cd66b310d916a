"""Gains that differ among states, a given policy's gains, and their derivatives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model
from scipy.optimize import linprog

import jaxrl_tabular as jt

ENGINES = "native", pytest.param("xla", marks=pytest.mark.thorough)


def in_blocks(seed, states=12):
    """Moves stay in a block or go to a later one. Some blocks are cycles, which are periodic."""
    model, rng = Model.random(seed, 1, (states, 3, 2), ending=0), np.random.default_rng(seed)
    edges = np.unique([0, states, *rng.integers(states, size=states // 3)])
    for first, end in itertools.pairwise(edges):
        leaves = rng.random((end - first, 3, 2)) < rng.choice([0, 0.3])
        inside = rng.integers(first, end, size=leaves.shape)
        if rng.random() < 0.3:
            inside[:] = np.roll(np.arange(first, end), 1)[:, None, None]
        model.next_state[first:end] = np.where(
            leaves, rng.integers(first, states, size=leaves.shape), inside
        )
    return model


def best_gains(model):
    """The least g with g >= P g and g + h >= r + P h (Puterman, 1994, section 9.3)."""
    states, actions = model.legal.shape
    chains = [model.chain(np.eye(actions)[np.full(states, a)]) for a in range(actions)]
    onward, reward = (np.stack(x, axis=1)[model.legal] for x in zip(*chains, strict=True))
    own = np.eye(states)[np.nonzero(model.legal)[0]]
    rows = np.block([[onward - own, 0 * own], [-own, onward - own]])
    objective = np.repeat([1, 0], states)
    return linprog(objective, rows, np.append(0 * reward, -reward), bounds=(None, None)).x[:states]


def assert_earns(found, model, weights):
    gains, bias = model.gains_of(weights), np.float64(found.bias)
    assert abs(found.gains - gains).max() <= found.error_bound + 1e-13 <= 1e-4
    assert abs(found.gain - model.start @ gains) <= found.error_bound + 1e-13
    q, size = model.q_of(bias) - gains[:, None], 1e-5 * (1 + abs(bias).max())
    np.testing.assert_allclose(found.q, q, atol=size)
    np.testing.assert_allclose((weights * np.where(weights > 0, q, 0)).sum(1), bias, atol=size)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_best_gains_match_the_linear_program(engine):
    differing = 0
    for seed in range(30):
        model = in_blocks(seed)
        found, right = jt.average_reward(model.mdp(), engine=engine), best_gains(model)
        assert abs(found.gains - right).max() <= found.error_bound + 1e-9
        assert_earns(found, model, np.eye(3)[found.policy])
        differing += np.ptp(right) > 1e-3
    assert differing >= 20


@pytest.mark.parametrize("engine", ENGINES)
def test_a_given_policy_has_the_gains_of_its_chain(engine):
    for seed in range(15):
        model = in_blocks(seed)
        found = jt.average_reward(model.mdp(), policy=model.uniform_policy(), engine=engine)
        assert_earns(found, model, model.uniform_policy())


@pytest.mark.thorough
def test_large_parts_meet_a_tight_tolerance(x64):
    model = in_blocks(3, 300)
    model.next_state[:200] = np.random.default_rng(0).integers(200, size=(200, 3, 2))
    model.next_state[0, :, 0] = 250
    found = jt.average_reward(model.mdp(), tolerance=1e-10)
    np.testing.assert_allclose(found.gains, best_gains(model), atol=1e-8)
    assert found.error_bound <= 1e-10
    assert_earns(found, model, np.eye(3)[found.policy])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rare_leak_decides_the_gain_and_a_penalty_does_not(engine):
    def leaking(state, reward, to):
        return [(1 - 1e-7, state, reward, False), (1e-7, to, reward, False)]

    outcomes = [
        [leaking(0, 9, 3), [(1, 0, 1, False)]],  # The larger reward is lost in the end.
        [leaking(1, -9, 2), [(1, 1, -1e30, False)]],
        [[(1, 2, 2, False)], []],
        [[(1, 3, 0.1, False)], []],
    ]
    found = jt.average_reward(jt.from_outcomes(outcomes, discount=1), engine=engine)
    assert abs(found.gains - np.array([1, 2, 2, 0.1])).max() <= found.error_bound <= 1e-5
    assert found.policy[:2].tolist() == [1, 0]


def test_gains_may_fall_below_the_smallest_float():
    states, up = np.arange(1000), np.array([0.3, 0.45])
    next_state = (states[:, None, None] + np.array([[1, -1]] * 2)).clip(0, 999)
    next_state[[0, -1]] = states[[0, -1], None, None]
    ruin = jt.MDP(
        next_state=next_state,
        probability=np.broadcast_to(np.stack([up, 1 - up], axis=1), next_state.shape),
        reward=np.outer(states == 999, [1, 1]),
        discount=1,
    )
    found, odds = jt.average_reward(ruin), 0.55 / 0.45
    assert abs(found.gains - (odds**states - 1) / (odds**999 - 1)).max() <= found.error_bound < 1e-5


def test_an_average_reward_learner_is_not_scored_against_several_gains():
    apart = jt.from_outcomes([[[(1, 0, 1, False)]], [[(1, 1, 2, False)]]], discount=1)
    with pytest.raises(
        jt.ConvergenceError, match="state 0 cannot earn as much per step as state 1"
    ):
        jt.train(apart, jt.DifferentialQLearning(), steps=10)


@pytest.mark.thorough
def test_two_derivatives_by_a_policy_match_differences(x64):
    model = in_blocks(2)
    tilt = np.random.default_rng(0).normal(size=model.legal.shape)

    def policy(step):
        return jax.nn.softmax(jnp.where(model.legal, step * tilt, -np.inf))

    def gain(step):
        return jt.average_reward(model.mdp(), policy(step)).gain

    right = [model.start @ model.gains_of(np.asarray(policy(x))) for x in (-1e-4, 0, 1e-4)]
    slope, curvature = jax.jit(lambda x: jax.jvp(jax.grad(gain), (x,), (1.0,)))(0.0)
    assert np.ptp(model.gains_of(model.uniform_policy())) > 0.1
    assert slope == pytest.approx((right[2] - right[0]) / 2e-4, rel=1e-6)
    assert curvature == pytest.approx(np.diff(right, 2)[0] / 1e-8, rel=1e-3)


@pytest.mark.thorough
def test_the_gain_has_no_derivative_where_a_closed_class_begins_to_leak():
    def solved(leak):
        P = jnp.array([[[1 - leak, leak]], [[0, 1]]])
        return jt.average_reward(jt.from_dense(P, [[1], [2]], layout="SAS", discount=1))

    forward = jax.jit(jax.jacfwd(lambda x: (solved(x).gain, solved(x).bias[1])))
    assert np.isnan(forward(0.0)).all()
    assert abs(jax.grad(lambda x: solved(x).gain)(0.0)) > 1e29
    np.testing.assert_allclose(forward(0.5), [0, -1 / 0.5**2], atol=1e-5)  # The bias is 1 / leak.
