"""A state whose every action pays -inf goes through each importer, exporter and display."""

import json

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxrl_tabular as jt
from jaxrl_tabular.cli.main import main

INF = np.inf
# State 2 is a dead end, and state 1 risks it. State 0 can stay for 1, or go to state 1 for 5.
P = np.array([[[1, 0, 0], [0, 1, 0]], [[0.5, 0, 0.5], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]])
R = np.array([[1, 5], [9, -INF], [-INF, -INF]])
VALUES = [2, -INF, -INF]
OUTCOMES = {
    (0, 0): [(1, 0, 1, False)],
    (0, 1): [(1, 1, 5, False)],
    (1, 0): [(0.5, 0, 9, False), (0.5, 2, 9, False)],
    (2, 0): [(1, 2, -INF, False)],
}
CSV = """state,action,next_state,probability,cost
0,0,0,1,-1
0,1,1,1,-5
1,0,0,0.5,-9
1,0,2,0.5,-9
2,0,2,1,inf
"""


def as_pairs(P, R, layout, **options):
    states, actions = np.indices(R.shape).reshape(2, -1)
    rows = sparse.csr_array(P.reshape(-1, len(P)))
    return jt.from_pairs(rows, R.ravel(), states=states, actions=actions, **options)


def assert_right(mdp):
    solution = jt.solve(mdp)
    np.testing.assert_allclose(solution.values[:3], VALUES, rtol=1e-5)
    assert solution.policy[0] == 0 and mdp.start[0] > 0 and not mdp.start[1:3].any()


@pytest.mark.parametrize("read", [jt.from_dense, jt.from_sparse, as_pairs])
def test_matrices_keep_a_dead_end(read, tmp_path):
    options = {"layout": "SAS", "discount": 0.5}
    assert_right(mdp := read(P, R, **options))
    assert_right(read(3 * P, R, normalise=True, **options))
    assert_right(read(*jt.to_dense(mdp, layout="SAS"), **options))
    jt.save_mdp(mdp, tmp_path / "m.npz")
    assert_right(jt.load_mdp(tmp_path / "m.npz"))

    more = np.pad(P, [(0, 5), (0, 0), (0, 5)]), np.pad(R, [(0, 5), (0, 0)])
    assert_right(read(*more, terminal=range(3, 8), **options))
    ended = read(P, R, terminal=[2], **options)
    np.testing.assert_allclose(jt.solve(ended).values, [76 / 7, 82 / 7, 0], rtol=1e-5)
    slope = jax.grad(lambda R: jt.solve(read(P, R, **options)).values[0])
    np.testing.assert_allclose(slope(R), [[2, 0], [0, 0], [0, 0]], rtol=1e-5)
    with pytest.raises(ValueError, match="state 2, action 0 sum to 0"):
        read(P, np.where([[0], [0], [1]], 0, R), **options)


@pytest.mark.parametrize("read", [jt.from_dense, jt.from_sparse])
def test_rewards_may_be_traced_or_by_transition(read):
    def values(R):
        return jt.solve(read(P, R, layout="SAS", discount=0.5)).values

    for found in jax.jit(values)(R), values(np.repeat(R[..., None], 3, axis=2)):
        np.testing.assert_allclose(found, VALUES, rtol=1e-5)
    with pytest.raises(ValueError, match="state 2 has no legal action"):
        read(P, R, legal=np.isfinite(R), layout="SAS", discount=0.5)


def test_one_long_row_makes_no_difference():
    wide, rewards = np.zeros((700, 2, 700)), np.zeros((700, 2))
    wide[:3, :, :3], rewards[:3] = P, R
    wide[3:, :, 0], wide[3, 0] = 1, np.where(np.arange(700) >= 400, 1 / 300, 0)
    for read in jt.from_dense, jt.from_sparse, as_pairs:
        assert_right(read(wide, rewards, layout="SAS", discount=0.5))


def test_functions_lists_and_environments_keep_a_dead_end():
    def outcomes(state, action):
        return OUTCOMES.get((state, action), [])

    assert_right(mdp := jt.from_function(outcomes, states=range(3), actions=range(2), discount=0.5))
    assert_right(jt.from_outcomes(jt.to_gymnasium(mdp).P, discount=0.5))
    environment = jt.to_gymnasium(mdp.replace(start=2))
    environment.reset(seed=0)
    assert environment.step(1)[1:3] == (-INF, True)
    with pytest.raises(ValueError, match="state 2 has no legal action"):
        jt.from_function(lambda s, a: outcomes(s, a) * (s < 2), start=0, actions=[0, 1], discount=1)


def test_a_csv_file_and_the_command_show_it(tmp_path, capsys):
    (path := tmp_path / "m.csv").write_text(CSV)
    assert_right(jt.from_csv(path, discount=0.5))
    traced = jax.jit(lambda discount: jt.solve(jt.from_csv(path, discount=discount)).values)
    np.testing.assert_allclose(traced(0.5), VALUES, rtol=1e-5)
    for start, worth in ([], pytest.approx(2)), (["--start", "1"], "-Infinity"):
        assert main(["solve", str(path), "--discount", "0.5", "--format", "json", *start]) == 0
        found = json.loads(capsys.readouterr().out)
        assert found["start_value"] == worth and found["error_bound"] < 1e-3
        assert [row["action"] for row in found["rows"]] == ["0", None, None]
        assert [row["value"] for row in found["rows"][1:]] == ["-Infinity"] * 2
    path.write_text(CSV.replace("inf", "-inf"))
    with pytest.raises(ValueError, match="line 6: the cost '-inf' is an infinite gain"):
        jt.from_csv(path, discount=0.5)


def test_a_grid_shows_its_dead_end():
    grid = jt.from_grid(["S..", "...", "..G"], discount=0.9)
    mdp = grid.replace(reward=grid.reward.at[4].set(-INF))
    solution = jt.value_iteration(mdp, iterates=3)
    ax = jt.plot.values(mdp, solution.values, solution.policy)
    assert [x.get_text() for x in ax.texts].count("-inf") == 1 and len(ax.collections[0].U) == 7
    ax.figure.draw_without_rendering()
    texts = jt.plot.q_values(mdp, solution.q).texts
    assert [x.get_fontweight() for x in texts if x.get_text() == "-inf"] == ["normal"] * 4
    assert np.isfinite(jt.plot.convergence(solution).lines[0].get_ydata()).all()
