import io
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from samples import metric, recorded

import jaxrl_tabular as jt
from jaxrl_tabular.plot.layout import Layout

LABELS = ["$\\oops$", "_hidden", "a_b costs $5"]


def drawn_text(ax):
    """All that the figure shows, as it is rendered."""
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    return svg.getvalue()


def study():
    values = np.random.default_rng(0).normal(size=(3, 2, 9, 4))
    dims = "$which$", "alpha", "seed", "step"
    labels = {"$which$": LABELS, "alpha": [0.5, 0.01], "step": [1, 2, 3, 4]}
    found = metric(values, dims=dims, diverged=np.zeros((3, 2, 9)), **labels)
    return found.assign_coords(optimal_value=7.0)


def test_a_curve_is_the_mean_in_its_band_below_the_optimum():
    one = study().isel({"$which$": 0, "alpha": 0})
    ax, expected = jt.plot.learning_curves(one, ax=(given := plt.subplots()[1])), jt.stats.mean(one)
    assert ax is given
    np.testing.assert_allclose(ax.lines[0].get_ydata(), one.mean("seed"))
    assert list(ax.lines[1].get_ydata()) == [7, 7] and ax.get_ylim()[1] > 7
    edges = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(
        [edges.min(), edges.max()], [expected["low"].min(), expected["high"].max()]
    )


@pytest.mark.parametrize(
    "draw",
    [
        jt.plot.learning_curves,
        lambda values: jt.plot.sensitivity(values, "alpha"),
        lambda values: jt.plot.sensitivity(values, "$which$"),
        lambda values: jt.plot.heat_map(values, "$which$", "alpha"),
    ],
)
def test_labels_stay_text_and_failed_runs_are_shown(draw):
    values = study()
    values[0, 0, :2], values[1, 1, :6], values["diverged"][0, 0, :2] = np.nan, -np.inf, True
    text = drawn_text(draw(recorded(values)))
    assert all(
        word in text for word in (*LABELS, "$which$", "2 diverged", "6 at -inf", "median of 9")
    )


def test_a_heat_map_puts_each_value_at_its_labels():
    ax = jt.plot.heat_map(values := study(), "alpha", "$which$")
    np.testing.assert_allclose(ax.images[0].get_array(), values.isel(step=-1).mean("seed"))
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["0.5", "0.01"]
    with pytest.raises(ValueError, match="select one label of 'extra'"):
        jt.plot.heat_map(values.expand_dims(extra=2), "alpha", "$which$")


def test_a_planners_error_is_drawn_for_each_sweep():
    q = np.array([[10, -np.inf]])
    solution = SimpleNamespace(q=q, iterates=q - 10 * 0.9 ** np.arange(1, 6)[:, None, None])
    ax = jt.plot.convergence(solution, label="_mine")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 10 * 0.9 ** np.arange(1, 6))
    assert "_mine" in drawn_text(ax)


@pytest.mark.parametrize(
    ("name", "shape", "actions", "idle"),
    [
        ("FrozenLake-v1", (4, 4), "LDRU", 5),
        ("FrozenLake8x8-v1", (8, 8), "LDRU", 11),
        ("CliffWalking-v1", (4, 12), "URDL", 11),
        ("CliffWalkingSlippery-v1", (4, 12), "URDL", 11),
        ("windy_gridworld", (7, 10), "URDL", None),
        ("dyna_maze", (6, 9), "URDL", 8),
        ("russell_norvig_4x3", (3, 4), "URDL", 1),
        ("gridworld_5x5", (5, 5), "URDL", 0),
    ],
)
def test_a_grids_layout_is_read_from_its_moves(name, shape, actions, idle):
    mdp = jt.from_gymnasium(name, discount=0.9) if "-" in name else getattr(jt.envs, name)()
    found = Layout.of(mdp, None, None)
    assert found.shape == shape and idle in (None, (~found.active).sum())
    np.testing.assert_array_equal(found.moves, Layout.of(mdp, shape, actions).moves)


def test_arrows_point_the_way_that_the_lakes_actions_go():
    ax = jt.plot.values(jt.envs.frozenlake_4x4(), np.arange(16), [0, 1, 2, 3] * 4)
    (arrows,) = ax.collections
    np.testing.assert_array_equal(
        np.sign([arrows.U[:4], arrows.V[:4]]).T, [[-1, 0], [0, 1], [1, 0], [0, -1]]
    )
    assert ax.yaxis_inverted() and len(arrows.U) == 11


def test_q_stands_at_the_compass_points_with_crosses_and_the_best_in_bold():
    mdp = jt.envs.gould_grid_stand_in()
    panels = jt.plot.q_iterates(mdp, np.arange(128).reshape(2, 16, 4))
    assert [ax.get_title() for ax in panels] == ["sweep 1", "sweep 2"]
    corner = [
        (x.get_text(), x.get_fontweight(), *np.sign(x.get_position())) for x in panels[0].texts[:4]
    ]
    cross = "\N{MULTIPLICATION SIGN}"
    assert corner == [
        (cross, "normal", 0, -1),
        ("1", "normal", 1, 0),
        ("2", "bold", 0, 1),
        (cross, "normal", -1, 0),
    ]


def test_what_is_no_grid_is_refused():
    with pytest.raises(ValueError, match="a grid world has 4 actions"):
        jt.plot.values(jt.envs.forest(), np.zeros(3))
    with pytest.raises(ValueError, match="the moves do not show a grid"):
        jt.plot.values(jt.envs.garnet(0, 60, 4, 3), np.zeros(60))
