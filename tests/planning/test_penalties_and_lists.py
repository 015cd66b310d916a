"""Huge penalties and rewards, soft policies at their extremes, and models that vary in time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, loop

import jaxrl_tabular as jt
from jaxrl_tabular.formats import dynamics


@pytest.fixture(params=["stored", "not stored"])
def either_storage(request, monkeypatch):
    if request.param == "not stored":
        monkeypatch.setattr(dynamics, "MOST_LISTED", 0)


def test_a_list_of_dense_models():
    P = [[[0.5, 0.5], [0.8, 0.2]], [[0, 1], [0.1, 0.9]]]
    mdp = jt.from_dense(P, [[5, 10], [-1, 2]], layout="ASS", discount=0.9)
    np.testing.assert_allclose(jt.finite_horizon([mdp]).values[0], [10, 2])
    np.testing.assert_allclose(jt.finite_horizon([mdp] * 2).values[0], [11.8, 6.56], rtol=1e-6)
    visits = jt.occupancy([mdp] * 2, [1, 0]).sum(2)
    np.testing.assert_allclose(visits, [[0.5, 0.5], [0.36, 0.54]], rtol=1e-6)


@pytest.mark.parametrize("penalty", [-1e9, -3e38])
def test_a_penalty_at_the_end_costs_the_other_states_no_digit(penalty, either_storage):
    def outcome(state, action, event):
        return 1, (state - action) % 64, -jnp.array([0, 1.1, 2.7])[action], False

    ring = jt.from_dynamics(outcome, states=64, actions=3, events=1, discount=1)
    found = jt.finite_horizon(ring, 8, final_values=np.where(np.arange(64) % 8, penalty, 0))
    np.testing.assert_allclose(found.values[0], -1.1 * (np.arange(64) % 8), rtol=1e-6)
    assert (found.policy[0, :8] <= 1).all()
    outside = jax.jit(lambda policy: jt.finite_horizon(ring, 8, policy=policy))(jnp.full(64, 3))
    assert not outside.converged and np.isnan(outside.values).all()


@pytest.mark.parametrize("reward", [1e6, 1e20])
def test_a_soft_policy_sums_to_1_at_any_scale(reward, either_storage):
    def outcome(reward, state, action, event):
        return 1, state, reward, False

    stays = jt.from_dynamics(
        jax.tree_util.Partial(outcome, reward), states=3, actions=2, events=1, discount=0.9
    )
    staged = jt.finite_horizon(stays, 3, temperature=0.01)
    for found in staged, jt.soft_value_iteration(stays, temperature=0.01):
        np.testing.assert_allclose(found.policy, 0.5, rtol=1e-6)
        np.testing.assert_allclose(found.log_policy, np.log(0.5), rtol=1e-6)


def test_inverse_rl_can_start_from_rewards_of_0():
    gambler = jt.envs.gambler(discount=0.9)

    def start_value(reward):
        found = jt.finite_horizon(gambler.replace(reward=reward), 20, temperature=1)
        return found.values[0] @ gambler.start, found.policy

    slopes, policy = jax.jit(jax.grad(start_value, has_aux=True))(np.zeros(gambler.legal.shape))
    assert start_value(np.zeros(gambler.legal.shape))[0] > 0
    np.testing.assert_allclose(
        slopes, jt.occupancy(gambler, policy, 20).sum(0), rtol=1e-4, atol=1e-9
    )


@pytest.mark.parametrize(("count", "gain"), [(50, -1.8498888), (100, -1.8499721)])
@pytest.mark.parametrize("penalty", [-1e6, -1e30, -np.inf])
def test_a_penalty_that_is_never_paid_changes_no_gain(count, gain, penalty, x64):
    capital = np.linspace(0.05, 2, count)
    spent = capital[:, None] ** 0.65 - capital[None]
    growth = jt.MDP(
        next_state=np.broadcast_to(np.arange(count)[:, None], (count, count, 1)),
        probability=np.ones((count, count, 1)),
        reward=np.where(spent > 0, np.log(np.abs(spent)), penalty),
        discount=1,
    )
    assert jt.average_reward(growth).gain == pytest.approx(gain, abs=1e-7)


def test_separate_chains_are_solved_in_a_model_that_is_not_stored(monkeypatch):
    def outcome(state, action, event):
        absorbs = (state == 0) | (state == 999)
        return 0.5, jnp.where(absorbs, state, state + 2 * event - 1), 1.0 * (state == 999), False

    monkeypatch.setattr(dynamics, "MOST_LISTED", 0)
    ruin = jt.from_dynamics(outcome, states=1000, actions=1, events=2, discount=1)
    found = jt.average_reward(ruin)
    assert abs(found.gains - np.arange(1000) / 999).max() <= found.error_bound <= 1e-4


def test_a_discount_above_1_serves_a_finite_horizon_alone():
    growing = loop(1.011)
    right = (1.011 ** np.arange(60)).sum()
    found = jt.finite_horizon(growing, 60)
    assert abs(found.values[0, 0] - right) <= found.error_bound < 1e-5 * right
    assert jt.occupancy(growing, [0], 60).sum() == pytest.approx(right, rel=1e-5)
    assert jt.rollout(growing, [0], steps=60).returns[0, 0] == pytest.approx(right, rel=1e-5)
    for call in (
        jt.solve,
        lambda x: jt.train(x, jt.QLearning(), steps=1),
        lambda x: jt.occupancy(x, [0]),
    ):
        with pytest.raises(ValueError, match=r"between 0 and 1, not 1\.011; .* finite_horizon"):
            call(growing)
    with pytest.raises(ValueError, match="between 0 and 1"):
        jt.solve(loop(1 + 1e-12))


@pytest.mark.thorough
def test_steps_may_differ_in_their_actions_and_are_rolled_out():
    models = [Model.random(i, 0.9, (7, actions, 3)) for i, actions in enumerate([2, 4, 1, 3])]
    steps, right = [x.mdp() for x in models], np.zeros(7)
    for model in reversed(models):
        right = model.q_of(right).max(1)
    found = jt.finite_horizon(steps)
    np.testing.assert_allclose(found.values[0], right, rtol=1e-5)
    assert found.q.shape == (4, 7, 4) and (found.q[2, :, 1:] == -np.inf).all()

    steps[1] = steps[1].replace(reward_std=1)
    for policy in found.policy, jt.finite_horizon(steps, temperature=1).policy:
        earned = jt.finite_horizon(steps, policy=policy).values[0] @ steps[0].start
        episodes = jt.rollout(steps, policy, episodes=20_000)
        returns, seen = episodes.returns[:, 0], episodes.transitions
        assert abs(returns.mean() - earned) < 4 * returns.std() / 20_000**0.5
        legal = found.q[np.arange(1, 4)[None], seen.next_state[:, :3]] > -np.inf
        np.testing.assert_array_equal(seen.next_legal[:, :3], legal & episodes.mask[:, :3, None])
        traced = jax.jit(lambda *given: jt.rollout(*given, episodes=20_000))(steps, policy)
        np.testing.assert_allclose(traced.returns, episodes.returns, atol=1e-5)
    with pytest.raises(ValueError, match=r"at step 2, .* which is illegal"):
        jt.rollout(steps, found.policy.at[2].set(1))
    with pytest.raises(ValueError, match="steps must be at most 4"):
        jt.rollout(steps, found.policy, steps=5)


def test_a_square_policy_of_integers_is_read_as_what_it_can_be():
    mdp = jt.from_outcomes([[[(1, 0, 1, False)], [(1, 0, 10, False)]]] * 2, discount=1, start=0)
    assert jt.rollout(mdp, [[0, 1], [1, 0]], steps=2).returns[0, 0] == 20
    assert jt.rollout(mdp, [[1, 1], [0, 0]], steps=2).returns[0, 0] == 11


def test_the_rounding_of_equal_gains_does_not_keep_the_policy_changing():
    def outcome(state, action, event):
        half = state // 1000
        return 0.5, half * 1000 + (state * 7 + action + event) % 1000, half + action / 600, False

    halves = jt.from_dynamics(outcome, states=2000, actions=50, events=2, discount=0.9)
    found = jt.average_reward(halves, max_iterations=100)
    np.testing.assert_allclose(found.gains, np.arange(2000) // 1000 + 49 / 600, rtol=1e-5)
