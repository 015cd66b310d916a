"""Derivatives of users' own steps, of second order, and at the limits of memory and time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import quickly_jitted
from jax import lax

import jaxrl_tabular as jt

STATES, ACTIONS = 20, 2
MDP = jt.envs.garnet(0, STATES, ACTIONS, 3, discount=0.9)
FIRST, WEIGHTS = np.random.default_rng(0).normal(size=(2, STATES, ACTIONS))


class Own(jt.Learner):
    """`rule(q, other, step, change)` gives the next two tables."""

    rule: Callable = jt.static()
    size: Any = 0.2
    first: Any = 0.0
    scale: Any = 1.0

    def init(self, task, key):
        return task.q_table(self.first), task.q_table()

    def act(self, memory, observation, key):
        return (jax.random.bits(key, dtype=jnp.uint32) % ACTIONS).astype(int)

    def update(self, memory, step, key):
        q = memory[0]
        error = step.reward + step.discount * q[step.next_state].max() - q[step.state, step.action]
        return self.rule(*memory, step, self.size * jnp.tanh(error))

    def table(self, memory):
        return self.scale * memory[0]


def added(table, step, change):
    return table.at[step.state, step.action].add(change)


def plain(q, other, step, change):
    return added(q, step, change), other


def score(rule, engine="fused", **fields):
    run = jt.train(MDP, Own(rule=rule, **fields), steps=60, metrics=(), engine=engine)
    return (WEIGHTS * run.q).sum()


@jax.custom_vjp
def damped(x):
    return x


damped.defvjp(lambda x: (x, x), lambda x, cotangent: (cotangent / (1 + x * x),))


@jax.custom_jvp
def frozen(x):
    return x


frozen.defjvp(lambda primals, _: (primals[0], jnp.zeros_like(primals[0])))


@jax.custom_jvp
def wavy(x):
    """The fused engine has no cosine."""
    return x


wavy.defjvps(lambda tangent, _, x: tangent * jnp.cos(x))


def repeated_places(q, other, step, change):
    states = jnp.stack([step.state, step.next_state, step.state])
    return q.at[states, 0].set(q[states, 1] + change * jnp.arange(3)), other


def out_of_range(q, other, step, change):
    beyond = q.at[step.state + 9, 1].get(mode="fill", fill_value=1) + q[step.state + 12, 0]
    return q.at[step.state + 10, 0].add(change).at[step.state - 5, 1].set(beyond / 2), other


def branching(q, other, step, change):
    cases = [
        lambda: (added(q, step, change * other[step.next_state, 0]), other),
        lambda: (0.9 * q, jnp.where(step.action == 0, q, other)),
        lambda: (other.at[step.state].set(q[step.next_state] + change), q),
    ]
    return lax.switch(step.state % 3, cases)


def nested_loops(q, other, step, change):
    def spread(i, q):
        return q.at[(step.state + i) % STATES, 0].add(change * jnp.tanh(q[i, 1]))

    def turn(i, q):
        return lax.fori_loop(0, i + step.action, spread, q)

    return lax.fori_loop(0, step.state % 3, turn, q), other


RULES = {
    "a custom vjp": lambda q, other, step, change: (added(q, step, damped(change)), other),
    "a tangent of 0": lambda q, other, step, change: (
        added(q, step, change + other[0, 0] / 2),
        other.at[0, 0].set(frozen(change)),
    ),
    "repeated places": repeated_places,
    "out of range": out_of_range,
    "branches": branching,
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", RULES)
def test_a_users_step_has_the_gradient_that_jax_gives_it(name, x64, caplog):
    def scored(size, first, engine):
        return score(RULES[name], engine, size=size, first=first)

    expected = quickly_jitted(jax.grad(lambda *x: scored(*x, "scan"), (0, 1)))(0.2, FIRST)
    found = quickly_jitted(jax.grad(lambda *x: scored(*x, "fused"), (0, 1)))(0.2, FIRST)
    alone = quickly_jitted(jax.grad(lambda size: scored(size, FIRST, "fused")))(0.2)
    np.testing.assert_allclose([found[0], alone], expected[0], rtol=1e-10)
    np.testing.assert_allclose(found[1], expected[1], atol=1e-10)
    assert "scan engine" not in caplog.text


def test_scan_takes_a_derivative_that_cannot_be_fused_and_the_log_says_why(x64, caplog):
    def slopes(engine):
        def scored(first):
            return score(lambda *x: plain(*x[:3], wavy(x[3])), engine, first=first)

        return quickly_jitted(lambda x: (jax.grad(scored)(x), jax.jvp(scored, [x], [x])[1]))(FIRST)

    (expected, _), (gradient, tangent) = slopes("scan"), slopes("fused")
    assert "Using the scan engine for a derivative" in caplog.text and "'cos'" in caplog.text
    np.testing.assert_allclose(gradient, expected, atol=1e-10)
    np.testing.assert_allclose(tangent, np.vdot(expected, FIRST), rtol=1e-10)


@pytest.mark.parametrize("rule", [plain, pytest.param(nested_loops, marks=pytest.mark.thorough)])
def test_every_way_to_a_hessian_matches_differences_of_gradients(rule, x64, caplog):
    def scored(x):
        return score(rule, size=x[0], first=x[1] * FIRST + x[2]) ** 2

    point, gradient = np.array([0.2, 0.7, 0.1]), quickly_jitted(jax.grad(scored))
    expected = [(gradient(point + h) - gradient(point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    for hessian in jax.hessian(scored), jax.jacrev(jax.grad(scored)):
        np.testing.assert_allclose(quickly_jitted(hessian)(point), expected, rtol=1e-5)
    assert "scan engine" not in caplog.text


@pytest.mark.thorough
def test_second_derivatives_by_what_the_steps_do_not_read(x64):
    """The score is linear in the scale, so its mixed derivative is the gradient at a scale of 1."""

    def scored(scale, first):
        return score(plain, scale=scale, first=first)

    def scaled_outside(scale, first):
        return scale * score(plain, first=first)

    expected = quickly_jitted(jax.grad(scored, 1))(1.0, FIRST)
    for mixed in jax.grad(jax.grad(scored), 1), jax.jacfwd(jax.grad(scaled_outside, 1)):
        np.testing.assert_allclose(quickly_jitted(mixed)(3.0, FIRST), expected, atol=1e-10)


@pytest.mark.thorough
def test_loops_that_overflow_the_tape_give_nan(x64):
    def slope(turns):
        def rule(q, other, step, change):
            last = jnp.where(step.time == 7, turns, 20)
            return added(q, step, lax.fori_loop(0, last, lambda _, x: x * change, change)), other

        return quickly_jitted(jax.grad(lambda first: score(rule, first=first)))(FIRST)

    assert np.isfinite(slope(10_000)).all() and np.isnan(slope(100_000)).all()


@pytest.mark.parametrize("states", [5, pytest.param(40, marks=pytest.mark.thorough)])
def test_tiny_steps_are_not_rounded_away_on_the_way_back(states, engine):
    """On a loop that pays 1, Q after n steps is 2 + (first - 2) (1 - size / 2)^n."""
    mdp = jt.from_outcomes([[[(1, s, 1, False)]] for s in range(states)], discount=0.5, start=0)
    size, steps = 2e-8, 10**6

    def last(size, first):
        learner = jt.QLearning(step_size=size, initial=first)
        options = {"metrics": ["reward"], "log_points": 20, "engine": engine}
        return jt.train(mdp, learner, steps=steps, **options).q[0, 0]

    by_size, by_first = jax.jit(jax.grad(last, (0, 1)))(size, jnp.zeros((states, 1)))
    left = (1 - size / 2) ** steps
    np.testing.assert_allclose([by_size / steps, by_first[0, 0]], left, rtol=5e-5)


@pytest.mark.thorough
def test_the_tape_has_room_for_a_long_episode():
    """Its 50,000 visits, each with a return of 1, are all settled in its last step."""
    steps, none = 50_000, np.zeros(50_000, int)
    ends = np.arange(steps) == steps - 1
    log = {"state": none, "action": none, "reward": ends, "next_state": none, "terminated": ends}

    def last(first):
        options = {"step_size": 1 / steps, "initial": first, "first_visit": False}
        learner = jt.MonteCarloPrediction(policy=[0] * 5, **options)
        return jt.replay(learner, log, shape=(5, 1), discount=1).values[0]

    slope = quickly_jitted(jax.grad(last))(jnp.zeros(5))[0]
    np.testing.assert_allclose(slope, (1 - 1 / steps) ** steps, rtol=1e-3)


@pytest.mark.parametrize(
    "kind", [jt.QLearning, pytest.param(jt.MonteCarloControl, marks=pytest.mark.thorough)]
)
def test_a_million_steps_need_little_memory(kind):
    mdp = jt.envs.garnet(0, 500, 6, 3, discount=0.9).replace(time_limit=50)

    def total(first, seed):
        learner = kind(step_size=0.001, initial=first)
        return jt.train(mdp, learner, seed=seed, steps=10**6, metrics=(), engine="fused").q.sum()

    first, seeds = jnp.zeros((500, 6)), jnp.arange(4)
    gradient = quickly_jitted(jax.vmap(jax.grad(total), (None, 0))).lower(first, seeds).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 4 * 2**24  # 16 MB a run
    tangent = quickly_jitted(lambda x: jax.jvp(lambda x: total(x, seeds[3]), [x], [x + 1])[1])
    np.testing.assert_allclose(gradient(first, seeds)[3].sum(), tangent(first), rtol=1e-3)
