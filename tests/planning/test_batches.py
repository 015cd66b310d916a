"""Under `vmap`, each small model has a lane. Ordinary ones stay in theirs to the end."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import checking
from oracles import Model
from scipy.special import logsumexp, softmax

import jaxrl_tabular as jt
from jaxrl_tabular.compiler.launch import routine

COUNT, HORIZON = 11, 4


def random_policy(model, seed):
    logits = np.random.default_rng(seed).normal(size=model.legal.shape)
    return softmax(np.where(model.legal, logits, -np.inf), axis=1)


def backed_up(model, combine, steps):
    values = np.zeros(len(model.legal))
    for _ in range(steps):
        values = combine(model.q_of(values), axis=1)
    return values


def visits(model, policy, start):
    matrix = np.eye(len(policy)) - model.discount * model.chain(policy)[0]
    return np.linalg.solve(matrix.T, start)[:, None] * policy


def visits_by_step(model, policy):
    onward = model.discount * model.chain(policy)[0]
    powers = (np.linalg.matrix_power(onward, step) for step in range(HORIZON))
    return np.array([(model.start @ power)[:, None] * policy for power in powers])


def long_run_shares(model, policy):
    onward = model.chain(policy)[0]
    lazy = (np.eye(len(policy)) + onward + np.outer(1 - onward.sum(axis=1), model.start)) / 2
    return model.start @ np.linalg.matrix_power(lazy, 2**14)


def by_reward(planner):
    """The derivative of the start value by a reward that is added to each pair."""

    def start_value(mdp, policy, added):
        return mdp.start @ planner(mdp.replace(reward=mdp.reward + added[..., None]), policy)

    return lambda mdp, policy: jax.grad(start_value, 2)(mdp, policy, jnp.zeros_like(policy))


def solved(mdp, _):
    found = jt.solve(mdp)
    return found.values, jnp.take_along_axis(found.q, found.policy[:, None], 1)[:, 0]


OPERATIONS = {
    "evaluate": (lambda *x: jt.evaluate(*x).q, lambda m, policy: m.q_of(m.values_of(policy))),
    "solve": (solved, lambda m, _: [m.optimal_values()] * 2),
    "soft": (
        lambda mdp, _: jt.soft_value_iteration(mdp).values,
        lambda m, _: backed_up(m, logsumexp, 400),
    ),
    "horizon": (
        lambda mdp, _: jt.finite_horizon(mdp, HORIZON).values[0],
        lambda m, _: backed_up(m, np.max, HORIZON),
    ),
    "soft horizon": (
        lambda mdp, _: jt.finite_horizon(mdp, HORIZON, temperature=1.0).values[0],
        lambda m, _: backed_up(m, logsumexp, HORIZON),
    ),
    "occupancy": (jt.occupancy, lambda m, policy: visits(m, policy, m.start)),
    "occupancy by step": (lambda *x: jt.occupancy(*x, HORIZON), visits_by_step),
    "stationary": (jt.stationary_distribution, long_run_shares),
    "gradient": (
        by_reward(lambda *x: jt.evaluate(*x).values),
        lambda m, policy: visits(m, policy, m.start),
    ),
    "gradient over a horizon": (
        by_reward(lambda mdp, policy: jt.finite_horizon(mdp, HORIZON, policy=policy).values[0]),
        lambda m, policy: visits_by_step(m, policy).sum(axis=0),
    ),
}


def stacked(trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def assert_batch_is_right(name, models):
    call, exact = OPERATIONS[name]
    policies = [random_policy(model, seed) for seed, model in enumerate(models)]
    arguments = stacked([x.mdp() for x in models]), np.float32(policies)
    found = jax.jit(jax.vmap(lambda *x: jnp.asarray(call(*x))))(*arguments)
    np.testing.assert_allclose(found, [*map(exact, models, policies)], rtol=3e-5, atol=3e-6)


@pytest.fixture
def none_is_run_alone(monkeypatch):
    """So a model that leaves its lane gets no answer."""
    jax.clear_caches()
    monkeypatch.setattr(routine, "LEFT_THE_BATCH", -99)
    yield
    jax.clear_caches()


def assert_stay_in_lanes(names, **options):
    for name in names:
        assert_batch_is_right(name, [Model.random(seed, **options) for seed in range(COUNT)])


def test_distinct_models_stay_in_their_lanes(none_is_run_alone):
    assert_stay_in_lanes(OPERATIONS)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("names", "options"),
    [
        (OPERATIONS, {"shape": (9, 2, 19), "ending": 0}),
        (["evaluate", "solve", "stationary"], {"shape": (70, 3, 3)}),
        (["evaluate", "gradient"], {"shape": (140, 1, 1), "ending": 0.3}),
        (["evaluate", "occupancy", "gradient"], {"discount": 1, "ending": 0.5}),
    ],
    ids=["long rows", "listed edges", "ordered", "undiscounted"],
)
def test_no_lane_leaves_its_arrays(names, options, none_is_run_alone):
    with checking():
        assert_stay_in_lanes(names, **options)


@pytest.mark.thorough
def test_lanes_share_a_model_that_differs_only_in_its_discount(none_is_run_alone):
    model, discounts = Model.random(0), np.linspace(0, 0.99, COUNT)
    mdp = model.mdp()
    found = jax.jit(jax.vmap(lambda x: jt.solve(mdp.replace(discount=x))))(discounts)
    right = np.array([replace(model, discount=x).optimal_values() for x in discounts])
    assert found.converged.all() and (np.abs(found.values - right) <= found.state_bounds).all()


@pytest.mark.thorough
def test_kept_factors_serve_a_second_derivative(none_is_run_alone):
    """With N the inverse of I - d P, the second derivative of V = N r by d is 2 (N P)^2 N r."""
    models = [Model.random(seed) for seed in range(COUNT)]
    policies = [random_policy(model, seed) for seed, model in enumerate(models)]

    def total(discount, mdp, policy):
        return jt.evaluate(mdp.replace(discount=discount), policy).values.sum()

    def exact(model, policy):
        onward, reward = model.chain(policy)
        inverse = np.linalg.inv(np.eye(len(policy)) - 0.8 * onward)
        return 2 * (inverse @ onward @ inverse @ onward @ inverse @ reward).sum()

    arguments = 0.8, stacked([x.mdp() for x in models]), np.float32(policies)
    for outer in (jax.grad, jax.jacfwd):
        found = jax.jit(jax.vmap(outer(jax.grad(total)), (None, 0, 0)))(*arguments)
        np.testing.assert_allclose(found, [*map(exact, models, policies)], rtol=1e-4, atol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_branch_may_give_every_constant_a_batch(name):
    """`vmap` does that to a `cond` whose choice differs."""
    (call, exact), model = OPERATIONS[name], Model.random(0)
    mdp, policy = model.mdp(), random_policy(model, 0)
    right = np.float32(exact(model, policy))

    def branched(flag):
        return jax.lax.cond(
            flag, lambda: jnp.asarray(call(mdp, policy)), lambda: jnp.zeros_like(right)
        )

    np.testing.assert_allclose(jax.vmap(branched)(np.arange(8) > 0)[1], right, 3e-5, 3e-6)


@pytest.mark.thorough
def test_a_batch_of_gains_has_derivatives():
    chances = np.array([[[1, 0], [0.7, 0.3]], [[0.5, 0.5], [0, 1]]])

    def gain(added):
        reward = np.array([[1, 3], [0, 2.5]]) + added
        return jt.average_reward(jt.from_dense(chances, reward, layout="SAS", discount=1)).gain

    np.testing.assert_allclose(jax.vmap(jax.grad(gain))(np.zeros(8)), 1, rtol=1e-5)


def test_a_model_that_leaves_its_lane_changes_no_other():
    """One is invalid, one has no discount, and one has a dead end."""
    models = [Model.random(seed, ending=0.3) for seed in range(COUNT)]
    models[2].reward = -np.abs(models[2].reward)
    solve = jax.jit(jax.vmap(jt.solve))
    mdps = stacked([x.mdp() for x in models])
    before = solve(mdps)
    mdps.probability[1, 0] *= 2
    mdps.discount[2] = 1
    mdps.reward[3, 0] = -np.inf
    after, others = solve(mdps), np.r_[0, 4:COUNT]

    np.testing.assert_array_equal(after.values[others], before.values[others])
    np.testing.assert_array_equal(after.converged, np.arange(COUNT) != 1)
    assert np.isnan(after.values[1]).all() and after.values[3, 0] == -np.inf
    right = replace(models[2], discount=1).optimal_values()
    np.testing.assert_allclose(after.values[2], right, rtol=1e-5)
