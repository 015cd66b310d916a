"""After a change of MDP, each log point has its own optimum."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl_tabular as jt
from jaxrl_tabular.cli.main import main

STORED = Path(__file__).parents[1] / "stored"


def paying(reward):
    """One state, whose better action is worth twice `reward`."""
    lists = {"next_state": np.zeros((1, 2, 1), int), "probability": np.ones((1, 2, 1))}
    return jt.MDP(**lists, reward=reward * np.array([[0.0, 1.0]]), discount=0.5)


def study(mdps, steps, resume=None, seeds=3):
    """`mdps` has one for each label of the axis `task`."""
    options = {"metrics": "policy_value", "log_points": [steps - 10], "resumable": True}
    learner = jt.QLearning(behaviour=np.full((1, 2), 0.5))
    return jt.sweep(
        lambda task: (mdps[task], learner),
        {"task": list(mdps)},
        seeds=seeds,
        steps=steps,
        resume=resume,
        **options,
    )


@pytest.fixture(scope="module")
def first():
    return study({"same": paying(1), "changed": paying(1000)}, 50)


@pytest.fixture(scope="module")
def second(first):
    return study({"same": paying(1), "changed": paying(3)}, 100, first)


def test_the_past_keeps_its_optimum_and_tolerance(first, second):
    third = study({"changed": paying(5)}, 150, second.sel(task="changed", seed=2), seeds=[2])
    assert second["optimal_value"].dims == ("task", "step")
    np.testing.assert_allclose(second["optimal_value"], [[2] * 4, [2000, 2000, 6, 6]])
    np.testing.assert_allclose(third["optimal_value"], [[2000, 2000, 6, 6, 10, 10]])
    np.testing.assert_allclose(third["policy_value_tolerance"], 1e-4 * third["optimal_value"], 1e-5)
    np.testing.assert_allclose(third["optimal_value"] - third["policy_value"], 0, atol=1e-3)
    for earlier in first, second:
        assert study({"same": paying(1)}, 150, earlier)["optimal_value"].dims == ("task",)


def test_statistics_plots_and_the_report_follow_it(second, tmp_path, capsys):
    value = second["policy_value"].sel(task="changed")
    np.testing.assert_allclose(jt.stats.mean(value)["optimal_value"], [2000, 2000, 6, 6])
    area = jt.stats.area_under_curve(value)
    np.testing.assert_allclose(area["optimal_value"], (10 * 2000 + 40 * 1003 + 10 * 6) / 60)
    # The tolerance is 0.2 before the change, and 0.0006 after it.
    assert jt.stats.steps_to_reach(value, value["optimal_value"] + 0.1)["estimate"] == 40
    assert jt.stats.steps_to_reach(value[:, 2:], 6.1)["never"] == 3
    assert "optimal_value" not in jt.stats.summary(second["policy_value"])

    staircase = jt.plot.learning_curves(value).lines[-1]
    np.testing.assert_allclose(staircase.get_xydata(), [[40, 2000], [50, 2000], [90, 6], [100, 6]])
    assert staircase.get_drawstyle() == "steps-pre"
    levels = jt.plot.sensitivity(second["policy_value"], "task").lines[1:]
    np.testing.assert_allclose([line.get_ydata()[0] for line in levels], [2, 6])

    jt.save_results(second, path := tmp_path / "r.nc")
    assert jt.load_results(path).identical(second)
    assert main(["report", str(path), "--select", "task=changed", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["optimal_value"] == pytest.approx(6)


def test_parts_merge_whether_or_not_their_mdps_changed(first, second):
    parts = [study({"same": paying(1)}, 100, first), study({"changed": paying(3)}, 100, first)]
    for ordered in parts, parts[::-1]:
        merged = jt.merge(ordered)["policy_value"].sel(task=["same", "changed"])
        assert merged.equals(second["policy_value"])
    assert jt.merge([second.sel(seed=seed) for seed in range(3)]).equals(second)


def test_each_seed_keeps_the_optimum_of_its_own_mdp():
    def drawn(scale):
        return {"task": lambda key: paying(1 + scale * int(jax.random.key_data(key)[1]))}

    first = study(drawn(1), 50)
    assert study(drawn(1), 100, first)["optimal_value"].dims == ("task", "seed")
    for mdps, later in (drawn(2), [2, 6, 10]), ({"task": paying(4)}, [8, 8, 8]):
        second = study(mdps, 100, first)
        np.testing.assert_allclose(second["optimal_value"][0].T, [[2, 4, 6]] * 2 + [later] * 2)
        assert jt.merge([second.sel(seed=seed) for seed in range(3)]).equals(second)


def test_an_earlier_release_left_no_optimum_for_the_past():
    """The file is `second`, as release 0.3.0 made and saved it."""
    stored = jt.load_results(STORED / "changed_model_1.nc")
    np.testing.assert_allclose(stored["optimal_value"], [[2] * 4, [np.nan, np.nan, 6, 6]])
    assert jt.stats.best_setting(stored["policy_value"])["task"] == "changed"
    longer = study({"changed": paying(3)}, 150, stored)
    np.testing.assert_allclose(longer["optimal_value"], [[np.nan, np.nan, 6, 6, 6, 6]])
    assert jt.stats.steps_to_reach(longer["policy_value"], 6)["never"] == 0


def test_single_points_of_a_list_keep_their_keywords_and_optima():
    points = [{"pay": 1}, {"pay": 2}]
    whole = jt.sweep(lambda pay: (paying(pay), jt.QLearning()), points, seeds=3, steps=50)
    assert jt.merge([whole.sel(point=0), whole.sel(point=1)]).equals(whole)
