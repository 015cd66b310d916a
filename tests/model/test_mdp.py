from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, control, loop

import jaxrl_tabular as jt

STAY = [(1.0, 1, 1.0, False)]


def test_defaults_are_all_legal_never_ending_and_a_uniform_start():
    mdp = jt.MDP(
        next_state=[[[1]], [[0]]], probability=[[[1]], [[1]]], reward=[[[3]], [[0]]], discount=0.5
    )
    assert mdp.legal.all() and not mdp.terminated.any() and mdp.time_limit is None
    np.testing.assert_array_equal(mdp.start, [0.5, 0.5])
    np.testing.assert_allclose(jt.solve(mdp).values, [4, 2], rtol=1e-5)


@pytest.mark.parametrize("index", [2, -1, 0.5])
def test_a_next_state_out_of_range_is_named(index):
    with pytest.raises(ValueError, match=f"state 0, action 0 has next state {index},"):
        jt.from_outcomes([[[(1, index, 0, False)]], [STAY]], discount=0.9)


@pytest.mark.parametrize("row", [[1.2, -0.2], [0.999, 0], [np.nan, 1], [np.inf, 0], [0, 0]])
def test_a_bad_row_of_probabilities_is_named(row):
    outcomes = [(p, 0, 1.0, False) for p in row]
    with pytest.raises(ValueError, match="probabilities of state 1, action 0"):
        jt.from_outcomes([[STAY], [outcomes]], discount=0.9)


@pytest.mark.parametrize("row", [[np.float32(0.1)] * 10, [0.333333] * 3])
def test_rows_that_miss_one_by_rounding_count_as_distributions(row, precision):
    mdp = jt.from_outcomes([[[(p, 0, 1.0, False) for p in row]]], discount=0.999)
    solution = jt.solve(mdp)
    assert abs(solution.values[0] - 1000) <= solution.error_bound <= 0.2
    np.testing.assert_array_equal(mdp.replace(discount=0.5).probability, mdp.probability)


def test_an_unavailable_action_is_no_free_exit():
    solution = jt.solve(jt.from_outcomes([[[(1, 0, -1, False)], []]], discount=0.9))
    np.testing.assert_allclose(solution.q, [[-10, -np.inf]], rtol=1e-5)


def test_a_state_that_needs_an_action_must_have_one():
    with pytest.raises(ValueError, match="state 1 has no legal action"):
        jt.from_outcomes([[STAY], [[]]], discount=0.9, start=0)


def test_a_terminal_state_needs_no_action():
    mdp = jt.from_outcomes({0: {1: [(1, 1, -5, True)]}, 1: {}}, discount=0.9)
    np.testing.assert_array_equal(mdp.start, [1, 0])
    run = jt.train(mdp, control(step_size=1), steps=5)
    for result in jt.solve(mdp), run:
        np.testing.assert_allclose(result.values, [-5, 0], atol=1e-6)
        np.testing.assert_allclose(result.q, [[-np.inf, -5], [-np.inf, -np.inf]])
    assert not run.diverged
    np.testing.assert_allclose(run.metrics["policy_value"], -5)


def test_illegal_rows_and_padding_may_hold_anything():
    model = Model.random(0)
    unused = model.probability == 0
    rubbish = model.mdp().replace(
        next_state=np.where(unused, -99, model.next_state),
        reward=np.where(unused, np.nan, model.reward),
        probability=np.where(model.legal[..., None], model.probability, np.nan),
    )
    np.testing.assert_array_equal(jt.solve(rubbish).q, jt.solve(model.mdp()).q)


def test_a_model_does_not_change_with_the_arrays_it_was_built_from():
    reward = np.ones((64, 4, 4), np.float32)
    mdp = Model.random(0, shape=reward.shape).mdp().replace(reward=reward)
    reward[...] = 2
    assert (mdp.reward == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"next_state": np.zeros((7, 3), int)}, "next_state must have shape"),
        ({"reward": np.zeros((7, 2))}, r"reward must have shape \(7, 3, 3\)"),
        ({"reward": np.full((7, 3, 3), np.nan)}, "has reward nan"),
        ({"reward": np.full((7, 3, 3), 1e39)}, "not a finite float32"),
        ({"reward": [[1], [1, 2]]}, "reward must be a rectangular"),
        ({"terminated": np.full((7, 3, 3), 0.5)}, "must be true or false"),
        ({"legal": np.ones(7, bool)}, "legal must have shape"),
        ({"start": np.ones(7)}, "start sum to 7"),
        ({"start": 7}, "start state must be at most 6"),
        ({"discount": -0.5}, "discount must be between 0 and 1"),
        ({"discount": np.nan}, "discount must be between 0 and 1"),
        ({"discount": [0.5, 0.9]}, "jax.vmap"),
        ({"discount": "0.9"}, "discount must hold real numbers"),
        ({"time_limit": 0}, "time_limit must be at least 1"),
        ({"time_limit": 2.5}, "time_limit must be a whole number"),
    ],
)
def test_a_malformed_field_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jt.MDP(**asdict(Model.random(0)) | change)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([], "no state with a legal action"),
        ({0: [STAY], 2: [STAY]}, "lacks state 1"),
        ({"a": [STAY]}, "keys of P must be numbers"),
        ([[[(1.0, 0, 1.0)]]], "state 0, action 0 must list outcomes of four numbers"),
        ([[(1.0, 0, 1.0, False)]], "state 0, action 0 must list outcomes of four numbers"),
        ([{10**12: STAY}], "GB of memory"),
    ],
)
def test_a_malformed_table_is_named(table, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        jt.from_outcomes(table, discount=0.9)


@pytest.mark.thorough
def test_batches_of_discounts_and_rewards_go_through_jit_and_vmap():
    def value(discount, reward):
        return jt.solve(loop(0.5).replace(discount=discount, reward=reward)).values[0]

    discounts, rewards = jnp.array([0.0, 0.5, 0.9]), jnp.array([1.0, 2.0, -3.0])
    values = jax.jit(jax.vmap(value))(discounts, rewards.reshape(3, 1, 1, 1))
    np.testing.assert_allclose(values, [1, 4, -30], rtol=1e-5)


def test_a_stack_of_models_needs_vmap():
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), loop(0.5), loop(0.75))
    np.testing.assert_allclose(jax.vmap(jt.solve)(stack).values, [[2], [4]], rtol=1e-5)
    with pytest.raises(ValueError, match="batch of MDPs"):
        jt.solve(stack)


def test_structs_with_the_same_fields_are_different_pytrees():
    assert jax.tree.structure(jt.QLearning()) != jax.tree.structure(jt.Sarsa())
