from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Model, control, loop

import jaxrl_tabular as jt


@pytest.mark.thorough
def test_jit_and_vmap_give_the_runs_that_plain_calls_give(engine):
    mdp = Model.random(0).mdp()

    def run(discount, size, seed):
        return jt.train(
            mdp.replace(discount=discount),
            control(jt.Sarsa, size),
            seed=seed,
            steps=503,
            log_points=4,
            engine=engine,
        )

    discounts, sizes, seeds = [0.5, 0.9], [0.1, 0.3, 1.0], np.arange(40)
    nested = jax.vmap(jax.vmap(jax.vmap(run, (None, None, 0)), (None, 0, None)), (0, None, None))
    runs = jax.jit(nested)(jnp.array(discounts), jnp.array(sizes), seeds)
    assert runs.engine == engine and runs.log_steps == (125, 251, 377, 503)
    for index in (0, 0, 0), (1, 2, 39), (0, 1, 17):
        alone = run(discounts[index[0]], sizes[index[1]], index[2])
        np.testing.assert_array_equal(runs.q[index], alone.q)
        for name, curve in alone.metrics.items():
            np.testing.assert_allclose(runs.metrics[name][index], curve, rtol=1e-4, atol=1e-4)


def test_a_jitted_run_is_traced_once_for_any_numbers():
    @jax.jit
    @chex.assert_max_traces(1)
    def q(mdp, learner):
        return jt.train(mdp, learner, steps=1, metrics=()).q

    for reward, size in (1.0, 0.5), (3.0, 1e-4):
        np.testing.assert_allclose(
            q(loop(0.9, reward), control(step_size=size)), reward * size, 1e-6
        )


def test_a_jit_that_closes_over_everything_gives_the_same_run(engine):
    mdp = Model.random(0).mdp()

    def q():
        return jt.train(mdp, control(), seed=3, steps=500, metrics=(), engine=engine).q

    np.testing.assert_array_equal(jax.jit(q)(), q())


@pytest.mark.thorough
def test_gradients_match_the_closed_form(engine):
    """On a loop, Q after n steps is r / (1 - g) * (1 - (1 - a (1 - g))^n)."""

    def learned(size, reward, discount):
        mdp = loop(0.5).replace(reward=reward.reshape(1, 1, 1), discount=discount)
        run = jt.train(mdp, control(step_size=size), steps=23, log_points=3, engine=engine)
        return jnp.stack(
            [run.q[0, 0], *(run.metrics[n][-1] for n in ("rms_error", "policy_value", "reward"))]
        )

    def exact(size, reward, discount):
        value, left = reward / (1 - discount), (1 - size * (1 - discount)) ** 23
        return jnp.stack([value * (1 - left), value * left, value, 23 * reward])

    point = jnp.float32(0.3), jnp.float32(2.0), jnp.float32(0.9)
    np.testing.assert_allclose(
        jax.jacrev(learned, (0, 1, 2))(*point),
        jax.jacrev(exact, (0, 1, 2))(*point),
        rtol=1e-4,
        atol=1e-6,
    )


@pytest.mark.thorough
def test_gradients_are_finite_and_right_beside_illegal_actions(engine, x64):
    model = replace(Model.random(1), time_limit=50)

    def error(size, seed):
        learner = control(step_size=size, epsilon=1)
        run = jt.train(
            model.mdp(),
            learner,
            seed=seed,
            steps=200,
            metrics=["rms_error"],
            log_points=2,
            engine=engine,
        )
        return run.metrics["rms_error"][-1]

    gradients = jax.jit(jax.vmap(jax.grad(error), (None, 0)))(0.2, jnp.arange(3))
    differences = [(error(0.2 + 1e-6, seed) - error(0.2 - 1e-6, seed)) / 2e-6 for seed in range(3)]
    np.testing.assert_allclose(gradients, differences, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("learner", [jt.MonteCarloControl, jt.NStepSarsa])
def test_both_modes_pass_through_a_loop_of_no_fixed_length(learner, engine):
    mdp = jt.from_outcomes([[[(1, 0, 1, True)]]], discount=0.9)

    def value(alpha):
        return jt.train(mdp, learner(step_size=alpha), steps=3, metrics=(), engine=engine).q.sum()

    # Three steps toward 1 reach 1 - (1 - alpha)^3.
    for derivative in jax.jacfwd, jax.grad:
        np.testing.assert_allclose(derivative(value)(0.1), 3 * 0.9**2, rtol=1e-5)


def test_a_seed_and_its_key_give_the_same_run_and_other_seeds_do_not():
    def q(seed):
        return np.asarray(
            jt.train(Model.random(0).mdp(), control(), seed=seed, steps=200, metrics=()).q
        ).tobytes()

    assert (
        q(7)
        == q(jax.random.key(7))
        == q(jax.random.PRNGKey(7))
        == q(np.int64(7))
        == q(jnp.array(7))
    )
    assert len({q(7), q(8), q(2**32 + 7), q(jax.random.key(7, impl="rbg"))}) == 4


@pytest.mark.parametrize(
    ("steps", "log_points", "expected"),
    [(10, 3, (3, 6, 10)), (2, 25, (1, 2)), (1e2, [50, 0, 5], (0, 5, 50, 100)), (9, [], (9,))],
)
def test_the_last_log_point_is_the_last_step(steps, log_points, expected):
    run = jt.train(
        loop(0.9, time_limit=1),
        control(),
        steps=steps,
        log_points=log_points,
        metrics=["reward", "episodes"],
    )
    assert run.log_steps == expected
    np.testing.assert_array_equal(run.metrics["reward"], expected)
