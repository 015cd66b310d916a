"""Finite horizons, average reward, entropy, and the pieces beneath the solvers."""

import jax
import numpy as np
import pytest
from oracles import Model, loop
from scipy.special import logsumexp, softmax

import jaxrl_tabular as jt
from jaxrl_tabular import envs


def ring(rewards):
    rows = [[[(1, (s + 1) % len(rewards), r, False)]] for s, r in enumerate(rewards)]
    return jt.from_outcomes(rows, discount=0.9, start=0)


def test_within_a_time_limit_the_best_policy_depends_on_time():
    mdp = envs.frozenlake_4x4(discount=1)
    best = jt.finite_horizon(mdp)
    np.testing.assert_allclose(best.values[0, 0], 0.744190, atol=1e-6)
    np.testing.assert_allclose(
        jt.finite_horizon(mdp, policy=best.policy[0]).values[0, 0], 0.740165, atol=1e-6
    )
    np.testing.assert_allclose(jt.solve(mdp).values[0], 0.823529, atol=1e-6)


@pytest.mark.parametrize("discount", [0.5, 1])
def test_backward_induction_matches_numpy(discount):
    for seed in range(10):
        model, values = Model.random(seed, discount), np.arange(7) / 3
        found = jt.finite_horizon(model.mdp(), 30, final_values=values)
        assert found.converged
        for step in reversed(range(30)):
            q = model.q_of(values)
            values = q.max(1)
            assert np.abs(found.values[step] - values).max() <= found.error_bound
            np.testing.assert_allclose(q[np.arange(7), found.policy[step]], values, atol=1e-5)


def test_a_long_horizon_loses_no_digits():
    found = jt.finite_horizon(loop(1, reward=0.1), 100_000)
    assert abs(found.values[0, 0] - 10_000) <= found.error_bound <= 1


def test_a_periodic_chain_has_a_gain_and_a_bias():
    found = jax.jit(jt.average_reward)(ring([3, 0, 0]))
    assert found.converged and abs(found.gain - 1) <= found.error_bound
    assert np.abs(found.bias - np.array([0, -2, -1])).max() <= found.bias_error_bound <= 1e-4


@pytest.mark.thorough
def test_equal_gains_leave_the_bias_open_and_an_end_is_refused():
    apart = jt.from_outcomes([[[(1, 0, 1, False)]], [[(1, 1, 1, False)]]], discount=0.9)
    equal = jt.average_reward(apart)
    assert abs(equal.gain - 1) <= equal.error_bound and equal.bias_error_bound == np.inf
    with pytest.raises(ValueError, match="never ends"):
        jt.average_reward(jt.from_outcomes([[[(1, 0, 1, True)]]], discount=0.9))


@pytest.mark.parametrize("temperature", [1e-3, 1.0, 50.0])
def test_soft_value_iteration_matches_numpy(temperature):
    for seed, discount in enumerate([0.5, 0.9, 0.99, 0.99]):
        model, values = Model.random(seed, discount, ending=0.1 * (seed % 2)), np.zeros(7)
        for _ in range(3000):
            values = temperature * logsumexp(model.q_of(values) / temperature, axis=1)
        found = jt.soft_value_iteration(model.mdp(), temperature=temperature)
        assert np.abs(found.values - values).max() <= found.error_bound
        np.testing.assert_allclose(
            found.policy, softmax(model.q_of(values) / temperature, 1), atol=1e-3
        )
    with pytest.raises(ValueError, match="discount below 1"):
        jt.soft_value_iteration(loop(1))


def test_the_pieces_match_numpy():
    model, values = Model.random(0), np.arange(7.0)
    mdp, q, policy = model.mdp(), model.q_of(values), model.uniform_policy()
    mean = (np.where(model.legal, q, 0) * policy).sum(1)
    np.testing.assert_allclose(jt.action_values(mdp, values), q, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jt.bellman_backup)(mdp, values), q.max(1), rtol=1e-5)
    np.testing.assert_allclose(jt.bellman_backup(mdp, values, policy), mean, rtol=1e-5)
    np.testing.assert_allclose(jt.state_values(q, policy), mean, rtol=1e-5)
    np.testing.assert_array_equal(jt.greedy_policy(q), q.argmax(1))
    np.testing.assert_array_equal(
        jt.greedy_policy([[1, -np.inf, 1]], share_ties=True), [[0.5, 0, 0.5]]
    )


@pytest.mark.parametrize("discount", [0.9, 1])
def test_occupancy_solves_the_flow_equations(discount):
    model = Model.random(1, discount, ending=0.3)
    policy = model.uniform_policy()
    visits = np.linalg.solve(np.eye(7) - discount * model.chain(policy)[0].T, model.start)
    np.testing.assert_allclose(
        jt.occupancy(model.mdp(), policy), visits[:, None] * policy, rtol=1e-5, atol=1e-7
    )


def test_occupancy_is_infinite_only_in_loops_that_are_entered():
    rows = [[[(0.5, 1, 0, False), (0.5, 0, 0, True)]], *([[(1, s, 0, False)]] for s in (3, 2, 1))]
    mdp = jt.from_outcomes(rows, discount=1, start=0)
    np.testing.assert_array_equal(jt.occupancy(mdp, [0] * 4)[:, 0], [1, np.inf, 0, np.inf])


def test_a_loop_that_is_rarely_entered_still_has_infinite_occupancy():
    rows = [[[(0.5, s + 1, 0, False), (0.5, s, 0, True)]] for s in range(40)] + [
        [[(1, 40, -1, False)]]
    ]
    assert jt.occupancy(jt.from_outcomes(rows, discount=1, start=0), [0] * 41)[40, 0] == np.inf


def test_a_traced_policy_that_is_illegal_gives_no_plausible_answer():
    mdp = jt.from_outcomes([[[(1, 0, 1, False)], []]], discount=0.9)

    def answers(policy):
        shares = jt.occupancy(mdp, policy)[0, 0], jt.stationary_distribution(mdp, policy)[0]
        return (
            jt.finite_horizon(mdp, 2, policy=policy).converged,
            jt.is_proper(mdp, policy),
            *shares,
        )

    converged, proper, *shares = jax.vmap(answers)(np.array([[0], [1], [5]]))
    assert converged.tolist() == [True, False, False] and not proper.any()
    np.testing.assert_allclose(shares, [[10, np.nan, np.nan], [1, np.nan, np.nan]], rtol=1e-5)


@pytest.mark.parametrize("states", [7, 1100])
def test_the_stationary_distribution_restarts_episodes(states):
    model = Model.random(1, shape=(states, 3, 3))
    onward = model.chain(model.uniform_policy())[0]
    onward += (1 - onward.sum(1, keepdims=True)) * model.start
    expected = model.start @ np.linalg.matrix_power((onward + np.eye(states)) / 2, 2**14)
    np.testing.assert_allclose(
        jt.stationary_distribution(model.mdp(), model.uniform_policy()), expected, atol=1e-6
    )


def test_the_stationary_distribution_of_periodic_and_sticky_chains():
    np.testing.assert_allclose(jt.stationary_distribution(ring([0] * 4), [0] * 4), 0.25, rtol=1e-6)
    sticky = [[[(1 - p, s, 0, False), (p, 1 - s, 0, False)]] for s, p in enumerate([1e-9, 3e-9])]
    mdp = jt.from_outcomes(sticky, discount=0.9, start=0)
    np.testing.assert_allclose(jt.stationary_distribution(mdp, [0, 0]), [0.75, 0.25], rtol=1e-4)


@pytest.mark.thorough
def test_a_warm_start_saves_iterations():
    mdp = envs.frozenlake_8x8()
    cold = jt.value_iteration(mdp)
    for solver in jt.solve, jt.value_iteration, jt.modified_policy_iteration:
        assert solver(mdp, initial_values=cold.values).iterations < solver(mdp).iterations / 2
    assert jt.policy_iteration(mdp, initial_policy=cold.policy).iterations == 0


def test_policy_iteration_does_not_cycle_on_ties(precision):
    lake = envs.frozenlake_4x4()
    solution = jt.policy_iteration(lake.replace(terminated=None), initial_policy=np.zeros(16, int))
    assert abs(solution.values[0] - 0.542025932) <= solution.error_bound + 1e-9
    assert solution.iterations < 20


def test_a_short_episode_gets_a_tight_bound_at_a_discount_near_one():
    model = Model.of(mdp := envs.frozenlake_8x8(discount=0.99999), 0.99999)
    solution = jt.solve(mdp)
    assert np.abs(solution.values - model.optimal_values()).max() <= solution.error_bound < 1e-4
