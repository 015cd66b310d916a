"""`solve_constrained` against the linear program over occupancies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model
from scipy.optimize import linprog

import jaxrl_tabular as jt


def program(model, costs, limits):
    states, actions = model.legal.shape
    chains = [model.chain(np.eye(actions)[np.full(states, a)]) for a in range(actions)]
    onward, reward = (np.stack(x, axis=1) for x in zip(*chains, strict=True))
    flow = (np.eye(states)[:, None] - model.discount * onward)[model.legal].T
    return linprog(-reward[model.legal], costs[:, model.legal], limits, flow, model.start)


def spent(model, costs, policy):
    policy = np.float64(policy) / np.float64(policy).sum(1, keepdims=True)
    onward = model.chain(policy)[0]
    visits = np.linalg.solve(np.eye(len(onward)) - model.discount * onward.T, model.start)
    return (costs * visits[:, None] * policy).sum((1, 2))


def problem(seed, count, shape=(12, 3, 3), discount=0.9):
    """The uniform policy just meets the limits."""
    model = Model.random(seed, discount, shape)
    costs = np.random.default_rng(seed).normal(size=(count, *shape[:2]))
    return model, costs, spent(model, costs, model.uniform_policy())


def bandit(rewards=(0, 1, 3)):
    """Each policy visits its one state twice, with discounting."""
    return jt.from_outcomes([[[(1, 0, reward, False)] for reward in rewards]], discount=0.5)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_policy_meets_the_limits_and_attains_the_optimum(count, precision):
    for seed in range(4):
        model, costs, limits = problem(seed, count, discount=(0.9, 0.99)[seed % 2])
        found = jt.solve_constrained(model.mdp(), costs, limits)
        right, policy = program(model, costs, limits), np.float64(found.policy)
        earned = model.start @ model.values_of(policy / policy.sum(1, keepdims=True))
        assert abs(float(found.value) + right.fun) <= found.error_bound + 1e-12
        assert abs(float(found.value) - earned) <= found.error_bound <= 2e-4
        assert (spent(model, costs, policy) <= limits).all() and not policy[~model.legal].any()
        np.testing.assert_allclose(found.costs, spent(model, costs, policy), atol=2e-5)
        np.testing.assert_allclose(found.multipliers, -right.ineqlin.marginals, atol=1e-3)


@pytest.mark.thorough
def test_a_larger_model_meets_a_tight_tolerance(x64):
    model, costs, limits = problem(0, 4, (300, 4, 3), 0.95)
    found = jt.solve_constrained(model.mdp(), costs, limits, tolerance=1e-8)
    assert abs(found.value + program(model, costs, limits).fun) <= found.error_bound <= 1e-8


@pytest.mark.parametrize(("limit", "value"), [(0, 0), (1, 1), (3, 8 / 3), (8, 6), (np.inf, 6)])
def test_a_limit_may_be_the_least_attainable_cost_or_none(limit, value):
    found = jt.solve_constrained(bandit(), [[[0, 1, 4]]], [limit])
    assert abs(found.value - value) <= found.error_bound <= 1e-5 and found.costs[0] <= limit


def test_two_limits_may_leave_no_room_between_them():
    found = jt.solve_constrained(bandit(), [[[0, 1, 4]], [[0, -1, -4]]], [3, -3])
    np.testing.assert_allclose([found.value, *found.costs], [8 / 3, 3, -3], rtol=1e-5)


def test_limits_may_be_the_costs_of_a_policy_on_the_edge_of_what_is_attainable():
    model, costs, _ = problem(119, 5, (6, 3, 2), 0.5)
    frugal = jt.solve(model.mdp().replace(reward=-costs.sum(axis=0))).policy
    limits = spent(model, costs, np.eye(3)[frugal])
    found = jt.solve_constrained(model.mdp(), costs, limits)
    np.testing.assert_allclose(found.costs, limits, atol=1e-5)


def test_huge_penalties_and_costs_that_are_never_paid_change_nothing():
    found = jt.solve_constrained(bandit((-1e30, 1, 3, 9)), [[[0, 1, 4, 1e20]]], [3])
    assert abs(found.value - 8 / 3) <= found.error_bound <= 1e-4


def test_limits_that_cannot_be_met_give_the_least_attainable_cost():
    costs = [[[2, 1.25, 4]], [[0, 1, 1]]]
    with pytest.raises(ValueError, match=r"least attainable cost of constraint 0 is 2\.5, above"):
        jt.solve_constrained(bandit(), costs, [2, 5])
    with pytest.raises(ValueError, match=r"together\. The least attainable costs are \[2\.5, 0\]"):
        jt.solve_constrained(bandit(), costs, [3, 0.5])
    found = jax.vmap(lambda x: jt.solve_constrained(bandit(), costs, x))(np.array([[2, 5], [8, 5]]))
    assert found.converged.tolist() == [False, True] and np.isnan(found.policy[0]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"costs": [[0, 1, 4]]}, r"costs must have shape \[constraints, 1, 3\].*costs\[None\]"),
        ({"limits": [1, 2]}, r"limits must have shape \(1,\)"),
        ({"limits": [np.nan]}, r"limits\[0\] must be a number"),
        ({"costs": [[[0, np.inf, 4]]]}, r"costs\[0, 0, 1\] must be finite"),
        ({"mdp": bandit().replace(discount=1)}, "discount below 1"),
        ({"mdp": bandit([-np.inf] * 3)}, "every action pays -inf"),
        ({"max_iterations": 1}, "raise max_iterations"),
        ({"tolerance": 1e-12}, "float32 allows no better"),
    ],
)
def test_bad_input_gets_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        jt.solve_constrained(**{"mdp": bandit(), "costs": [[[0, 1, 4]]], "limits": [3]} | changes)


@pytest.mark.thorough
def test_only_the_value_has_a_derivative(x64):
    model, costs, limits = problem(1, 2)
    tilt = np.random.default_rng(0).normal(size=costs.shape)

    def solved(step):
        return jt.solve_constrained(model.mdp(), costs + step * tilt, limits + step)

    below, above = (-program(model, costs + x * tilt, limits + x).fun for x in (-1e-6, 1e-6))
    slope = jax.grad(lambda step: solved(step).value)
    assert jax.jit(slope)(0.0) == pytest.approx((above - below) / 2e-6, rel=1e-5)
    assert jnp.isnan(jax.jacfwd(lambda step: solved(step).policy)(0.0)).all()
    assert jnp.isnan(jax.grad(slope)(0.0))


@pytest.mark.thorough
def test_limits_that_cannot_be_met_have_no_slope_by_the_discount():
    def value(discount):
        mdp = jt.from_dense(np.ones((1, 2, 1)), [[1, 2]], layout="SAS", discount=discount)
        return jt.solve_constrained(mdp, np.ones((1, 1, 2)), [-1.0]).value

    assert np.isnan(jax.jit(jax.value_and_grad(value))(0.9)).all()
