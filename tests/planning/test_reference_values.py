"""The classic problems. Their values are from float64 policy iteration, checked by a linear program
and kept to 12 digits; null is an illegal action."""

import itertools
import json
import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import control

import jaxrl_tabular as jt
from jaxrl_tabular import envs

VALUES = json.loads(Path(__file__).with_name("reference_values.json").read_text())
MAKERS = {
    "random_walk_5": envs.random_walk,
    "random_walk_19": partial(envs.random_walk, 19),
    "access_control_accept_first": envs.access_control,
    "access_control_release_first": partial(envs.access_control, accept_first=False),
}
TOTALS = re.compile(r"(start_value|v_star|q_star|v)(?:_gamma_([\d.]+))?")


@pytest.fixture(params=[pytest.param("float32", marks=pytest.mark.thorough), "float64"])
def precision(request):
    """float64 comes first here, since it can tell apart the most."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


def make(name, **options):
    return (MAKERS.get(name) or getattr(envs, name))(**options)


def padded(planner, mdp, shapes, **options):
    """The answer, by way of a larger model of a common shape, since compiling takes the time."""
    own = mdp.reward.shape
    if not (fitting := [shape for shape in shapes if np.greater_equal(shape, own).all()]):
        return planner(mdp, **options)
    lists = {
        name: np.pad(
            array,
            [(0, large - small) for large, small in zip(fitting[0], array.shape, strict=False)],
        )
        for name, array in mdp._arguments().items()
        if getattr(array, "ndim", 0)
    }
    lists["legal"][own[0] :, 0] = lists["probability"][own[0] :, 0, 0] = 1  # These go to state 0.
    found = planner(jt.MDP(**lists, discount=mdp.discount), **options)
    return jax.tree.map(lambda x: np.asarray(x)[(*map(slice, own[: x.ndim]), ...)], found)


def solve(mdp, **options):
    return padded(jt.solve, mdp, [(128, 10, 3), (500, 51, 10)], **options)


def assert_close(found, expected, bound):
    expected = np.nan_to_num(np.array(expected, float), nan=-np.inf)
    digits = 1e-11 * np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(np.float64(found), expected, rtol=0, atol=float(bound) + digits)


def assert_q_close(found, expected, bound):
    """Q is one plain backup of V, which adds the rounding of its own size."""
    assert_close(
        found,
        expected,
        bound + 4 * np.finfo(found.dtype).eps * np.abs(found[np.isfinite(found)]).max(),
    )


def start_value(mdp, values):
    start = np.float64(mdp.start)
    return start @ np.float64(values) / start.sum()


def uniform(mdp):
    return np.array(mdp.legal) / np.array(mdp.legal).sum(1, keepdims=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [name for name in VALUES if any(map(TOTALS.fullmatch, VALUES[name]))]
)
def test_optimal_values_are_within_the_bound(name, precision):
    """Taxi and the cliff fail if termination or the start is ignored, the lakes if a next state
    that is listed twice counts once."""
    for match in filter(None, map(TOTALS.fullmatch, VALUES[name])):
        mdp = make(name, **({"discount": float(match[2])} if match[2] else {}))
        solution = solve(mdp, tolerance=1e-8 if precision == "float64" else None)
        expected, bound = VALUES[name][match[0]], solution.error_bound
        assert solution.values.dtype == precision
        assert bound <= 5e-5 * np.abs(solution.values).max()
        if match[1] == "q_star":
            assert_q_close(solution.q, expected, bound)
        else:
            assert_close(
                start_value(mdp, solution.values) if match[1] == "start_value" else solution.values,
                expected,
                bound,
            )


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gridworld_5x5", "gridworld_4x4", "deep_sea"])
def test_the_uniform_policy(name, precision):
    found = jt.evaluate(make(name), uniform(make(name)))
    assert_close(found.values, VALUES[name]["v_uniform"], found.error_bound)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "key", "horizon", "discount"),
    [
        ("frozenlake_4x4", "start_value_horizon_100", None, 1),
        ("frozenlake_8x8", "start_value_horizon_200", None, 1),
        ("taxi", "start_value_horizon_200", None, 1),
        ("riverswim_osband", "v_horizon_20", 20, 1),
        ("forest", "v_horizon_3_gamma_0.9", 3, 0.9),
    ],
)
def test_finite_horizons(name, key, horizon, discount, precision):
    found = jt.finite_horizon(mdp := make(name, discount=discount), horizon)
    first = start_value(mdp, found.values[0]) if key.startswith("start") else found.values[0]
    assert_close(first, VALUES[name][key], found.error_bound)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in VALUES if "gain" in VALUES[name]])
def test_gains_and_biases(name, precision):
    found, expected = padded(jt.average_reward, make(name), [(44, 2, 44)]), VALUES[name]
    assert_close(found.gain, expected["gain"], found.error_bound)
    assert_close(found.bias, expected["bias"], found.bias_error_bound)
    assert found.bias_error_bound <= 1e-3 * np.abs(found.bias).max()
    np.testing.assert_array_equal(found.policy, expected.get("policy", [0, 0, 0]))


def test_the_sweeps_of_policy_evaluation():
    mdp = envs.gridworld_4x4()
    iterates = jt.evaluate(mdp, uniform(mdp), iterates=10).iterates
    for sweep in 1, 2, 3, 10:
        expected = VALUES["gridworld_4x4"][f"v_uniform_sweep_{sweep}"]
        assert_close(jt.state_values(iterates[sweep - 1], uniform(mdp)), expected, 1e-5)


@pytest.mark.parametrize("name", ["greenwald_maze", "gould_grid_stand_in"])
def test_synchronous_sweeps(name):
    expected = VALUES[name]["q_synchronous_sweeps"]
    assert_q_close(jt.value_iteration(make(name), iterates=len(expected)).iterates, expected, 0)


def test_greenwalds_tables_come_from_in_place_sweeps_in_five_orders():
    mdp, expected = envs.greenwald_maze(), VALUES["greenwald_maze"]
    tables = np.nan_to_num(
        np.array([expected[f"q_in_place_sweep_{n}"] for n in (1, 2)], float), nan=-np.inf
    )
    matching = []
    for order in itertools.permutations(range(5)):
        solution = jt.value_iteration(mdp, order=order, iterates=2)
        assert_close(solution.values, expected["v_star"], solution.error_bound)
        if np.allclose(solution.iterates, tables):
            matching.append("".join(mdp.state_names[state] for state in order))
    assert sorted(matching) == expected["matching_sweep_orders"]


def test_plain_iteration_would_stop_far_too_early_on_haddad_monmege(x64):
    values = jt.value_iteration(envs.haddad_monmege(), iterates=30).iterates[..., 0]
    stop = 1 + np.argmax(np.abs(np.diff(values, axis=0)).max(1) < 1e-6)
    assert stop + 1 == VALUES["haddad_monmege"]["naive_stop_sweeps"]
    np.testing.assert_allclose(values[stop, 20], VALUES["haddad_monmege"]["naive_stop_start_value"])


@pytest.mark.thorough
def test_epsilon_greedy_values_on_the_cliff(precision):
    mdp, expected = envs.cliff(), VALUES["cliff"]
    q = np.round(solve(mdp).q, 3)
    for key, greedy in [
        ("epsilon_greedy_on_q_star_ties_shared", jt.greedy_policy(q, share_ties=True)),
        ("epsilon_greedy_on_q_star_ties_first", np.eye(4)[jt.greedy_policy(q)]),
        ("sarsa_start_value", np.eye(4)[np.argmax(expected["sarsa_q"], 1)]),
    ]:
        found = jt.evaluate(mdp, 0.9 * np.float64(greedy) + 0.025)
        assert_close(found.values[36], expected[key], found.error_bound)
    assert_close(found.values, expected["sarsa_v"], found.error_bound)
    assert_q_close(found.q, expected["sarsa_q"], found.error_bound)

    run = jt.train(mdp, control(jt.Sarsa, epsilon=0.1), steps=1000, metrics=["rms_error"])
    error = (run.q - np.array(expected["sarsa_q"]))[:37]
    np.testing.assert_allclose(run.metrics["rms_error"][-1], np.sqrt((error**2).mean()), rtol=1e-5)


@pytest.mark.thorough
def test_the_textbooks_policies():
    stakes = solve(envs.gambler()).policy
    assert all(
        stake in best
        for stake, best in zip(stakes, VALUES["gambler"]["optimal_stakes"], strict=True)
    )

    rental, expected = jt.solve(envs.jacks_car_rental()), VALUES["jacks_car_rental"]
    np.testing.assert_array_equal(rental.policy - 5, np.ravel(expected["cars_moved"]))

    blackjack, expected = envs.blackjack(), VALUES["blackjack"]
    sticks = solve(blackjack).policy.reshape(2, 10, 10) == 0
    np.testing.assert_array_equal(12 + sticks.argmax(1), expected["lowest_sticking_total"])
    cautious = jt.evaluate(blackjack, (np.arange(200) % 100 < 80).astype(int))
    assert_close(cautious.values, expected["v_stick_on_20"], cautious.error_bound)
    assert_close(cautious.values[111], expected["example_5_4"], cautious.error_bound)


@pytest.mark.thorough
def test_garnets_are_drawn_as_defined_and_batch_under_vmap():
    keys = jax.random.split(jax.random.key(0), 200)
    batch = jax.vmap(lambda key: envs.garnet(key, 10, 3, 4))(keys)
    np.testing.assert_array_equal(batch.next_state[7], envs.garnet(keys[7], 10, 3, 4).next_state)
    assert (np.diff(np.sort(batch.next_state), axis=-1) > 0).all()
    np.testing.assert_allclose(np.bincount(np.ravel(batch.next_state)) / 24_000, 0.1, atol=0.008)
    # The gaps between b - 1 uniform draws have mean 1 / b and mean square 2 / (b (b + 1)).
    np.testing.assert_allclose(batch.probability.mean((0, 1, 2)), 1 / 4, atol=0.01)
    np.testing.assert_allclose((batch.probability**2).mean(), 1 / 10, atol=0.003)
    assert (
        np.ptp(np.array(batch.reward), axis=-1).max() == 0 and abs(batch.reward.mean() - 0.5) < 0.02
    )


def test_stand_ins_say_that_they_are():
    assert all(
        "stand-in" in env.__doc__ for env in (envs.gould_grid_stand_in, envs.gamblers_ruin_stand_in)
    )
