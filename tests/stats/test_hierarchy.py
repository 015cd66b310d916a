"""Intervals over MDPs and seeds."""

import numpy as np
import pytest
import xarray as xr
from samples import recorded
from scipy import stats

import jaxrl_tabular as jt

OVER = ["mdp", "seed"]


def samples(seed, trials, mdps=20, seeds=5):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(trials, mdps, 1)) + 0.5 * rng.normal(size=(trials, mdps, seeds))
    labels = {"trial": np.arange(trials), "mdp": np.arange(mdps), "seed": np.arange(seeds)}
    return recorded(xr.DataArray(values, labels, ("trial", *OVER), "reward"))


def coverage(found, truth=0, prefix=""):
    return float(((found[f"{prefix}low"] < truth) & (truth < found[f"{prefix}high"])).mean())


@pytest.mark.parametrize("statistic", [jt.stats.mean, jt.stats.median, jt.stats.interquartile_mean])
def test_hierarchical_intervals_cover_the_truth(statistic):
    values = samples(0, 400)
    found = statistic(values.transpose("seed", "trial", "mdp"), over=OVER)
    assert 0.92 <= coverage(found) <= 0.98 and (found["runs"] == 100).all()
    assert coverage(statistic(values.mean("mdp", keep_attrs=True))) < 0.6


def test_the_mean_is_students_over_the_mdps_means():
    values = samples(1, 1)[0]
    found, means = jt.stats.mean(values, over=OVER), values.values.mean(axis=1)
    np.testing.assert_allclose(
        [found["low"], found["high"]], stats.ttest_1samp(means, 0).confidence_interval()
    )
    assert jt.stats.mean(values, over="mdp")["estimate"].dims == ("seed",)
    assert jt.stats.median(values, over=OVER)["estimate"] == np.median(values)


def test_a_hierarchical_comparison_covers_the_truth():
    found = jt.stats.compare(samples(2, 600), samples(3, 600), over=OVER)
    assert 0.92 <= coverage(found) <= 0.98 and 0.92 <= coverage(found, 0.5, "probability_") <= 0.99
    assert 0.02 <= (found["p_value"] < 0.05).mean() <= 0.08


def test_curves_choices_and_plots_take_the_hierarchy():
    steps = xr.DataArray([1, 4, 16], {"step": [1, 4, 16]})
    errors = recorded((np.exp(samples(4, 3)) * steps**-0.5).rename("rms_error"))
    np.testing.assert_allclose(jt.stats.convergence_rate(errors, over=OVER)["low"], -0.5)
    reached = jt.stats.steps_to_reach(errors, 0.3, over=OVER)
    np.testing.assert_array_equal(reached["never"], (errors[..., -1] > 0.3).sum(OVER))
    assert list(jt.stats.summary(errors, over=OVER)["runs"]) == [100] * 3
    assert jt.stats.best_setting(errors, random=OVER)["runs"] == 50
    assert "20 mdps x 5 seeds" in jt.plot.learning_curves(errors, over=OVER).get_ylabel()
    with pytest.raises(ValueError, match="needs the dimension 'model'"):
        jt.stats.mean(errors, over=["model", "seed"])


def test_a_random_search_is_drawn_as_points():
    values = (
        samples(5, 3)[:, 0].rename(trial="point").assign_coords(alpha=("point", [0.5, 0.001, 0.1]))
    )
    ax = jt.plot.sensitivity(values, "alpha")
    (dots,) = ax.lines
    assert dots.get_linestyle() == "None" and ax.get_xscale() == "log"
    np.testing.assert_allclose(
        dots.get_xydata(), np.c_[[0.001, 0.1, 0.5], values.mean("seed")[[1, 2, 0]]]
    )
