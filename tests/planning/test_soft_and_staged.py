"""Soft values at every horizon, models that vary in time, and visits within a horizon."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import checking
from oracles import Model
from scipy import special

import jaxrl_tabular as jt


def soft_rows(models, temperature):
    values, logs = [np.zeros(len(models[0].legal))], []
    for model in models[::-1]:
        q = model.q_of(values[0])
        values.insert(0, temperature * special.logsumexp(q / temperature, axis=1))
        logs.insert(0, (q - values[0][:, None]) / temperature)
    return np.array(values), np.array(logs)


def visits_of(models, policies):
    now, rows = models[0].start, []
    for model, policy in zip(models, policies, strict=True):
        rows.append(now[:, None] * policy)
        flow = model.discount * rows[-1][..., None] * model.probability * ~model.terminated
        now = np.bincount(model.next_state.ravel(), flow.ravel(), len(now))
    return np.array(rows)


def changing(count):
    """Their lists differ in length, and their discounts too."""
    return [Model.random(i, (0.9, 1, 0.5)[i % 3], (7, 3, 2 + i % 2)) for i in range(count)]


@pytest.mark.parametrize("temperature", [1e-3, 0.7, 50])
@pytest.mark.parametrize("varies", [False, True])
def test_soft_induction_and_its_visits_match_numpy(temperature, varies):
    models = changing(12) if varies else [Model.random(0, 1)] * 12
    mdp = [model.mdp() for model in models] if varies else models[0].mdp()
    values, logs = soft_rows(models, temperature)
    found = jt.finite_horizon(mdp, 12, temperature=temperature)
    assert np.abs(found.values - values).max() <= found.error_bound < 1e-5 * np.abs(values).max()
    np.testing.assert_allclose(found.log_policy, logs, rtol=1e-5, atol=1e-6 / temperature)
    np.testing.assert_allclose(found.policy, np.exp(found.log_policy), rtol=1e-4, atol=1e-30)
    right = visits_of(models, np.asarray(found.policy, float))
    np.testing.assert_allclose(
        jt.occupancy(mdp, found.policy, horizon=12), right, rtol=1e-5, atol=1e-30
    )


def with_states_for_lanes(terminal=()):
    """Two blocks of states, and five more."""
    model = Model.random(3, 0.95, (21, 3, 4))
    for state in terminal:
        model.legal[state], model.probability[state], model.start[state] = False, 0, 0
        model.terminated |= model.next_state == state
    model.start /= model.start.sum()
    return model


def assert_long_horizon_is_right(model, temperature, final):
    found = jt.finite_horizon(model.mdp(), 12, temperature=temperature, final_values=final)
    values, acts = final, model.legal.any(axis=1)
    for step in range(11, -1, -1):
        is_lost = (values == -np.inf)[model.next_state] & ~model.terminated
        q = model.q_of(np.where(values == -np.inf, 0, values))
        q[(is_lost & (model.probability > 0)).any(axis=2)] = -np.inf
        best = temperature * special.logsumexp(q / temperature, 1) if temperature else q.max(1)
        values, chooses = np.where(acts, best, 0), acts & (best > -np.inf)
        np.testing.assert_allclose(found.values[step], values, rtol=0, atol=found.error_bound)
        np.testing.assert_allclose(found.q[step], q, rtol=1e-5, atol=1e-6)
        if temperature:
            logs = (q[chooses] - best[chooses, None]) / temperature
            np.testing.assert_allclose(found.log_policy[step][chooses], logs, atol=1e-5)
            np.testing.assert_allclose(found.policy[step][chooses], np.exp(logs), atol=1e-6)
        else:
            np.testing.assert_array_equal(found.policy[step][chooses], q[chooses].argmax(axis=1))
    assert found.error_bound < 1e-4


def assert_states_in_lanes_are_right():
    forbidden = np.where(np.arange(21) == 2, -np.inf, 1.0)
    for temperature in (None, 0.7):
        assert_long_horizon_is_right(with_states_for_lanes(), temperature, np.arange(21.0))
        assert_long_horizon_is_right(with_states_for_lanes([3, 20]), temperature, np.zeros(21))
        assert_long_horizon_is_right(with_states_for_lanes(), temperature, forbidden)
    model = with_states_for_lanes([3])
    weights = np.random.default_rng(0).random((12, 21, 3)) * model.legal
    policies = weights / np.maximum(weights.sum(axis=2, keepdims=True), 1e-9)
    right = visits_of([model] * 12, policies)
    np.testing.assert_allclose(jt.occupancy(model.mdp(), policies, 12), right, rtol=1e-5)


def test_states_in_lanes_match_numpy():
    assert_states_in_lanes_are_right()


@pytest.mark.thorough
def test_states_in_lanes_stay_within_their_arrays():
    with checking():
        assert_states_in_lanes_are_right()


@pytest.mark.parametrize("row", [(0.5, 0.4, 0), (1.5, -0.5, 0), (0.5, 0, 0.5), (np.nan, 1, 0)])
def test_one_bad_row_among_lanes_is_named(row):
    model = with_states_for_lanes()
    model.legal[9], model.probability[9, :2], model.probability[9, 2] = (True, True, False), 0.25, 0
    policies = np.array([model.uniform_policy()] * 12)
    policies[7, 9] = row
    with pytest.raises(ValueError, match="at step 7"):
        jt.occupancy(model.mdp(), policies, 12)


def test_the_gradient_over_a_long_horizon_is_the_visits():
    model = with_states_for_lanes()
    mdp = model.mdp()

    def start_value(added):
        changed = mdp.replace(reward=mdp.reward + added[..., None])
        return jt.finite_horizon(changed, 12, temperature=0.7).values[0] @ mdp.start

    right = visits_of([model] * 12, np.exp(soft_rows([model] * 12, 0.7)[1])).sum(axis=0)
    np.testing.assert_allclose(jax.jit(jax.grad(start_value))(jnp.zeros((21, 3))), right, rtol=1e-4)


def test_a_policy_for_each_step_earns_the_optimum_of_a_changing_model():
    models = changing(6)
    mdps, values = [model.mdp() for model in models], np.zeros(7)
    for model in models[::-1]:
        values = model.q_of(values).max(axis=1)
    best = jt.finite_horizon(mdps)
    assert np.abs(best.values[0] - values).max() <= best.error_bound
    np.testing.assert_allclose(
        jt.finite_horizon(mdps, policy=best.policy).values, best.values, rtol=1e-6
    )
    paid = [(model.probability * model.reward).sum(axis=2) for model in models]
    earned = (jt.occupancy(mdps, best.policy) * np.array(paid)).sum()
    np.testing.assert_allclose(earned, models[0].start @ values, rtol=1e-5)


@pytest.mark.parametrize("horizon", [None, 8])
@pytest.mark.parametrize("discount", [0.9, 1])
def test_the_gradient_of_the_soft_start_value_is_the_occupancy(horizon, discount):
    def solved(reward, mdp):
        mdp = mdp.replace(reward=reward)
        found = (
            jt.finite_horizon(mdp, horizon, temperature=0.5)
            if horizon
            else jt.soft_value_iteration(mdp, temperature=0.5)
        )
        return (found.values[0] if horizon else found.values) @ mdp.start, found.policy

    slope = jax.jit(jax.grad(solved, has_aux=True))
    for seed in range(5):
        mdp = Model.random(seed, discount, ending=0.4).mdp()
        gradient, policy = slope(np.random.default_rng(seed).normal(-2, 0.3, (7, 3)), mdp)
        visits = jt.occupancy(mdp, policy, horizon)
        np.testing.assert_allclose(
            gradient, visits.sum(0) if horizon else visits, rtol=1e-4, atol=1e-7
        )


@pytest.mark.parametrize("varies", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_second_derivatives_match_differences_of_numpy(varies):
    models = changing(4) if varies else [Model.random(0, 0.9)] * 4

    def right(x):
        scaled = [replace(model, reward=x[0] * model.reward) for model in models]
        logs = soft_rows(scaled, x[1])[1]
        return np.maximum(logs, -99)[:, :, 0].sum() + (visits_of(scaled, np.exp(logs)) ** 2).sum()

    def ours(x):
        mdps = [model.mdp().replace(reward=x[0] * model.reward) for model in models]
        mdp = mdps if varies else mdps[0]
        found = jt.finite_horizon(mdp, 4, temperature=x[1])
        return (
            found.log_policy.clip(-99)[:, :, 0].sum()
            + (jt.occupancy(mdp, found.policy, 4) ** 2).sum()
        )

    x, steps = np.array([0.8, 1.3]), 1e-4 * np.eye(2)
    differences = [
        [right(x + a + b) - right(x + a - b) - right(x - a + b) + right(x - a - b) for a in steps]
        for b in steps
    ]
    np.testing.assert_allclose(
        jax.jit(jax.hessian(ours))(x), np.array(differences) / 4e-8, rtol=2e-4
    )


def lingering(stay, leave=0.0):
    """State 1 may stay or end.

    Its soft value is leave - log(1 - exp(stay)), if `stay` is below 0.
    """
    outcomes = [[[(1, 0, 0, True)], []], [[(1, 1, stay, False)], [(1, 1, leave, True)]]]
    return jt.from_outcomes(outcomes, discount=1)


@pytest.mark.parametrize(("stay", "leave"), [(-1, 0), (-(2**-10), 0), (-1, -5000)])
def test_soft_values_at_discount_1_have_their_closed_form(stay, leave):
    found, right = jt.soft_value_iteration(lingering(stay, leave)), leave - np.log(-np.expm1(stay))
    assert abs(found.values[1] - right) <= found.state_bounds[1] < 1e-5 * abs(right)
    np.testing.assert_allclose(found.log_policy[1], [stay, np.log(-np.expm1(stay))], rtol=1e-4)


@pytest.mark.parametrize("stay", [0, 1e-3, 5])
def test_an_unbounded_soft_value_names_its_state(stay):
    with pytest.raises(jt.ConvergenceError, match="state 1 has no finite value"):
        jt.soft_value_iteration(lingering(stay))
    assert not jax.jit(jt.soft_value_iteration)(lingering(stay)).converged


def test_entropy_can_outweigh_a_cost_of_each_step():
    with pytest.raises(jt.ConvergenceError, match="has no finite value"):
        jt.soft_value_iteration(jt.envs.gridworld_4x4(), temperature=2)
    model = Model.of(jt.envs.gridworld_4x4(), 1)
    found = jt.soft_value_iteration(jt.envs.gridworld_4x4(), temperature=0.5)
    assert (np.abs(found.values - soft_rows([model] * 400, 0.5)[0][0]) <= found.state_bounds).all()


def test_what_does_not_fit_a_horizon_is_named():
    mdp = Model.random(0).mdp()
    with pytest.raises(ValueError, match="has 2 for horizon 3"):
        jt.finite_horizon([mdp, mdp], 3)
    with pytest.raises(ValueError, match="step 1 has 3, and step 0 has 7"):
        jt.finite_horizon([mdp, jt.envs.forest()])
    policy = jt.finite_horizon(mdp, 3, temperature=1).policy
    with pytest.raises(ValueError, match=r"at step 2, .* state 4 sum to 0\.5"):
        jt.occupancy(mdp, policy.at[2, 4].divide(2), 3)
    with pytest.raises(ValueError, match=r"must have shape \(4, 7, 3\)"):
        jt.occupancy(mdp, policy, 4)
    assert jnp.isnan(jax.jit(lambda x: jt.occupancy(mdp, x, 3))(policy / 2)).all()
