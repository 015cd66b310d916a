"""Environments that are only a `reset` and a `step`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import control

import jaxrl_tabular as jt


def reset(key):
    return {"place": jax.random.randint(key, (), 0, 2), "age": 0}


def step(hidden, action, key):
    """A corridor of four cells, in which a move slips one time in four."""
    move = jnp.where(jax.random.uniform(key) < 0.25, 0, 2 * action - 1)
    place = jnp.maximum(hidden["place"] + move, 0)
    return {"place": place, "age": hidden["age"] + 1}, 1.0 * (place == 4), place == 4


def corridor(step=step, index=lambda hidden: hidden["place"], **options):
    options = {"num_states": 4, "num_actions": 2, "discount": 0.9, "time_limit": 6} | options
    return jt.from_simulator(reset, step, index, **options)


def exact_q():
    values = np.zeros(5)
    for _ in range(500):
        moved = np.maximum(np.arange(4)[:, None] + np.array([[-1, 1]]), 0)
        q = 0.75 * ((moved == 4) + 0.9 * values[moved]) + 0.25 * 0.9 * values[:4, None]
        values[:4] = q.max(axis=1)
    return q


@pytest.mark.thorough
def test_q_learning_finds_the_optimum_through_time_limits_on_both_engines():
    def sweep(engine):
        pair = corridor(), control(step_size=0.05, epsilon=1)
        return jt.sweep(lambda: pair, {}, seeds=64, steps=20_000, tables=True, engine=engine)

    fused = sweep("fused")
    assert set(fused.data_vars) == {"q", "reward", "episodes"}
    np.testing.assert_allclose(fused["q"].mean("seed"), exact_q(), atol=0.01)
    np.testing.assert_array_equal(fused["q"], sweep("scan")["q"])


@pytest.mark.thorough
def test_the_hidden_state_starts_afresh_after_a_time_limit():
    def aging(hidden, action, key):
        return hidden | {"age": hidden["age"] + 1}, hidden["age"], False

    run = jt.train(corridor(aging, time_limit=3), control(), steps=30, log_points=1)
    assert run.metrics["reward"] == 10 * (0 + 1 + 2) and run.metrics["episodes"] == 10
    episodes = jt.rollout(corridor(aging, time_limit=3), np.ones(4, int), episodes=400)
    assert (episodes.transitions.reward == np.arange(3)[None]).all()
    assert abs(episodes.transitions.state[:, 0].mean() - 0.5) < 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.solve(corridor()), "a simulator has no model"),
        (
            lambda: jt.train(corridor(), control(), steps=1, metrics="regret"),
            "'regret' needs a model",
        ),
        (
            lambda: jt.train(corridor(), jt.SynchronousQLearning(), steps=1),
            "must choose the states",
        ),
        (lambda: jt.train(corridor(), jt.DynaQ(), steps=1), "max_outcomes"),
        (lambda: jt.train(corridor(), jt.UCBVI(horizon=3), steps=1), "range of the rewards"),
        (lambda: corridor(num_states=3), "index gave 3, but the rows are 0 to 2"),
        (lambda: corridor(index=lambda hidden: hidden["place"] / 1), "index must be of integers"),
        (lambda: corridor(lambda *x: step(*x)[:2]), "step must return"),
        (lambda: corridor(lambda hidden, *_: (hidden["place"], 0, False)), "form that reset made"),
    ],
)
def test_what_a_simulator_cannot_do_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
