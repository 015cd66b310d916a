"""Small versions of the examples, which must show what their sources found."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

pytestmark = pytest.mark.thorough


def studied(name, **size):
    """Its findings and its results. It must draw its figure too."""
    path = Path(__file__).parents[1] / f"examples/{name}.py"
    example = SimpleNamespace(**runpy.run_path(str(path)))
    results = example.study(**size)
    example.figure(results).figure.draw_without_rendering()
    return getattr(example, "findings", lambda _: None)(results), results


def test_td_beats_monte_carlo_on_the_random_walk():
    best = studied("random_walk", seeds=64)[0].groupby("learner")["mean"].min()
    assert best["TD(0)"] < 0.8 * best["Monte Carlo"]


def test_a_few_steps_beat_one_and_many():
    one, few, many = studied("n_step_walk", seeds=64, lengths=(1, 4, 64))[0]["estimate"]
    assert few < 0.9 * min(one, many)


def test_q_learning_finds_the_edge_of_the_cliff_and_sarsa_earns_more():
    findings, results = studied("cliff", seeds=128)
    sarsa, q_learning = results["episode_return"][..., -20:].mean(["seed", "episode"])
    assert -55 < q_learning < -45 and sarsa > -32
    np.testing.assert_allclose(findings["median"], [-17, -13], atol=0.01)


def test_double_q_learning_has_no_maximization_bias():
    single, double = studied("maximization_bias", seeds=1024)[0].to_numpy()
    assert single.max() > 0.7 and double.max() < 0.5 and double[-1] < 0.1


def test_planning_finds_the_way_through_the_maze_sooner():
    none, much = studied("dyna_maze", seeds=128, planning=(0, 50))[0][10]
    assert much < 20 and none > 3 * much


def test_a_little_exploration_beats_greed_on_the_testbed():
    greedy, little, more = studied("testbed", seeds=512)[0]["mean"]
    assert 0.9 < greedy < 1.15 < little < more < 1.5


def test_dyna_q_plus_finds_the_new_way_sooner():
    plain, plus = studied("blocking_maze", seeds=64)[0].to_numpy()
    assert plus[2] - plus[0] > 1.5 * (plain[2] - plain[0])


def test_td_diverges_on_bairds_problem_and_tdc_does_not():
    td, tdc = studied("baird", seeds=64)[0]["median"]
    assert td > 100 and tdc < 0.05


def test_tdrc_keeps_up_with_td_and_gtd2_does_not():
    errors = studied("gradient_td", seeds=64)[0]
    assert (errors["TDRC"] < 1.15 * errors["LinearTD"]).all() and (
        errors["GTD2"] > 1.15 * errors["TDRC"]
    ).all()


def test_regret_is_sublinear_and_psrl_beats_optimism():
    regret = studied("riverswim", seeds=2, episodes=5000)[1]["regret"].mean("seed")
    early, late = regret.sel(step=20_000), regret.sel(step=100_000) - regret.sel(step=80_000)
    assert (late < early / 2).all()
    assert 3 * regret.sel(learner="PSRL")[-1] < regret.sel(learner="UCBVI")[-1]


def test_ucrl2s_regret_is_sublinear_and_psrl_solves_a_deep_sea():
    regret, episodes = studied("exploration", sizes=[5])[1]
    assert regret[:, -1].mean() < 2 * regret.sel(step=200_000).mean()
    assert episodes[5] < 200


def test_each_step_size_has_its_rate():
    """1/n goes as n^-(1 - discount), and 1/n^w as n^(-w / 2) once noise is all that is left."""
    slopes = studied("step_sizes", seeds=64)[0]["estimate"]
    np.testing.assert_allclose(slopes[["0.1", "1/n", "1/n^0.6"]], [0, -0.1, -0.3], atol=0.06)


def test_the_grid_worlds_are_drawn():
    assert studied("grid_iterates")[1].iterates[-1, 0].max() == 4
    assert studied("lake_values")[1].values[0] == pytest.approx(0.41464, abs=1e-4)


def test_older_stock_calls_for_larger_orders():
    orders = np.asarray(studied("perishable_stock", shelf_life=3)[1])
    assert orders[0, 0, 10] > orders[10, 0, 0] == 0


def test_the_rich_in_income_save_and_the_poor_spend():
    saved = studied("savings", assets=200, incomes=8)[1]
    assert (saved[:100, -1] > 0).all() and (saved[10:, 0] < 0).all()


def test_inverse_rl_finds_the_hill_and_the_pit():
    reward = studied("inverse_rl", updates=150)[1].reshape(8, 8)
    assert abs(reward[1, 6] - 1) < 0.15 and abs(reward[4, 3] + 1) < 0.15


def test_the_estimated_costs_are_within_their_standard_errors():
    costs, errors, _ = studied("discrete_choice")[1]
    assert (np.abs(costs - [10, 2.3]) < 3 * errors).all() and (errors < [1, 0.5]).all()


def test_the_learned_schedule_falls_and_beats_the_first():
    sizes, errors = studied("learned_schedule", updates=40)[1]
    assert sizes[0] > 2 * sizes[-1] and errors[-1] < 0.8 * errors[0]


def test_the_subjects_parameters_are_recovered():
    truth, fitted = studied("subjects", subjects=16, updates=100)[1]
    assert (np.median(np.abs(fitted - truth), axis=0) < 0.2).all()


def test_two_firms_learn_to_collude():
    """The published gain is 0.849, and a run's has a standard deviation of 0.11."""
    results = studied("pricing", seeds=32, step_sizes=[0.15], decays=[4e-6])[1]
    assert results["stopped_at"].notnull().all()
    assert abs(results["profit_gain"].mean() - 0.849) < 3 * 0.11 / 32**0.5


def test_offline_estimates_improve_with_more_data():
    errors = studied("offline_estimates", sizes=(8, 256), logs=32)[1]
    few, many = errors.loc[8], errors.loc[256]
    assert (many < 0.6 * few).all()
    assert many["model"] < many["doubly_robust"] < many["ordinary"]


def test_the_robust_policy_loses_a_little_as_planned_and_gains_after_a_drift():
    nominal, robust, best = studied("drift", count=2)[1][1]
    assert nominal[0] - 4 < robust[0] < nominal[0] and nominal[1] + 4 < robust[1] <= best[1] + 1e-4
