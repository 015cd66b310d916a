"""An array with a row for each point is an axis like any other."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from oracles import loop

import jaxrl_tabular as jt

MDP = loop(0.5)
ROWS = np.array([[0.5, 4.0], [0.25, 0.0], [1.0, -2.0], [0.5, 4.0]], np.float32)


def setup(theta):
    return MDP, jt.QLearning(step_size=theta[0], initial=theta[1])


def swept(rows, seeds=2, steps=2, **options):
    options |= {"metrics": "value_error", "log_points": [1], "seeds": seeds, "steps": steps}
    return jt.sweep(setup, {"theta": rows}, **options)


def errors(rows, steps=2):
    """Q* is 2, and each step leaves 1 - step_size / 2 of the error."""
    return np.abs(rows[:, 1] - 2) * (1 - rows[:, 0] / 2) ** steps


def final(results):
    return results["value_error"].isel(step=-1, seed=0).values


@pytest.mark.parametrize("given", [np.array, jnp.array, list])
def test_each_row_is_a_point_that_its_number_labels(given):
    results = swept(given(ROWS))
    assert results["value_error"].dims == ("theta", "seed", "step")
    assert results["theta"].values.tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(results["theta_values"].sel(theta=2), ROWS[2])
    np.testing.assert_array_equal(final(results), errors(ROWS))


def test_rows_may_be_tables_beside_another_axis_and_the_result_keeps_a_copy():
    tables = np.arange(3.0).reshape(3, 1, 1)
    results = jt.sweep(
        lambda size, first: (MDP, jt.QLearning(step_size=size, initial=first[0, 0])),
        {"size": [0.0, 1.0], "first": tables},
        seeds=1,
        steps=1,
        metrics="value_error",
    )
    tables += 1
    assert results["first_values"].dims == ("first", "first_axis_0", "first_axis_1")
    assert results["first_values"].values.ravel().tolist() == [0, 1, 2]
    assert final(results).tolist() == [[2, 1, 0], [1, 0.5, 0]]


def test_it_is_saved_checkpointed_and_repeated(tmp_path):
    results = swept(ROWS, checkpoint=tmp_path / "work")
    xr.testing.assert_identical(swept(ROWS, checkpoint=tmp_path / "work"), results)
    with pytest.raises(FileExistsError, match="step_size"):
        swept(ROWS[::-1], checkpoint=tmp_path / "work")
    jt.save_results(results, tmp_path / "results.nc")
    loaded = jt.load_results(tmp_path / "results.nc")
    xr.testing.assert_equal(loaded, results)
    some = loaded.sel(theta=[2, 1])
    xr.testing.assert_equal(jt.sweep(**jt.sweep_arguments(some)), some)


def test_parts_of_its_rows_or_of_its_seeds_merge():
    rows = ROWS[:3]
    whole = swept(rows)
    for parts in (
        [swept(rows[:2]), swept(rows[2:])],
        [swept(rows, seeds=[0]), swept(rows[::-1], seeds=[1])],
        [whole.sel(theta=0), whole.sel(theta=[1, 2])],
    ):
        merged = jt.merge(parts)
        xr.testing.assert_equal(merged, whole)
        xr.testing.assert_equal(jt.sweep(**jt.sweep_arguments(merged)), whole)
    with pytest.raises(ValueError, match="overlap"):
        jt.merge([whole, swept(rows[1:])])
    with pytest.raises(ValueError, match="rows of one shape"):
        jt.merge([whole, swept(np.ones((1, 3)))])


def test_chosen_rows_go_on_with_their_own_runs():
    first = swept(ROWS, resumable=True)
    later = swept(ROWS[[2, 0]], steps=4, resume=first)
    np.testing.assert_array_equal(final(later), errors(ROWS[[2, 0]], 4))
    with pytest.raises(ValueError, match="lack row 1 of axis 'theta'"):
        swept(np.array([ROWS[0], [0.1, 0.1]]), steps=4, resume=first)
    thirds = np.array([[1 / 3, 0]])
    with pytest.raises(ValueError, match="their rows are float64 and these are float32"):
        swept(jnp.array(thirds), steps=4, resume=swept(thirds, resumable=True))


def test_statistics_plots_and_searches_take_it():
    values = swept(ROWS)["value_error"]
    np.testing.assert_allclose(jt.stats.summary(values)["mean"], errors(ROWS))
    ax = jt.plot.sensitivity(values, "theta", ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), errors(ROWS))
    assert len(jt.plot.learning_curves(values, ax=Figure().subplots()).lines) == len(ROWS)
    options = {"seeds": 2, "steps": 4, "metric": "value_error"}
    search = jt.successive_halving(setup, {"theta": ROWS[:2]}, **options)
    np.testing.assert_array_equal(search.winner["theta"], ROWS[0])


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"theta": np.zeros((0, 2))}, "axis 'theta' is empty"),
        ({"theta": [np.zeros(2), np.zeros(3)]}, "differ in shape"),
        ({"theta": np.array([["a", "b"]])}, "must hold real numbers"),
        ({"theta": ROWS.tolist()}, "or as an array with a row for each point"),
        ({"theta": pd.DataFrame(ROWS)}, r"is a data frame; .* give \.to_numpy"),
        ({"theta": ROWS, "theta_values": [1]}, "uses the name 'theta_values' itself"),
    ],
)
def test_a_bad_population_is_refused(grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.sweep(setup, grid, seeds=1, steps=1)


def test_a_traced_population_is_sent_to_train():
    with pytest.raises(TypeError, match="use train there"):
        jax.jit(swept)(ROWS)
