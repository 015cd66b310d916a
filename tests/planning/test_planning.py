from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, loop

import jaxrl_tabular as jt


def assert_within_bound(result, expected):
    assert result.converged
    assert np.abs(np.float64(result.values) - expected).max() <= result.error_bound
    assert (np.abs(np.float64(result.values) - expected) <= result.state_bounds).all()


def swap(discount):
    return jt.from_outcomes([[[(1, 1, 100, False)]], [[(1, 0, -100, False)]]], discount=discount)


@pytest.mark.parametrize(
    "shape", [(7, 3, 3), pytest.param((40, 5, 20), marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("discount", [0.0, 0.5, 0.9, 0.99, 0.999])
def test_the_bound_holds_on_random_models(shape, discount):
    for seed in range(12):
        model = Model.random(seed, discount, shape, ending=[0, 0.01, 0.3][seed % 3])
        model.reward *= 10.0 ** (4 * (seed % 4) - 6)
        mdp, optimal, uniform = model.mdp(), model.optimal_values(), model.uniform_policy()
        solution = jt.solve(mdp)

        assert_within_bound(solution, optimal)
        assert solution.error_bound <= 1e-3 * np.abs(optimal).max()
        scale = np.abs(model.reward).max() + np.abs(optimal).max()
        allowed = solution.error_bound + 1e-6 * scale
        np.testing.assert_allclose(solution.q, model.q_of(optimal), rtol=0, atol=allowed)
        chosen = np.eye(shape[1])[solution.policy]
        assert_within_bound(jt.evaluate(mdp, solution.policy), model.values_of(chosen))
        assert_within_bound(jt.evaluate(mdp, uniform), model.values_of(uniform))
        loose = jt.value_iteration(mdp, tolerance=0.05 * scale)
        assert_within_bound(loose, optimal)
        assert loose.error_bound <= 0.05 * scale


@pytest.mark.parametrize("discount", [0.0, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("solver", [jt.solve, jt.policy_iteration])
def test_the_bound_holds_at_the_floor_and_when_stopped_early(solver, discount, precision):
    solvers = {
        n: jax.jit(partial(solver, tolerance=1e-300, max_iterations=n)) for n in (1, 2, 1000)
    }
    for seed in range(24):
        model = Model.random(seed, discount, ending=0.1 * (seed % 2))
        limit = [1, 2, 1000][seed % 3]
        found = solvers[limit](model.mdp())
        best = model.exact_values_of(model.q_of(model.optimal_values()).argmax(1))
        columns = found.values, found.state_bounds, best, model.exact_values_of(found.policy)
        for value, bound, most, least in zip(*columns, strict=True):
            value, bound = Fraction(float(value)), Fraction(float(bound))
            assert most - bound <= value <= least + bound
        floor = 40 * np.finfo(precision).eps * max(2, *map(abs, best)) / (1 - discount)
        assert not found.converged and found.iterations <= limit
        assert limit < 1000 or found.error_bound <= floor


def test_classes_with_different_gains_are_solved_at_a_discount_near_1(x64):
    moves, reward = np.reshape([1, 0, 3, 2], (4, 1, 1)), np.reshape([0, 0, -1, -1], (4, 1, 1))
    mdp = jt.MDP(next_state=moves, probability=1 + 0 * moves, reward=reward, discount=1 - 2**-24)
    assert_within_bound(jt.solve(mdp), reward.ravel() * 2**24)


def test_passes_in_place_cross_a_long_corridor_at_once():
    states = np.arange(40_000)
    moves = np.stack([states - 1, states + 1], 1).clip(0, states[-1])[..., None]
    ends, ones = moves == 30_000, np.ones(moves.shape)
    mdp = jt.MDP(next_state=moves, probability=ones, reward=-ones, terminated=ends, discount=0.99)
    solution = jt.solve(mdp)
    assert_within_bound(
        solution, -100 * (1 - 0.99 ** np.where(states == 30_000, 2, abs(states - 30_000)))
    )
    assert solution.iterations < 10 or jax.default_backend() != "cpu"


@pytest.mark.parametrize("outcomes", [40, 400])
def test_long_lists_of_outcomes_are_solved(outcomes):
    model = Model.random(0, 0.99, (100, 3, outcomes), ending=0.001)
    assert_within_bound(jt.solve(model.mdp()), model.optimal_values())


def test_the_bound_holds_when_stopped_early():
    model = Model.random(1, 0.99, ending=0.02)
    for limit in 1, 2, 5, 10:
        solution = jax.jit(partial(jt.value_iteration, max_iterations=limit))(model.mdp())
        assert not solution.converged and solution.iterations == limit
        assert (
            np.abs(solution.values - model.optimal_values()).max() <= solution.error_bound < np.inf
        )


@pytest.mark.parametrize("discount", [0.99, 0.999, 0.9999])
def test_a_loop_neither_stalls_nor_hides_the_rounding_of_its_discount(discount):
    assert_within_bound(jt.solve(loop(discount)), 1 / (1 - discount))


@pytest.mark.parametrize("solver", [jt.solve, jt.value_iteration])
def test_the_policy_earns_the_values_beside_a_state_of_another_scale(solver):
    rows = [[[(1, 0, 0, False)], [(1, 0, 1, True)]], [[(1, 1, 1, False)], []]]
    assert solver(jt.from_outcomes(rows, discount=0.999)).policy[0] == 1


def test_a_penalty_that_is_never_paid_does_not_loosen_the_tolerance():
    rows = [[[(1, s, 2 * s - 1, False)], [(1, s, -1e6, False)]] for s in range(2)]
    with pytest.raises(jt.ConvergenceError):
        jt.value_iteration(jt.from_outcomes(rows, discount=0.99), max_iterations=2)


def test_a_zero_span_is_not_taken_for_the_answer():
    rows = [[[(0.5, 0, r, False), (0.5, 1, r, False)]] for r in (0, 2)]
    assert_within_bound(jt.solve(jt.from_outcomes(rows, discount=0.99)), [99, 101])


def test_the_tolerance_bounds_the_error_and_not_the_last_change(x64):
    assert abs(jt.solve(loop(0.999), tolerance=0.01).values[0] - 1000) <= 0.01
    assert abs(jt.solve(loop(0.99, reward=1e-7), tolerance=1e-6).values[0] - 1e-5) <= 1e-6


def test_a_reward_of_minus_infinity_masks_its_action():
    mdp = jt.from_outcomes([[[(1, 0, 1, False)], [(1, 0, -np.inf, False)]]], discount=0.9)
    for result in jt.solve(mdp), jt.evaluate(mdp, [[1.0, 0.0]]):
        assert_within_bound(result, 10)
        assert result.q[0, 1] == -np.inf


@pytest.mark.parametrize("discount", [0.99, 0.999])
def test_a_periodic_chain_ends_in_no_limit_cycle(discount):
    solution = jt.solve(swap(discount))
    assert_within_bound(solution, np.array([100, -100]) / (1 + discount))
    assert solution.iterations < 30 / (1 - discount)


@pytest.mark.parametrize(
    "outcomes", [[(1, 0, 0, False)], [(0.5, 0, 1, False), (0.5, 0, -1, False)]]
)
def test_values_of_zero_converge(outcomes):
    assert_within_bound(jt.solve(jt.from_outcomes([[outcomes]], discount=0.99)), 0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: jt.solve(swap(0.99), tolerance=1e-6), "jax_enable_x64"),
        (lambda: jt.solve(loop(0.999), tolerance=0.01), "jax_enable_x64"),
        (lambda: jt.solve(loop(1 - 1e-8)), "jax_enable_x64"),
        (lambda: jt.solve(loop(0.99, reward=1e38)), "scale the rewards"),
        (lambda: jt.value_iteration(swap(0.99), max_iterations=1), "raise max_iterations"),
    ],
)
def test_a_tolerance_out_of_reach_raises_with_a_remedy(call, remedy):
    with pytest.raises(jt.ConvergenceError, match=remedy):
        call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": [0, 0]}, "there are 1 states"),
        ({"policy": [2]}, "the actions are 0 to 1"),
        ({"policy": [-1]}, "no action"),
        ({"policy": [0.5]}, "no action"),
        ({"policy": [1]}, "action 1, which is illegal"),
        ({"policy": [[0.5, 0.5]]}, "action 1, which is illegal"),
        ({"policy": [[0.9, 0.0]]}, "policy in state 0 sum to 0.9"),
        ({"policy": [0], "tolerance": 0}, "tolerance must be one positive number"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jt.evaluate(jt.from_outcomes([[[(1, 0, 1, False)], []]], discount=0.9), **arguments)


@pytest.mark.thorough
def test_a_traced_policy_that_takes_an_illegal_action_does_not_converge():
    mdp = jt.from_outcomes([[[(1, 0, 1, False)], []]], discount=0.9)
    converged = jax.vmap(lambda policy: jt.evaluate(mdp, policy).converged)(
        jnp.array([[0], [1], [2]])
    )
    np.testing.assert_array_equal(converged, [True, False, False])
