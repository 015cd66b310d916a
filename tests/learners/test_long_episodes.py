"""Learners of whole episodes, when an episode is longer than their buffer."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
import textbook as book
from oracles import loop
from test_updates import COLUMNS, EPISODES, GREEDY, MODEL, UNIFORM, first_table, table_of

import jaxrl_tabular as jt

SKEWED = MODEL.legal * np.array([1.0, 2.0, 0.0]) + 1e-9 * MODEL.legal
SKEWED /= SKEWED.sum(axis=1, keepdims=True)
THOROUGH = pytest.mark.thorough


def replayed(learner):
    return table_of(jt.replay(learner, COLUMNS, MODEL.mdp(), engine="fused"))


@pytest.mark.parametrize("buffer_size", [pytest.param(1, marks=THOROUGH), 3])
@pytest.mark.parametrize("first_visit", [True, False])
@pytest.mark.parametrize("averages", [True, False])
def test_monte_carlo_control_is_the_textbooks(buffer_size, first_visit, averages, x64):
    learner = jt.MonteCarloControl(
        step_size=jt.Harmonic() if averages else 0.3,
        exploration=GREEDY,
        first_visit=first_visit,
        buffer_size=buffer_size,
    )
    size = book.by_visits(1) if averages else book.constant(0.3)
    value, expected = book.mean_under(book.epsilon_greedy(0.3)), first_table(learner)
    book.monte_carlo(expected, EPISODES, size, value, first_visit)
    np.testing.assert_allclose(replayed(learner), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    "make",
    [
        partial(jt.MonteCarloPrediction, policy=SKEWED, behaviour=UNIFORM, first_visit=False),
        partial(jt.Reinforce, discount_gradient=True),
        *(
            pytest.param(make, marks=THOROUGH)
            for make in (
                partial(jt.MonteCarloPrediction, policy=SKEWED, behaviour=UNIFORM),
                partial(jt.MonteCarloControl, step_size=jt.Linear(duration=500)),
                partial(jt.MonteCarloControl, step_size=jt.Polynomial(power=0.6)),
                partial(jt.MonteCarloControl, step_size=1, first_visit=False),
                partial(
                    jt.MonteCarloControl, step_size=jt.Harmonic(over="episodes"), first_visit=False
                ),
                partial(jt.Reinforce, optimizer=optax.adam, critic_step_size=jt.Harmonic()),
            )
        ),
    ],
)
def test_the_buffers_size_changes_nothing(make, x64):
    small, large = (replayed(make(buffer_size=size)) for size in (3, 20))
    np.testing.assert_allclose(small, large, rtol=1e-9, atol=1e-8)


@THOROUGH
@pytest.mark.parametrize("size", [jt.Polynomial(power=0.6), jt.Linear(start=0.5, duration=2000)])
def test_a_step_that_changes_among_the_visits_of_an_episode_is_nearly_followed(size, x64):
    make = partial(jt.MonteCarloPrediction, policy=UNIFORM, step_size=size, first_visit=False)
    small, large = (replayed(make(buffer_size=size)) for size in (3, 20))
    np.testing.assert_allclose(small, large, rtol=0, atol=0.02 * np.abs(large).max())


@pytest.mark.parametrize("first_visit", [True, pytest.param(False, marks=THOROUGH)])
def test_a_long_walks_middle_state_is_worth_a_half(first_visit):
    """An episode has 2,601 steps on average, and pays 1 with chance 1/2."""
    mdp = jt.envs.random_walk(101)
    policy = np.full(mdp.legal.shape, 1 / mdp.num_actions)
    learner = jt.MonteCarloPrediction(
        policy=policy, step_size=jt.Harmonic(), first_visit=first_visit
    )
    options = {"seeds": 256, "episodes": 10, "metrics": (), "tables": True, "engine": "fused"}
    middle = jt.sweep(lambda: (mdp, learner), {}, **options)["values"].values[:, 51]
    assert abs(middle.mean() - 0.5) < 4 * middle.std() / 16


@pytest.mark.parametrize("first_visit", [True, pytest.param(False, marks=THOROUGH)])
def test_float32_holds_the_returns_of_a_million_steps(first_visit):
    steps, zeros = 10**6, np.zeros(10**6, int)
    rows = {"state": zeros, "action": zeros, "next_state": zeros, "reward": zeros + 0.1}
    learner = jt.MonteCarloPrediction(
        policy=[0], step_size=jt.Harmonic(), first_visit=first_visit, buffer_size=10
    )
    ends = np.arange(steps) == steps - 1
    run = jt.replay(learner, rows | {"terminated": ends}, shape=(1, 1), discount=1)
    expected = 0.1 * (steps if first_visit else (steps + 1) / 2)
    np.testing.assert_allclose(run.values, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "learner",
    [
        jt.MonteCarloControl(buffer_size=4, first_visit=False),
        pytest.param(jt.Reinforce(buffer_size=4), marks=THOROUGH),
        pytest.param(jt.Reinforce(buffer_size=4, optimizer=optax.adam), marks=THOROUGH),
    ],
)
def test_both_engines_give_the_same_bits(learner):
    assert jt.check_learner(MODEL.mdp(), learner).same_bits


@THOROUGH
def test_forward_mode_passes_through_a_long_episode(x64):
    def values(point, buffer_size):
        learner = jt.MonteCarloPrediction(
            policy=UNIFORM, step_size=point[0], first_visit=False, buffer_size=buffer_size
        )
        return jt.replay(learner, COLUMNS, shape=(12, 3), discount=point[1]).values

    small, large = (jax.jacfwd(values)(np.array([0.2, 0.9]), size) for size in (3, 20))
    np.testing.assert_allclose(small, large, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("is_traced", [False, True])
def test_where_no_episode_ends_a_full_buffer_stands_for_a_time_limit(is_traced):
    def q(mdp):
        learner = jt.MonteCarloControl(step_size=1, buffer_size=2)
        return jt.train(mdp, learner, steps=4, metrics=()).q

    assert (jax.jit(q) if is_traced else q)(loop(0.5)) == 1.5 + 0.25 * 1.5


def test_logged_episodes_that_are_all_cut_are_still_whole():
    rows = dict.fromkeys(("state", "action", "next_state", "terminated"), (0,) * 4)
    rows |= {"reward": [1] * 4, "truncated": [0, 0, 0, 1]}
    learner = jt.MonteCarloControl(step_size=0.5, buffer_size=2)
    assert jt.replay(learner, rows, shape=(1, 1), discount=1).q == 0.5 * 4


def test_a_run_whose_episodes_fit_keeps_no_overflow():
    learner = jt.PolyakAveraging(inner=jt.MonteCarloControl(buffer_size=5))
    runs = (jt.train(loop(0.5, time_limit=n), learner, steps=1, metrics=()) for n in (5, 6))
    assert [run.memory.inner.extra.overflow is None for run in runs] == [True, False]


@THOROUGH
@pytest.mark.parametrize(("before", "after", "length"), [(2, 7, 7), (7, 7, 7), (7, 2, 2)])
def test_a_run_goes_on_under_another_time_limit(before, after, length):
    """With a step of 1 and no discount, Q is the number of steps in all the whole episodes."""
    learner, options = jt.MonteCarloControl(step_size=1, buffer_size=3), {"metrics": ()}
    first, second = (loop(1.0, time_limit=limit) for limit in (before, after))

    def rest(mdp, run):
        return jt.train(mdp, learner, steps=length, resume=run, **options).q

    run = jt.train(first, learner, steps=1, **options)
    assert rest(second, run) == jax.jit(rest)(second, run) == length
    options |= {"seeds": 1, "tables": True}
    begun = jt.sweep(lambda: (first, learner), {}, steps=1, resumable=True, **options)
    ended = jt.sweep(lambda: (second, learner), {}, steps=length, resume=begun, **options)
    assert ended["q"].item() == length


def test_a_sweep_goes_on_in_the_middle_of_a_long_episode():
    pair = loop(1.0, time_limit=20), jt.MonteCarloControl(step_size=1, buffer_size=3)
    options = {"seeds": 1, "metrics": (), "tables": True}
    begun = jt.sweep(lambda: pair, {}, steps=10, resumable=True, **options)
    assert begun["q"].item() == 0
    assert jt.sweep(lambda: pair, {}, steps=20, resume=begun, **options)["q"].item() == 20


@THOROUGH
def test_each_seeds_own_time_limit_is_heeded():
    def drawn(key):
        return loop(1.0, time_limit=2 + 5 * int(jax.random.key_data(key)[1]))

    pair = drawn, jt.MonteCarloControl(step_size=1, buffer_size=3)
    results = jt.sweep(lambda: pair, {}, seeds=[1], steps=7, metrics=(), tables=True)
    assert results["q"].item() == 7
