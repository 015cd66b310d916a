"""Small versions of the examples, which must show what their sources found."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py")))


def test_td_beats_monte_carlo_on_the_random_walk():
    errors = example("random_walk").study(seeds=64)["rms_error"].mean(["seed", "step"]).min("alpha")
    assert errors.sel(learner="TD(0)") < 0.8 * errors.sel(learner="Monte Carlo")


def test_a_few_steps_beat_one_and_many():
    results = example("n_step_walk").study(seeds=64, lengths=(1, 4, 64))
    one, few, many = results["rms_error"].mean(["seed", "step"]).min("alpha")
    assert few < 0.9 * min(one, many)


def test_q_learning_finds_the_edge_of_the_cliff_and_sarsa_earns_more():
    cliff = example("cliff")
    results = cliff.study(seeds=128, metrics=("reward", "episodes"))
    sarsa, q_learning = cliff.reward_per_episode(results).isel(step=-1)
    assert -55 < q_learning < -45 and sarsa > -32
    start = results["q"].sel(state=36).max("action").median("seed")
    assert start.sel(learner="QLearning") == pytest.approx(-13, abs=0.01)
    assert start.sel(learner="Sarsa") < -17


def test_double_q_learning_has_no_maximization_bias():
    bias = example("maximization_bias")
    single, double = bias.share_of_left(bias.study(seeds=1024))
    assert single.max() > 0.75 and double.max() < 0.5 and double[-1] < 0.1


def test_planning_finds_the_way_through_the_maze_sooner():
    maze = example("dyna_maze")
    none, much = maze.steps_per_episode(maze.study(seeds=128, planning=(0, 50))).sel(step=3000)
    assert much < 20 and none > 3 * much


def test_regret_is_sublinear_and_psrl_beats_optimism():
    regret = example("riverswim").study(seeds=2, episodes=5000)["regret"].mean("seed")
    early, late = regret.sel(step=20_000), regret.sel(step=100_000) - regret.sel(step=80_000)
    assert (late < early / 2).all()
    assert 3 * regret.sel(learner="PSRL")[-1] < regret.sel(learner="UCBVI")[-1]
