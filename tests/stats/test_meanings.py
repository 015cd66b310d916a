"""A metric's direction, tolerance, optimum and label hold only for the numbers as recorded."""

import copy
import functools
import json
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from samples import metric

import jaxrl_tabular as jt
from jaxrl_tabular import stats
from jaxrl_tabular.cli.main import main

ASKS = functools.partial(pytest.raises, ValueError, match="higher_is_better=")
RIVER = jt.envs.riverswim_strehl_littman()
GRID = {"initial": [0.0, 1e5]}


def setup(initial):
    return RIVER, jt.QLearning(initial=initial)


@functools.cache
def swept(seeds=range(16), steps=20_000, **options):
    return jt.sweep(setup, GRID, seeds=seeds, steps=steps, log_points=4, **options)


@pytest.fixture
def results():
    yield swept().copy(deep=True)
    plt.close("all")


@pytest.fixture(params=["default", True, False])
def any_attribute_rule(request):
    with xr.set_options(keep_attrs=request.param):
        yield


def optima(ax):
    return [line.get_ydata()[0] for line in ax.lines if line.get_color() == "0.45"]


def has_its_meaning(values):
    """Its label, optimum and direction come and go together."""
    ax = jt.plot.learning_curves(values, statistic=stats.mean)
    is_labelled = ax.get_ylabel().startswith("policy_value")
    assert bool(optima(ax)) == (is_labelled and "optimal_value" in values.coords)
    if is_labelled:
        stats.steps_to_reach(values, 0)
    else:
        with ASKS():
            stats.steps_to_reach(values, 0)
    return is_labelled


def in_place(value):
    value /= 2
    return value


def through_numpy(value):
    value.values[0, 0, 0] += 1
    return value


@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda x: x / float(x["optimal_value"].max()),
        lambda x: x["optimal_value"].values[:, None, None] - x,
        lambda x: (x["optimal_value"] - x).rename(x.name),
        lambda x: x.sel(initial=0) - x.sel(initial=1e5),
        lambda x: x - x.mean("seed"),
        lambda x: (-x).isel(initial=0, drop=True),
        lambda x: x.cumsum("step"),
        lambda x: x.diff("step"),
        lambda x: x.roll(seed=1),
        lambda x: x.clip(max=1000),
        lambda x: x.where(x > 1000, 0),
        lambda x: x.copy(data=-x.values),
        np.log1p,
        in_place,
        through_numpy,
    ],
)
def test_arithmetic_ends_the_meaning(results, arithmetic):
    assert not has_its_meaning(arithmetic(results["policy_value"]))


@pytest.mark.parametrize(
    "selection",
    [
        lambda x: x.sel(initial=1e5),
        lambda x: x.sel(initial=1e5, drop=True),
        lambda x: x.isel(seed=[5, 1, 1], step=slice(None, None, -2)),
        lambda x: x.isel(initial=xr.DataArray([1, 0, 1], dims="pick")),
        lambda x: x.transpose("step", "seed", "initial"),
        lambda x: x.where(x["seed"] > 3),
        lambda x: x.where(x["seed"] > 3, drop=True),
        lambda x: x.where(~x["diverged"]).sel(initial=1e5, drop=True),
        lambda x: x.sel(initial=1e5, drop=True).where(x["seed"] > 3),
        lambda x: x.rename(initial="start").isel(start=[1]),
        lambda x: x.assign_coords(initial=["low", "high"], step=x["step"] / 1000),
        lambda x: x.expand_dims(copy=2),
        lambda x: x.stack(both=["initial", "seed"]).unstack(),
        lambda x: xr.concat([x.sel(initial=1e5), x.sel(initial=0)], "initial"),
        lambda x: x.astype(float),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.deepcopy,
    ],
)
def test_a_selection_keeps_it(results, selection):
    assert has_its_meaning(selection(results["policy_value"]))


def test_it_does_not_matter_whether_xarray_keeps_attributes(results, any_attribute_rule):
    masked = results.where(results["seed"] > 3, drop=True)
    assert has_its_meaning(masked["policy_value"])
    assert not has_its_meaning((masked * 2)["policy_value"])


def test_a_share_of_the_optimum_is_compared_on_its_own_scale(results):
    value, optimum = results["policy_value"], float(results["optimal_value"].max())
    share = value / optimum
    first, second = (share.isel(step=-1, initial=i) for i in (1, 0))
    with ASKS():
        stats.compare(first, second)
    found = stats.compare(first, second, higher_is_better=True)
    np.testing.assert_allclose(found["estimate"], (first.values - second.values).mean(), 1e-6)
    assert found["estimate"] > 0.9 and found["p_value"] < 1e-6
    never = stats.steps_to_reach(share, 0.5, higher_is_better=True)["never"]
    np.testing.assert_array_equal(never, (share < 0.5).all("step").sum("seed"))
    assert never[0] == 16 and jt.plot.sensitivity(share, "initial").get_ylim()[1] < 2
    with ASKS():
        stats.best_setting(optimum - value)
    assert stats.best_setting(optimum - value, higher_is_better=False)["initial"] == 1e5
    with ASKS():
        stats.compare(value, value - 0.1)
    with ASKS():
        stats.compare(value, results["regret"])


def test_a_shortfall_that_equals_another_settings_value_is_still_arithmetic():
    value = metric([[0.0] * 4, [1.0] * 4])
    for shortfall in 1 - value, 1 - value.sel(setting=0, drop=True), 1 - value.rename(setting="x"):
        with ASKS():
            stats.compare(shortfall, shortfall)


def test_arithmetic_counts_though_it_leaves_the_last_step_alone():
    errors = metric([[[3.0, 0.0]] * 4, [[2.0, 0.0]] * 4], "rms_error")
    with ASKS():
        stats.best_setting(-errors)
    assert jt.plot.sensitivity(-errors, "setting").get_ylabel().startswith("value")


def test_a_mean_over_whole_dimensions_keeps_it(results):
    value = results["policy_value"]
    assert stats.best_setting(value.mean("step"))["initial"] == 1e5
    assert optima(jt.plot.learning_curves(value.mean("seed"), over="initial"))
    for other in (-value).mean("step"), value.std("step"), value.sum("step"):
        with ASKS():
            stats.best_setting(other)


def test_a_statistic_has_the_meaning_that_suits_it(results):
    value = results["policy_value"]
    for statistic in stats.mean, stats.median, stats.interquartile_mean:
        ax = jt.plot.learning_curves(statistic(value).sel(initial=0))
        assert optima(ax) and ax.get_ylabel() == "policy_value"
    for derived in stats.mean(value) / 2, stats.mean(value / 2):
        ax = jt.plot.learning_curves(derived)
        assert not optima(ax) and ax.get_ylabel() == "value"
    for label, found in {
        "difference in policy_value": stats.compare(value, value),
        "steps to reach the threshold": stats.steps_to_reach(value, 1000),
        "convergence rate of policy_value": stats.convergence_rate(value),
    }.items():
        ax = jt.plot.sensitivity(found, "initial")
        assert not optima(ax) and ax.get_ylabel() == label
    assert stats.best_setting(stats.area_under_curve(value))["initial"] == 1e5
    for area in stats.area_under_curve(-value), -stats.area_under_curve(value):
        with ASKS():
            stats.best_setting(area)
    assert has_its_meaning(value.where(value > -1))  # No statistic has changed its argument.


def test_a_new_name_is_a_label_and_no_more(results):
    gap = (results["optimal_value"] - results["policy_value"]).rename("gap")
    assert jt.plot.learning_curves(gap).get_ylabel().startswith("gap")
    for values in gap, gap.rename("reward"), gap.rename("episode_return"):
        with ASKS():
            stats.best_setting(values)


def test_a_plot_asks_only_when_it_must_rank_a_failed_run():
    gap = 9 - metric([[[np.nan], [1], [2], [4], [8]]], diverged=[[1, 0, 0, 0, 0]])
    with ASKS():
        jt.plot.learning_curves(gap)
    assert jt.plot.learning_curves(gap, higher_is_better=False).lines[0].get_ydata() == [7]


def test_a_users_metric_gets_no_direction_from_its_name():
    own = {"rmsve": lambda run: run.table.max()}
    with ASKS():
        jt.successive_halving(setup, GRID, seeds=2, steps=10, metric=own)
    values = jt.sweep(setup, GRID, seeds=2, steps=10, metrics=own)["rmsve"]
    with ASKS():
        stats.best_setting(values)
    labels = [jt.plot.learning_curves(x).get_ylabel().split()[0] for x in (values, -values)]
    assert labels == ["rmsve", "value"]


def test_files_and_merging_carry_the_meaning_and_its_loss(results, tmp_path):
    def saved(dataset):
        jt.save_results(dataset, tmp_path / "r.nc")
        return jt.load_results(tmp_path / "r.nc")

    def saved_by_xarray(dataset):
        dataset.to_netcdf(tmp_path / "x.nc")
        return jt.load_results(tmp_path / "x.nc")

    def merged(dataset):
        return jt.merge([swept(range(16, 18)), dataset])

    part = results.sel(initial=[1e5], seed=[3, 1])
    assert saved(part).identical(part) and has_its_meaning(saved(part)["policy_value"])
    altered = results.assign(policy_value=-results["policy_value"])
    for carried in saved, saved_by_xarray, merged, lambda x: saved(merged(saved(x))):
        assert has_its_meaning(carried(results)["policy_value"])
        assert not has_its_meaning(carried(altered)["policy_value"])
        assert stats.best_setting(carried(altered)["regret"])["initial"] == 1e5


def test_a_curve_that_was_altered_stays_so_when_it_goes_on():
    first = swept(steps=100, resumable=True).copy(deep=True)
    first["policy_value"] *= 2
    longer = jt.sweep(setup, GRID, seeds=16, steps=200, log_points=4, resume=first)
    assert not has_its_meaning(longer["policy_value"])
    assert jt.plot.learning_curves(longer["regret"]).get_ylabel().startswith("regret")


def test_the_command_reports_no_optimum_of_an_altered_metric(results, tmp_path, capsys):
    def report(*options, status=0):
        jt.save_results(results, path := tmp_path / "r.nc")
        assert main(["report", str(path), "--format", "json", *options]) == status
        return capsys.readouterr()

    assert "optimal_value" in json.loads(report().out)
    results["policy_value"] = -results["policy_value"]
    assert "optimal_value" not in json.loads(report().out)
    results["policy_value"][:, :9], results["diverged"][:, :9] = np.nan, True
    assert "--better" in report(status=2).err
    assert json.loads(report("--better", "lower").out)["rows"][0]["median"] == "Infinity"
