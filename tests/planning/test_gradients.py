from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from oracles import Model, loop
from scipy.special import logsumexp

import jaxrl_tabular as jt
from jaxrl_tabular import envs

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
PAY, TILT, LEAN = RNG.normal(size=(7, 3, 3)), RNG.normal(size=(7, 3, 3)), RNG.normal(size=(7, 3))


def moved(model, shift, xp):
    """The model and a policy, shifted along rewards, probabilities, discount, policy."""
    probability = model.probability * xp.exp(shift[1] * TILT) + ~model.legal[..., None]
    policy = model.legal * xp.exp(shift[3] * LEAN)
    fields = {
        "reward": model.reward + shift[0] * PAY,
        "probability": probability / probability.sum(-1, keepdims=True),
        "discount": model.discount + shift[2] * (model.discount < 1),
    }
    return fields, policy / policy.sum(1, keepdims=True)


def soft_values(model, _, shift):
    values, temperature = np.zeros(7), 0.5 + shift[3]
    for _ in range(400):
        values = temperature * logsumexp(model.q_of(values) / temperature, axis=1)
    return values


def four_steps(model, *_):
    values = np.zeros(7)
    for _ in range(4):
        values = model.q_of(values).max(1)
    return values


def visits(model, policy, _):
    return np.linalg.solve(np.eye(7) - model.discount * model.chain(policy)[0].T, model.start)


CASES = {
    "optimum": (
        lambda mdp, *_: jt.solve(mdp, tolerance=1e-10).values,
        lambda model, *_: model.optimal_values(),
    ),
    "policy": (
        lambda mdp, policy, _: jt.evaluate(mdp, policy, tolerance=1e-10).values,
        lambda model, policy, _: model.values_of(policy),
    ),
    "soft": (
        lambda mdp, _, shift: (
            jt.soft_value_iteration(mdp, temperature=0.5 + shift[3], tolerance=1e-10).values
        ),
        soft_values,
    ),
    "horizon": (lambda mdp, *_: jt.finite_horizon(mdp, 4).values[0], four_steps),
    "occupancy": (lambda mdp, policy, _: jt.occupancy(mdp, policy).sum(1), visits),
}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "discount"),
    [
        *((name, 0.9) for name in CASES),
        *((x, 1) for x in ("optimum", "policy")),
    ],
)
def test_gradients_match_finite_differences_of_numpy(name, discount):
    model, (ours, theirs) = Model.random(3, discount, ending=0.5), CASES[name]

    def value(shift):
        fields, policy = moved(model, shift, jnp)
        return ours(model.mdp().replace(**fields), policy, shift) @ jnp.arange(7.0)

    def expected(shift):
        fields, policy = moved(model, shift, np)
        return theirs(replace(model, **fields), policy, shift) @ np.arange(7.0)

    differences = [(expected(h) - expected(-h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(
        jax.jit(jax.grad(value))(jnp.zeros(4)), differences, rtol=1e-6, atol=1e-7
    )


def test_the_gradient_of_a_soft_policy_is_that_of_inverse_rl():
    """With two actions in one state, the log chance of the first has gradient +-(1 - chance)."""

    def likelihood(rewards):
        mdp = jt.from_dense(np.ones((1, 2, 1)), rewards[None], layout="SAS", discount=0.5)
        return jnp.log(jt.soft_value_iteration(mdp).policy[0, 0])

    miss = 1 / (1 + np.e)
    np.testing.assert_allclose(
        jax.grad(likelihood)(jnp.array([1.0, 0.0])), [miss, -miss], rtol=1e-6
    )


@pytest.mark.thorough
def test_second_derivatives_and_failures():
    def value(discount):
        return jt.solve(loop(0.5).replace(discount=discount), tolerance=1e-10).values[0]

    np.testing.assert_allclose(jax.grad(jax.grad(value))(0.5), 16, rtol=1e-8)
    with pytest.raises(jt.ConvergenceError):
        jax.grad(value)(1.0)
    assert np.isnan(jax.jit(jax.grad(value))(1.0))


def test_a_gradient_stores_no_iterate():
    mdp = envs.garnet(0, 2000, 2, 2, discount=0.999)
    gradient = jax.grad(
        lambda reward: jt.soft_value_iteration(mdp.replace(reward=reward)).values[0]
    )
    memory = jax.jit(gradient).lower(mdp.reward).compile().memory_analysis().temp_size_in_bytes
    assert memory < 30 * mdp.reward.nbytes


def test_every_matrix_product_asks_for_the_highest_precision():
    def products(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield equation.params["precision"]
            for inner in jaxprs_in_params(equation.params):
                yield from products(inner)

    dense = jt.from_dense(np.full((3, 1, 3), 1 / 3), np.ones(3), layout="SAS", discount=0.99)

    def everything(policy):
        return (
            jt.value_iteration(dense),
            jt.action_values(dense, np.zeros(3)),
            jax.grad(lambda x: jt.solve(dense.replace(discount=x)).values[0])(0.9),
            jt.evaluate(dense, policy),
            jt.occupancy(dense, policy),
            jt.stationary_distribution(dense, policy),
        )

    found = list(products(jax.make_jaxpr(everything)(np.zeros(3, int)).jaxpr))
    assert len(found) >= 3 and set(found) == {(jax.lax.Precision.HIGHEST,) * 2}
