"""Saving results, merging them, and running them again."""

import numpy as np
import optax
import pandas
import pytest
import xarray
from oracles import PlainQ
from studies import assert_same_bits

import jaxrl_tabular as jt

COIN = jt.from_outcomes([[[(0.5, 0, 0, True), (0.5, 0, 1, False)]]], discount=0.9, time_limit=9)
LEARNERS = {
    "$q_1$, é": lambda size: jt.QLearning(step_size=jt.Linear(start=size, duration=50)),
    None: lambda size: jt.TD(policy=[0], step_size=size),
    3: lambda size: PlainQ(step_size=size),
}
GRID = {"learner": LEARNERS, "alpha": [0.1, 0.5]}


def sweep(grid=GRID, mdp=COIN, **options):
    defaults = {"seeds": 4, "steps": 40, "log_points": 2, "tables": True}
    defaults["metrics"] = ["reward", "episodes"]
    return jt.sweep(lambda learner, alpha: (mdp, learner(alpha)), grid, **defaults | options)


def test_a_saved_result_opens_in_plain_xarray_and_runs_again(tmp_path):
    jt.save_results(results := sweep(), tmp_path / "r.nc")
    plain = xarray.load_dataset(tmp_path / "r.nc")
    assert plain.attrs["jaxrl_tabular_format"] == 1
    np.testing.assert_array_equal(plain["q"], results["q"])
    loaded = jt.load_results(tmp_path / "r.nc")
    assert loaded.identical(results) and loaded["episodes"].dtype == np.int64
    assert_same_bits(jt.sweep(**jt.sweep_arguments(loaded)), results)
    part = loaded.sel(alpha=[0.5], seed=[3])
    assert_same_bits(jt.sweep(**jt.sweep_arguments(part)), part)


ADDED = {
    "text": ["slow", "fäst"],
    "objects": np.array(["slow", ""], object),
    "strings of any length": np.array(["slow", "fast"], "T"),
    "bytes": [b"slow", b"fast"],
    "text with a gap": np.array(["slow", None], object),
    "text and a number": np.array(["slow", np.int64(3)], object),
    "categories": pandas.Categorical(["slow", "fast"]),
    "dates": pandas.to_datetime(["2020-01-01", "2021-06-30"]),
    "flags": [True, False],
}


@pytest.mark.parametrize("method", ["assign", "assign_coords"])
@pytest.mark.parametrize("kind", ADDED)
def test_what_a_user_has_added_to_a_result_is_saved(kind, method, tmp_path):
    results = getattr(sweep(), method)(note=("alpha", ADDED[kind], {"by": "me"}))
    jt.save_results(results, tmp_path / "r.nc")
    loaded = jt.load_results(tmp_path / "r.nc")
    assert [*loaded["note"].values] == [*results["note"].values]
    assert loaded["note"].attrs == {"by": "me"} and set(loaded.coords) == set(results.coords)
    assert loaded.drop_vars("note").identical(results.drop_vars("note"))


def test_what_cannot_be_saved_is_named_and_the_earlier_file_stays(tmp_path):
    jt.save_results(results := sweep(), path := tmp_path / "r.nc")
    with pytest.raises(TypeError, match="'note' holds <built-in function len>"):
        jt.save_results(results.assign(note=("alpha", [len, abs])), path)
    with pytest.raises(TypeError, match=r"'run' is stacked.*unstack"):
        jt.save_results(results.stack(run=["alpha", "seed"]), path)
    assert jt.load_results(path).identical(results)


def test_an_optimizer_comes_back_by_name_and_other_code_is_asked_for():
    def again(optimizer):
        learner = jt.ActorCritic(optimizer=optimizer)
        results = jt.sweep(lambda: (COIN, learner), {}, seeds=1, steps=1, metrics=())
        return jt.sweep_arguments(results)["setup"]()[1]

    assert again(optax.sgd).optimizer is optax.sgd
    with pytest.raises(TypeError, match="results do not hold code"):
        again(optax.sgd(0.1))


def test_a_damaged_or_newer_file_is_named_and_a_failed_save_keeps_the_old_one(tmp_path):
    jt.save_results(results := sweep(), path := tmp_path / "r.nc")
    content = path.read_bytes()
    with pytest.raises((TypeError, ValueError)):
        jt.save_results(results.assign_attrs(note={1: 2}), path)
    assert path.read_bytes() == content and len([*tmp_path.iterdir()]) == 1
    place = content.index(results["reward"].values.tobytes()[:64])
    for damaged in content[:-200], b"", content[:place] + b"\xff" * 3 + content[place + 3 :]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"r.nc is not a sweep's result, or is damaged"):
            jt.load_results(path)
    jt.save_results(results.assign_attrs(jaxrl_tabular_format=2), path)
    with pytest.raises(ValueError, match="has format 2; upgrade"):
        jt.load_results(path)


def test_parts_by_seeds_and_by_points_merge_into_the_whole(tmp_path):
    first, *rest = ({label: make} for label, make in LEARNERS.items())
    parts = [
        sweep(GRID | {"learner": first}, seeds=2),
        sweep({"alpha": GRID["alpha"], "learner": first}, seeds=[2, 3]),
        *(sweep({"learner": one, "alpha": [alpha]}) for one in rest for alpha in GRID["alpha"]),
    ]
    jt.save_results(parts[0], tmp_path / "r.nc")
    merged = jt.merge([jt.load_results(tmp_path / "r.nc"), *parts[1:]])
    assert_same_bits(merged, whole := sweep())
    assert merged.attrs["recipe"] == whole.attrs["recipe"]
    assert_same_bits(jt.merge([whole.sel(seed=i) for i in range(4)]), whole)


def test_a_part_that_was_cut_down_otherwise_is_refused():
    mdp = jt.envs.forest()
    first, second = (
        jt.sweep(lambda: (mdp, jt.QLearning()), {}, seeds=[i], steps=1, metrics=(), tables=True)
        for i in range(2)
    )
    for part, message in (
        (second.sel(state=[1, 2]), "selection of 'state'"),
        (second.drop_vars("q"), "lacks 'q'"),
    ):
        with pytest.raises(ValueError, match=message):
            jt.merge([first, part])


def test_points_that_lack_a_keyword_resume_and_save(tmp_path):
    points = [{}, {"size": 0.5}, {"name": "a"}, {"name": 2**53 + 1}]

    def run():
        setup = lambda size=0.1, name=None: (COIN, PlainQ(step_size=size))  # noqa: E731
        return jt.sweep(
            setup, points, seeds=4, steps=9, metrics=["reward", "episodes"], checkpoint=tmp_path
        )

    jt.save_results(run(), tmp_path / "r.nc")
    assert_same_bits(jt.load_results(tmp_path / "r.nc"), run())


def test_lists_of_points_merge_and_run_again():
    points = [{"learner": LEARNERS[None], "alpha": alpha} for alpha in (0.1, 0.2, 0.2, 0.4)]
    parts = [sweep(points[:1]), sweep(points[1:], seeds=2), sweep(points[1:], seeds=[2, 3])]
    assert_same_bits(merged := jt.merge(parts), sweep(points))
    assert_same_bits(jt.sweep(**jt.sweep_arguments(merged)), merged)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": [3, 4]}, "overlap: more than one has learner=.*alpha=0.1, seed=3"),
        ({"seeds": [4], "grid": GRID | {"alpha": [0.1]}}, "gap: none has .*alpha=0.5, seed=4"),
        ({"seeds": [4], "steps": 41}, "part 1 disagrees with part 0: steps was 40"),
        ({"seeds": [4], "mdp": COIN.replace(discount=0.5)}, "model.discount was 0.9"),
        ({"seeds": [4], "grid": GRID | {"alpha": {0.1: 0.1, 0.5: 0.6}}}, "start was 0.5"),
    ],
)
def test_parts_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jt.merge([sweep(), sweep(**options)])


@pytest.mark.thorough
def test_a_game_with_a_function_for_a_rule_is_repeated_or_refused_with_the_remedy():
    game = jt.from_payoffs([[[1.0]], [[3.0]]], discount=0.5)
    options = {"seeds": 2, "steps": 9, "log_points": 3, "metrics": "reward", "engine": "scan"}

    def setup():
        return game, [jt.QLearning(), jt.QLearning()]

    def until(run):
        return run.step >= 6

    def study(**more):
        return jt.sweep(setup, {}, **options | {"until": until} | more)

    results = study(resumable=True)
    assert (results["stopped_at"] == 6).all()
    assert_same_bits(jt.sweep(**jt.sweep_arguments(results) | {"until": until}), results)
    with pytest.raises(ValueError, match=r"stopped by a function, .* give it again"):
        jt.sweep(**jt.sweep_arguments(results))
    other = study(seeds=[2], until=lambda run: run.step >= 3, resumable=True)
    with pytest.raises(
        ValueError, match="code of a learner, the function given as until, a metric"
    ):
        jt.merge([results, other])
    with pytest.raises(ValueError, match="selection of 'player'"):
        jt.merge([results.sel(seed=0, player=0), results.sel(seed=1, player=1)])
    for players in 0, [0], [1, 0]:
        with pytest.raises(ValueError, match="but not along player"):
            study(steps=18, resume=results.sel(player=players))
    with pytest.raises(ValueError, match=r"a number for each player; .*best_setting"):
        jt.successive_halving(setup, {}, seeds=2, steps=9, metric="reward", engine="scan")
