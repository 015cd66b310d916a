"""States that are worth -inf, against backward induction in NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxrl_tabular as jt
from jaxrl_tabular.formats import dynamics

ASSETS = np.linspace(-3, 5, 33)
SPENT = 1.02 * ASSETS[:, None] + 1 - ASSETS[None]
UTILITY = np.where(SPENT > 0, -1 / np.where(SPENT > 0, SPENT, 1), -np.inf)
NO_DEBT = np.where(ASSETS >= 0, 0, -np.inf)


@pytest.fixture(params=["stored", "not stored"])
def choosing(request, monkeypatch):
    """Makes a model in which the action is the next state."""
    if request.param == "not stored":
        monkeypatch.setattr(dynamics, "MOST_LISTED", 0)

    def model(reward, **fields):
        after = np.broadcast_to(np.arange(reward.shape[1]), reward.shape)
        return jt.from_afterstates(after, reward, sparse.eye_array(len(reward)), **fields)

    return model


def induction(rewards, discount, final):
    values = [final]
    for reward in reversed(rewards):
        values.insert(0, (reward + discount * values[0][None, : reward.shape[1]]).max(1))
    return np.array(values)


@pytest.mark.thorough
def test_a_life_cycle_does_not_borrow_into_a_dead_end(choosing):
    rewards = [UTILITY] * 9 + [UTILITY + NO_DEBT[None]]
    right, ages = (
        induction(rewards, 0.96, np.zeros(33)),
        [choosing(x, discount=0.96) for x in rewards],
    )
    assert right[0, 12] == pytest.approx(-8.379184) and (right[9] == -np.inf).any()
    ways = [jt.finite_horizon(ages), jax.jit(jt.finite_horizon)(ages)]
    for found in *ways, jt.finite_horizon(ages[0], 10, final_values=NO_DEBT):
        assert found.converged
        np.testing.assert_allclose(found.values[:10], right[:10], rtol=1e-5)
    lives = jt.rollout([ages[0].replace(start=12), *ages[1:]], ways[0].policy)
    assert lives.returns[0, 0] == pytest.approx(-8.379184, rel=1e-5)


@pytest.mark.thorough
def test_a_cake_on_a_grid_from_0_lasts_as_many_steps_as_it_has_pieces(choosing):
    eaten = np.arange(9.0)[:, None] - np.arange(9)[None]
    reward = np.where(eaten > 0, np.log(eaten.clip(1)), -np.inf)
    cake = choosing(reward, discount=0.9)
    found = jt.finite_horizon(cake, 4).values
    np.testing.assert_allclose(found, induction([reward] * 4, 0.9, np.zeros(9)), atol=1e-6)
    assert (found[0] > -np.inf).tolist() == [False] * 4 + [True] * 5
    for_ever, average = jt.solve(cake), jt.average_reward(cake)
    assert (for_ever.values == -np.inf).all() and for_ever.converged and for_ever.error_bound == 0
    assert average.gain == -np.inf and average.converged


# State 0 is a dead end, and state 1 leads only there. State 2 can stay for 1, or go to 1 for 5.
TRAP = np.array([[-np.inf] * 3, [0, -np.inf, -np.inf], [-np.inf, 5, 1]])


def test_the_policy_and_the_default_start_avoid_them(choosing):
    trap = choosing(TRAP, discount=0.5)
    traced = jax.jit(lambda reward: choosing(reward, discount=0.5))(TRAP)
    for mdp in trap, traced:
        found = jt.solve(mdp)
        assert found.values.tolist() == [-np.inf, -np.inf, 2] and found.policy[2] == 2
        assert mdp.start.tolist() == [0, 0, 1]
    np.testing.assert_array_equal(jt.bellman_backup(trap, found.values), found.values)
    assert jt.evaluate(trap, [0, 0, 1]).q[2].tolist() == [-np.inf] * 3
    assert not jt.is_proper(trap, found.policy)
    assert jt.rollout(trap, [0, 0, 1], steps=5).transitions.reward[0].tolist() == [
        5,
        0,
        -np.inf,
        0,
        0,
    ]


@pytest.mark.parametrize("in_place", [False, True])
def test_the_iterates_find_them_one_by_one(in_place):
    trap = jt.from_outcomes(
        [[[(1, 1, 0, False)]], [[(1, 2, 0, False)]], [[(1, 2, -np.inf, False)]]], discount=0.5
    )
    found = jt.value_iteration(trap, iterates=3, in_place=in_place).iterates[..., 0]
    np.testing.assert_array_equal(found == -np.inf, np.tri(3, dtype=bool)[:, ::-1])


def test_a_long_chain_of_them_is_searched_once():
    count = 20_000
    mdp = jt.MDP(
        next_state=np.append(np.arange(-1, count - 2).clip(0), count - 1).reshape(-1, 1, 1),
        probability=np.ones((count, 1, 1)),
        reward=np.where(np.arange(count) > 0, 1, -np.inf)[:, None],
        discount=0.5,
    )
    assert mdp.start[-1] == 1 and (jt.solve(mdp).values > -np.inf).sum() == 1


def test_ending_in_one_costs_nothing_and_a_file_keeps_it(tmp_path):
    mdp = jt.from_outcomes([[[(1, 1, 3, True)]], [[(1, 1, -np.inf, False)]]], discount=0.5)
    jt.save_mdp(mdp, tmp_path / "m.npz")
    assert jt.solve(jt.load_mdp(tmp_path / "m.npz")).values.tolist() == [3, -np.inf]
    for _ in range(2):
        assert (
            jt.solve(mdp, checkpoint=tmp_path).values[0] == 3 and (tmp_path / "values.npz").exists()
        )


def test_a_state_with_no_outcomes_is_still_an_error():
    goes_on = jt.from_outcomes([[[(1, 1, 1, False)]], [[(1, 1, 1, False)]]], discount=0.5, start=0)
    ends = jt.from_outcomes([[[(1, 1, 1, True)]], [[]]], discount=0.5)
    with pytest.raises(ValueError, match="state 1 has no legal action at step 1"):
        jt.finite_horizon([goes_on, ends])
    assert not jax.jit(jt.finite_horizon)([goes_on, ends]).converged
    assert jax.jit(jt.finite_horizon)([ends, goes_on]).converged
    without = jax.jit(lambda legal: jt.solve(goes_on.replace(legal=legal)))
    assert not without(jnp.array([[True], [False]])).converged


@pytest.mark.thorough
def test_a_learner_is_refused_if_it_can_reach_one(choosing):
    trap, options = choosing(TRAP, discount=0.5), {"steps": 2000, "log_points": 1}
    with pytest.raises(ValueError, match="from state 2, QLearning can reach an infeasible state"):
        jt.train(trap, jt.QLearning(), **options)
    with pytest.raises(ValueError, match="can reach an infeasible state"):
        jt.sweep(lambda: (trap, jt.TD(policy=[0, 0, 1])), {}, seeds=1, metrics=(), **options)
    with pytest.raises(ValueError, match="can reach an infeasible state"):
        jax.jit(lambda seed: jt.train(trap, jt.QLearning(), seed=seed, **options))(0)
    with pytest.raises(ValueError, match="can reach an infeasible state"):
        jt.replay(jt.QLearning(), jt.rollout(trap, [0, 0, 1], steps=3), trap)
    traced = jax.jit(lambda mdp: jt.train(mdp, jt.QLearning(), **options))(trap)
    assert (
        traced.diverged and np.isnan([traced.metrics[x] for x in ("reward", "value_error")]).all()
    )

    assert jt.train(trap, jt.TD(policy=[0, 0, 2]), **options).metrics["value_error"] < 1e-4
    fenced = choosing(np.where(TRAP == 5, -np.inf, TRAP), discount=0.5)
    assert jt.train(fenced, jt.QLearning(), **options).metrics["value_error"] < 1e-4
    with pytest.raises(ValueError, match=r"SynchronousQLearning can reach .* starts in every"):
        jt.train(fenced, jt.SynchronousQLearning(), **options)


def test_so_is_a_sweep_in_which_one_seeds_model_has_one():
    def drawn(key):
        reward = jnp.where(jax.random.key_data(key)[1] == 2, -jnp.inf, 0)
        return jt.MDP(next_state=[[[0]]], probability=[[[1]]], reward=[[reward]], discount=0.5)

    with pytest.raises(ValueError, match=r"(?s)infeasible state.*seed 2"):
        jt.sweep(lambda: (drawn, jt.QLearning()), {}, seeds=4, steps=5, metrics=())


def test_a_lost_episode_spoils_no_other_ones_derivative():
    trap = jt.from_afterstates(lambda state, action: action, TRAP, np.eye(3), discount=0.5)

    def best_return(discount):
        policy = [[1, 0, 0], [1, 0, 0], [0, 0.3, 0.7]]
        returns = jt.rollout(trap.replace(discount=discount), policy, episodes=50, steps=3).returns
        return jnp.where(returns[:, 0] == 1.75, returns[:, 0], -1).max()

    assert jax.grad(best_return)(0.5) == 1 + 2 * 0.5
